"""The windows and frequencies of Fourier transforms. `_fourier.py` has the transforms, which are complex."""

from typing import Any

from .._rules import Call, aten, rule
from .._syntax import Expression, net


@rule(aten.hann_window, aten.hamming_window, aten.blackman_window)
def _window(call: Call, *arguments: Any, **_: Any) -> Any:
    return getattr(net, call.operator.overloadpacket.__name__)(*arguments, dtype=call.dtype)


@rule(aten.fft_fftfreq, aten.fft_rfftfreq)
def _frequencies(call: Call, size: int, spacing: float, **_: Any) -> Expression:
    places = net.arange(call.shape[0])
    if call.operator.overloadpacket is aten.fft_fftfreq:
        places = net.where(2 * places < size, places, places - size)
    return net.cast(places, call.dtype) / (size * spacing)
