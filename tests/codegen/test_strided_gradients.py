"""Strided data gradients, which are transposed convolutions, in the wgmma kernel."""

import numpy as np
import pytest

import harness
from convolutions import Conv, assert_exact_forward, forward_model

STRIDED = [
    Conv([2, 72, 7, 9], 40, [3, 3], 1, "stride = 2, padding = 1, output_padding = [1, 0]", transposed=True),
    Conv([3, 64, 16, 16], 64, [4, 4], 1, "stride = 2, padding = 1", transposed=True),
    Conv([2, 32, 50], 72, [16], 1, "stride = 8, padding = 4", transposed=True),
    Conv([2, 48, 5, 6], 96, [2, 3], 3, "stride = [3, 1], padding = 1", transposed=True),
    Conv([9, 128, 28, 28], 136, [1, 1], 1, "stride = 2, output_padding = 1", transposed=True),
]


def test_results_are_exact(mpc, target, rng):
    assert_exact_forward(mpc, STRIDED, rng, target=target, precision="fp16", no_libraries=True)


def test_an_epilogue_finds_each_phase_s_pixels(mpc, target, rng, monkeypatch):
    if target == "host":
        monkeypatch.setattr(harness, "BINARY", harness.BINARY.parent / "tests/mpc_emulating")
    elif target != "sm_90":
        pytest.skip("only sm_90 has wgmma")
    mpc.environment |= {"MPC_FAMILIES": "wgmma", "MPC_VARIANT": "0"}
    epilogue = "permute(relu({y} + arange({y}.shape[2])[:, none]) * (arange({y}.shape[3]) % 3), 0, 2, 3, 1)"
    model, inputs, weights = forward_model(STRIDED[:1], rng, [epilogue])
    plan = mpc.compile(model, weights=weights, target=target, precision="fp16")
    assert "the epilogue is generated" in str(mpc.explain(plan))
    np.testing.assert_array_equal(
        mpc.run(plan, inputs)["y0_0"], mpc.reference(model, inputs, weights=weights)["y0_0"]
    )
