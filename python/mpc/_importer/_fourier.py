"""torch.fft and torch.stft. Each function takes and gives a last axis of parts, as `dft` does."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from ._rules import Unsupported, aten
from ._syntax import Expression, Value, net


def _transform(
    inverse: bool,
    onesided: bool,
    x: Value,
    sizes: Any,
    dims: Any,
    norm: str | None,
    *,
    conjugate: bool = False,
) -> Expression:
    """`onesided` is for the last axis. `conjugate` makes hfft of irfft, and ihfft of rfft."""
    rank = x.ndim - 1
    if isinstance(dims, int):
        sizes, dims = None if sizes is None else [sizes], [dims]
    dims = [dim % rank for dim in dims or range(rank - len(sizes) if sizes else 0, rank)]
    usual = [x.shape[dim] for dim in dims]
    if inverse and onesided:
        usual[-1] = 2 * (usual[-1] - 1)
    sizes = [own if size == -1 else size for own, size in zip(usual, sizes or usual, strict=True)]
    steps = [
        (size, dim, inverse, onesided and dim == dims[-1]) for size, dim in zip(sizes, dims, strict=True)
    ]
    signs = net.tensor([1, -1], x.dtype)
    y: Expression = x * signs if conjugate and inverse and x.shape[-1] == 2 else x
    for step in steps if inverse else reversed(steps):
        y = net.dft(y, *step)
    y = y * signs if conjugate and not inverse else y
    divides = 0.5 if norm == "ortho" else (norm == "forward") != (inverse != conjugate)
    return y * math.prod(sizes) ** (inverse - divides) if inverse != divides else y


def _window(window: Value | None, length: int | None, n_fft: int, dtype: Any) -> Expression | None:
    if window is not None and window.dtype.is_complex:
        raise Unsupported("its window is complex")
    return net.ones(length, dtype) if window is None and length not in (None, n_fft) else window


def _stft(
    x: Value, n_fft: int, hop: int | None, length: int | None, window: Value | None, *rest: Any
) -> Expression:
    """One overload has `center` and `pad_mode` before the others."""
    centring, (normalized, onesided, _, aligns) = rest[:-4] or (False, "reflect"), rest[-4:]
    if x.shape[-1] == 2 or aligns:
        raise Unsupported("it takes a real signal, without align_to_window")
    taper = _window(window, length, n_fft, x.dtype)
    return net.stft(x[..., 0], n_fft, hop or n_fft // 4, taper, *centring, normalized, onesided is not False)


def _istft(
    x: Value, n_fft: int, hop: int | None, length: int | None, window: Value | None, *rest: Any
) -> Expression:
    center, normalized, _, samples, is_complex = rest
    if is_complex:
        raise Unsupported("it gives only a real signal")
    taper = _window(window, length, n_fft, x.dtype)
    return net.istft(x, n_fft, hop or n_fft // 4, taper, center, normalized, length=samples)[..., None]


def _family(name: str) -> Sequence[Any]:
    return [getattr(aten, f"fft_{name}{suffix}") for suffix in ("", "2", "n")]


TRANSFORMS: dict[Any, Callable[..., Expression]] = {aten.stft: _stft, aten.istft: _istft}
for _name, _inverse, _onesided in [
    ("fft", 0, 0),
    ("ifft", 1, 0),
    ("rfft", 0, 1),
    ("irfft", 1, 1),
    ("hfft", 1, 1),
    ("ihfft", 0, 1),
]:
    _function = functools.partial(_transform, bool(_inverse), bool(_onesided), conjugate="h" in _name)
    TRANSFORMS |= dict.fromkeys(_family(_name), _function)
