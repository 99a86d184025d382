"""Grouped convolutions and those over three axes, with their gradients."""

import pytest

from convolutions import Conv, assert_exact_forward, assert_exact_gradients

GROUPED = [
    Conv([2, 128, 9, 10], 128, [3, 3], 32, "padding = 1"),
    Conv([2, 60, 7, 8], 30, [3, 3], 3, "stride = 2, padding = 1"),
    Conv([1, 14, 6, 5], 6, [1, 1], 2),
    Conv([2, 168, 8, 9], 168, [3, 3], 7, "padding = 1"),
    Conv([1, 192, 70], 192, [32], 4, "padding = 16"),
    Conv([2, 33, 5, 6], 22, [3, 2], 11, "stride = [1, 2]", transposed=True),
]


@pytest.mark.parametrize("own", [False, True], ids=["any", "own-kernels"])
def test_groups_of_any_width_are_exact(mpc, target, rng, own):
    assert_exact_forward(mpc, GROUPED, rng, target=target, precision="fp16", no_libraries=own)


def test_gradients_of_groups_are_exact(mpc, target, rng):
    assert_exact_gradients(mpc, GROUPED, rng, target=target, precision="fp16", no_libraries=True)


@pytest.mark.parametrize(("channels", "groups"), [(128, 32), (168, 7), (60, 3), (464, 2)])
@pytest.mark.parametrize("own", [False, True], ids=["any", "own-kernels"])
def test_groups_of_any_width_get_a_tensor_core_kernel(mpc, channels, groups, own):
    model = f"""input x: f32[16, {channels}, 56, 56]
        output y = x |> conv2d({channels}, 3, 1, 1, groups = {groups}) |> relu"""
    steps = mpc.explain(model, target="host", precision="fp16", no_libraries=own)["steps"]
    assert any("generated wgmma" in note for step in steps for note in step["notes"])


def test_three_axes_are_one_contraction_that_takes_its_norm_and_activation(mpc):
    """Only the filter that is deep and wide too needs its planes gathered."""
    model = """input x: f32[2, 16, 4, 8, 8]
        h = x |> a: conv3d(16, [1, 3, 3], 1, [0, 1, 1]) |> na: batch_norm |> relu
        g = h |> b: conv3d(16, [3, 1, 1], 1, [1, 0, 0]) |> nb: batch_norm
        output y = relu(g + h) |> c: conv3d(16, 3, 1, 1) |> nc: batch_norm |> relu"""
    steps = mpc.explain(model, target="host", precision="fp16")["steps"]
    contracts = [step["flops"] > 0 for step in steps]
    assert contracts[:5] == [False, True, True, False, True]
    assert sum(contracts) == 3


def test_a_window_deeper_than_the_volume_is_refused(mpc):
    model = """input x: f32[1, 4, 2, 5, 5]
        output y = conv3d(x, 4, 3)"""
    assert "deeper than the padded input" in mpc.error(
        *mpc.arguments(model, target="host"), "-o", mpc.path(".plan")
    )
