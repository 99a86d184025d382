"""A NaN or an infinity spoils the results that depend on it, and no others."""

import numpy as np
import pytest

import mpc as package_
from harness import assert_close
from steps import KEEP_GRADIENTS, train
from variants import floats, source


def run(mpc, target, inputs, **expressions):
    body = "\n".join(f"output {name} = {text}".replace("'", '"') for name, text in expressions.items())
    return mpc.run(source(inputs, body), inputs, target=target)


def assert_same(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.usefixtures("package")
def test_roi_align_gives_every_pixel_its_gradient(mpc, target, rng):
    """Each of the box's four bins is the mean of four whole pixels."""
    x = rng.standard_normal((1, 3, 5, 6), np.float32)
    x[0, 0, 1, 1], x[0, 1, 2, 3], x[0, 2, 3, 0], x[0, 2, 4, 5] = np.nan, np.inf, -np.inf, np.nan
    inputs = {"x": x, "boxes": floats([[0, 0, 0, 4, 4]])}
    model = source(inputs, "output y = roi_align(x, boxes, 2, aligned = true)")
    plan = package_.load(mpc.compile(model, target=target, precision="fp32", gradients="x"))
    assert_same(plan.entries["forward"](**inputs), x[..., :4, :4].reshape(1, 3, 2, 2, 2, 2).mean((3, 5)))
    given, backward = (
        inputs | {"y.grad": rng.standard_normal((1, 3, 2, 2), np.float32)},
        plan.entries["backward"],
    )
    expected = np.zeros_like(x)
    expected[..., :4, :4] = given["y.grad"].repeat(2, 2).repeat(2, 3) / 4
    assert_same(backward(**{info.name: given[info.name] for info in backward.inputs}), expected)


def passes_of(mpc, target, inputs, body, slopes, **options):
    """The output `y`, and the gradient of `x`."""
    plan = package_.load(mpc.compile(source(inputs, body), target=target, gradients="x", **options))
    y, backward = plan.entries["forward"](**inputs), plan.entries["backward"]
    given = inputs | {"y.grad": slopes}
    return y, backward(**{info.name: given[info.name] for info in backward.inputs})


@pytest.mark.usefixtures("package")
def test_a_bad_gradient_reaches_only_the_pixels_of_its_bin(mpc, target, rng):
    inputs = {"x": rng.standard_normal((2, 2, 5, 6), np.float32), "boxes": floats([[0, 0, 0, 4, 4]])}
    slopes = rng.standard_normal((1, 2, 2, 2), np.float32)
    slopes[0, 0, 0, 1], slopes[0, 1, 1, 1] = np.nan, np.inf
    body = "output y = roi_align(x, boxes, 2, aligned = true)"
    expected = np.zeros_like(inputs["x"])
    expected[:1, :, :4, :4] = np.where(np.isfinite(slopes), slopes, np.nan).repeat(2, 2).repeat(2, 3) / 4
    assert_same(passes_of(mpc, target, inputs, body, slopes, precision="fp32")[1], expected)


@pytest.mark.usefixtures("package")
@pytest.mark.parametrize("rows", [6, pytest.param(40, marks=pytest.mark.slow_on_host)])
def test_a_bad_gradient_reaches_only_the_row_that_was_looked_up(mpc, target, rng, rows):
    inputs = {"x": rng.standard_normal((rows, 32), np.float32), "ids": np.array([1, 4, 1, 0, 5])}
    slopes = rng.standard_normal((5, 32), np.float32)
    slopes[2, 7] = np.nan
    expected = np.zeros_like(inputs["x"])
    np.add.at(expected, inputs["ids"], slopes)
    assert_same(passes_of(mpc, target, inputs, "output y = x[ids]", slopes, precision="fp32")[1], expected)


def test_a_relu_drops_the_infinite_gradient_of_a_row_that_was_looked_up(mpc, target, rng):
    inputs = {"x": rng.standard_normal((6, 8), np.float32), "ids": np.array([1, 4, 1, 0, 5])}
    model = source(inputs, f"output loss = sum(sqrt(relu(linear(x, 32))[ids]))\n{KEEP_GRADIENTS}")
    expected = train(mpc, model, inputs, 1, reference=True).weights["weight"]
    assert_close(
        train(mpc, model, inputs, 1, target=target, precision="fp32").weights["weight"], expected, "fp32"
    )


GROUPED = "y = conv2d(layer_norm(x, elementwise_affine = false), 32, 3, padding = 1, groups = 8)"


@pytest.mark.usefixtures("package")
def test_groups_that_stay_apart_keep_a_nan_to_themselves(mpc, target, rng):
    x, slopes = rng.standard_normal((2, 2, 32, 8, 8), np.float32)
    x[0, 5, 3, 3] = slopes[1, 9, 4, 4] = np.nan
    y, gradient = passes_of(mpc, target, {"x": x}, f"output {GROUPED}", slopes)
    assert list(np.flatnonzero(np.isnan(y[0]).any((1, 2)))) == [4, 5, 6, 7]
    assert list(np.flatnonzero(np.isnan(gradient[1]).any((1, 2)))) == [8, 9, 10, 11]


@pytest.mark.parametrize(
    ("output", "is_exact"),
    [("relu(y) |> mix: conv2d(64, 1)", False), ("where(isnan(y), 0, y) |> mix: conv2d(64, 1)", True)],
)
def test_groups_that_a_dense_layer_mixes_keep_their_tensor_cores(mpc, output, is_exact):
    model = f"input x: f32[2, 32, 8, 8]\n{GROUPED}\noutput z = {output}"
    dump = mpc(*mpc.arguments(model, target="host", gradients="x", dump_after="precision")).stdout
    grouped = [line for line in dump.splitlines() if "groups=8" in line]
    assert len(grouped) == 2
    assert all(("math=fp32" if is_exact else "math=bf16") in line for line in grouped)


@pytest.mark.parametrize("n", [7, 8, pytest.param(1030, marks=pytest.mark.slow_on_host)])
def test_a_real_signal_has_real_ends_in_its_spectrum(mpc, target, rng, n):
    ends = [0] if n % 2 else [0, n // 2]
    x, spectrum = (rng.standard_normal(shape, np.float32) for shape in [(16, n, 1), (n // 2 + 1, 2)])
    expected = np.fft.irfft(spectrum[:, 0] + 1j * spectrum[:, 1], n)
    x[0, 3], spectrum[ends, 1] = np.nan, np.nan
    found = run(
        mpc, target, {"x": x, "z": spectrum}, y="dft(x, onesided = true)", back=f"dft(z, {n}, 0, true, true)"
    )
    assert_same(found["back"][:, 0], expected)
    assert np.isnan(found["y"][0, :, 0]).all()
    assert not found["y"][:, ends, 1].any()
    angles = np.arctan2(found["y"][1:, ends, 1], found["y"][1:, ends, 0])
    assert_same(angles, np.pi * (np.fft.rfft(x[1:, :, 0]).real[:, ends] < 0))


def test_the_corners_of_an_image_s_spectrum_are_real(mpc, target, rng):
    x = rng.standard_normal((8, 6, 1), np.float32)
    y = run(mpc, target, {"x": x}, y="dft(x, onesided = true) |> dft(dim = 0)")["y"]
    assert_same(y[..., 0] + 1j * y[..., 1], np.fft.rfft2(x[..., 0]))
    assert not y[::4, ::3, 1].any()


ROW = floats([np.inf, 1, 2, 3, np.nan, 5, 6, 7, -np.inf])[None, None]
DOUBLED = floats([np.inf, np.inf, 1, 1.5, 2, 2.5, 3, *[np.nan] * 3, 5, 5.5, 6, 6.5, 7, -np.inf, -np.inf])


def test_resizing_reads_no_tap_with_a_weight_of_zero(mpc, target):
    found = run(
        mpc,
        target,
        {"x": ROW},
        linear="interpolate(x, 17, mode = 'linear', align_corners = true)",
        cubic="interpolate(x[none], [1, 17], mode = 'bicubic', align_corners = true)",
    )
    assert_same(found["linear"].ravel(), DOUBLED)
    assert_same(found["cubic"].ravel()[::2], ROW.ravel())


@pytest.mark.parametrize(("mode", "width"), [("linear", 9), ("cubic", 9), ("linear", "5..12")])
def test_nor_does_onnx_s(mpc, target, mode, width):
    onnx_text = pytest.importorskip("onnx_text")
    body = f'y = Resize<mode="{mode}", coordinate_transformation_mode="align_corners">(x, , , sizes)'
    path = onnx_text.save(mpc, body, "float[1, 1, width] x", sizes=[1, 1, 17])
    plan = mpc.compile(path, target=target, set={"width": width})
    step = 1 if mode == "linear" else 2
    assert_same(mpc.run(plan, {"x": ROW})["y"].ravel()[::step], DOUBLED[::step])


def test_grid_sample_keeps_an_infinity_at_the_border(mpc, target):
    inputs = {"x": floats([[[[1, 2], [3, np.inf]]]]), "grid": floats([[[[1, 1], [0.9, 1.2]]]])}
    modes = {mode: f"grid_sample(x, grid, padding_mode = '{mode}')" for mode in ("border", "reflection")}
    for found in run(mpc, target, inputs, **modes).values():
        np.testing.assert_equal(found.ravel(), [np.inf, np.inf])
