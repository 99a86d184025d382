"""Resizing keeps the layout of the convolutions around it."""

import pytest

from harness import assert_close

RESIZES = [
    'scale_factor = 2, mode = "bilinear"',
    'size = [29, 7], mode = "bilinear", align_corners = true',
    'size = [5, 31], mode = "bicubic"',
    "size = [23, 19]",
    "scale_factor = 3",
]


def test_channels_last_values(mpc, target, rng):
    model = "input x: f32[2, 9, 11, 12]\nh = permute(x, 0, 3, 1, 2) + 1\n" + "".join(
        f"output y{i} = interpolate(h, {resize})\n"
        f"output z{i} = interpolate(h, {resize}) |> relu |> c{i}: conv2d(4, 1)\n"
        for i, resize in enumerate(RESIZES)
    )
    inputs = {"x": rng.standard_normal([2, 9, 11, 12], "float32")}
    outputs = mpc.run(model, inputs, target=target, precision="fp32")
    for name, expected in mpc.reference(model, inputs).items():
        assert_close(outputs[name], expected, "fp32", name)


def decoder(resize):
    return f"""
        input x: f32[2, 8, 9, 11]
        up = x |> a: conv2d(16, 1) |> interpolate({resize})
        output y = concat([up, relu(up)], 1) |> b: conv2d(8, 1)
        train {{ loss = mse(y); optimizer = sgd(0.1) }}
    """


@pytest.mark.parametrize("resize", RESIZES)
def test_no_launch_between_convolutions_transposes(mpc, resize):
    steps = mpc.explain(decoder(resize), target="host", precision="fp16")["steps"]
    assert not [step["label"] for step in steps[1:-1] if any("transpose" in note for note in step["notes"])]


def test_gradients(mpc, target):
    arguments = mpc.arguments(decoder(RESIZES[0]), target=target, precision="bf16", train=True)
    assert "ok" in mpc("check", *arguments).stdout


def test_an_output_is_upsampled_from_its_own_layout(mpc):
    model = """
        input x: f32[1, 8, 32, 32]
        output y = x |> a: conv2d(21, 1) |> interpolate(scale_factor = 8, mode = "bilinear")
    """
    *_, convert, resize = mpc.explain(model, target="host", precision="fp16")["steps"]
    assert any("tiled transpose" in note for note in convert["notes"])
    assert any("pointwise" in note for note in resize["notes"])


def test_a_channels_last_input_and_output_take_one_launch(mpc):
    model = """
        input x: f32[1, 64, 64, 16]
        h = x |> permute(0, 3, 1, 2) |> interpolate(scale_factor = 2, mode = "bilinear")
        output y = permute(h, 0, 2, 3, 1)
    """
    (step,) = mpc.explain(model, target="host")["steps"]
    assert any("pointwise, 4 elements" in note for note in step["notes"])
