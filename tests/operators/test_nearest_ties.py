"""Which pixel `grid_sample` takes for a place halfway between two. Only on the host: a GPU fuses
multiplies and adds, which moves a near tie in PyTorch too."""

import itertools

import numpy as np
import pytest

from variants import source

SIZE = 7
INPUTS = {
    "x": np.arange(1, SIZE + 1, dtype=np.float32).reshape(1, 1, 1, SIZE),
    "grid": np.float32([[[[i / parts, 0] for parts in (24, 28) for i in range(-120, 121)]]]),
}
FORMS = list(itertools.product(["zeros", "border", "reflection"], [False, True]))


def test_as_pytorch(mpc):
    torch = pytest.importorskip("torch")
    body = "\n".join(
        f'output y{i} = grid_sample(x, grid, "nearest", "{padding}", {str(aligns).lower()})'
        for i, (padding, aligns) in enumerate(FORMS)
    )
    found = mpc.run(source(INPUTS, body), INPUTS, target="host")
    for i, form in enumerate(FORMS):
        expected = torch.nn.functional.grid_sample(*map(torch.from_numpy, INPUTS.values()), "nearest", *form)
        np.testing.assert_array_equal(found[f"y{i}"], expected.numpy(), str(form))


def test_as_onnx_runtime(mpc):
    onnx_text = pytest.importorskip("onnx_text")
    body = "\n".join(
        f'y{i} = GridSample<mode="nearest", padding_mode="{padding}", align_corners={aligns:d}>(x, grid)'
        for i, (padding, aligns) in enumerate(FORMS)
    )
    path = onnx_text.save(mpc, body, INPUTS, ", ".join(f"y{i}" for i in range(len(FORMS))), 20)
    onnx_text.assert_as_onnxruntime(mpc, path, INPUTS)
