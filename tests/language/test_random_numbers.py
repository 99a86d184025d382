"""Random sampling, in the language and in ONNX."""

import numpy as np
import pytest

from onnx_text import save
from steps import run_training

N = 20000
CHANCES = np.float32([[0.1, 0, 0.6, 0.3], [0, 0, 0, 2]])
# Five standard errors of a mean of N values whose deviation is 1.
CLOSE = 5 / N**0.5


def assert_spread(values, mean, deviation):
    assert abs(values.mean() - mean) < CLOSE * deviation
    assert abs(values.std() - deviation) < CLOSE * deviation


def assert_shares(classes):
    shares = np.stack([np.bincount(row, minlength=4) for row in classes]) / N
    np.testing.assert_allclose(shares, CHANCES / CHANCES.sum(1, keepdims=True), atol=CLOSE / 2)
    assert not shares[CHANCES == 0].any()


def test_distributions(mpc, target):
    model = f"""input p: f32[2, 4]
        output u = rand({N}), z = randn([{N}]), other = randn({N}), classes = multinomial(p, {N}, true)
        output distinct = multinomial(expand(p[0], {N}, 4), 3), same = dropout2d(ones([2, 3, 4, 5]))"""
    y = mpc.run(model, {"p": CHANCES}, target=target, precision="fp32")
    assert_spread(y["u"], 0.5, 12**-0.5)
    assert_spread(y["z"], 0, 1)
    assert abs((abs(y["z"]) < 1).mean() - 0.6827) < CLOSE / 2
    assert abs(np.corrcoef(y["z"], y["other"])[0, 1]) < CLOSE
    assert_shares(y["classes"])
    assert (np.sort(y["distinct"]) == [0, 2, 3]).all()
    assert abs((y["distinct"][:, 0] == 2).mean() - 0.6) < CLOSE / 2
    assert (y["same"] == 1).all()


def test_onnx_distributions(mpc, target):
    body = f"""u = RandomUniform<shape=[{N}], low=-1.0, high=3.0>()
        z = RandomNormal<shape=[{N}], mean=2.0, scale=0.5, dtype=11, seed=7.0>()
        like = RandomNormalLike(u) flat = RandomUniformLike<dtype=10>(z)
        p = Abs(like) never = Sub(p, p) coins = Bernoulli(flat) tails = Bernoulli<dtype=9>(never)
        classes = Multinomial<sample_size={N}>(x)"""
    inputs = {"x": np.log(CHANCES, out=np.full_like(CHANCES, -np.inf), where=CHANCES > 0)}
    y = mpc.run(save(mpc, body, inputs, "u, z, like, coins, tails, classes"), inputs, target=target)
    assert [y[name].dtype for name in ("z", "coins", "classes")] == [np.float64, np.float16, np.int32]
    assert_spread(y["u"], 1, 4 * 12**-0.5)
    assert_spread(y["z"], 2, 0.5)
    assert_spread(y["like"], 0, 1)
    assert_spread(y["coins"].astype(float), 0.5, 0.5)
    assert not y["tails"].any()
    assert_shares(y["classes"])


NOISY = """param batch = 256
    input x: f32[batch, 512]
    h = x |> a: linear(512)
    output y = h * randn(h.shape) |> b: linear(512)"""


def test_the_seed_decides_and_the_reference_agrees(mpc, target):
    first, again, other = (mpc.run("output y = rand(64)", {}, target=target, seed=s)["y"] for s in (1, 1, 2))
    assert (first == again).all()
    assert (first != other).all()
    assert "not judged" not in mpc("check", mpc.write(NOISY), "--target", target).stdout


def test_dropout2d_drops_whole_channels(mpc):
    model = "input x: f32[50, 40, 2, 3]\noutput y = dropout2d(x * weight('w', [], 1, 0), 0.25)"
    inputs = {"x": np.ones((50, 40, 2, 3), np.float32), "target": np.ones((50, 40, 2, 3), np.float32)}
    y = mpc.reference(model, inputs, loss="mse", optimizer="sgd", outputs="y")["y"]
    assert (y == y[:, :, :1, :1]).all()
    np.testing.assert_allclose(np.unique(y), [0, 4 / 3], 1e-6)
    assert abs((y == 0).mean() - 0.25) < 0.05


@pytest.mark.parametrize("way", [{"reference": True}, {"target": "host"}])
def test_an_onnx_dropout_draws_anew_in_each_step(mpc, way):
    inputs = {"x": np.ones((1, 4000), np.float32), "target": np.zeros((1, 4000), np.float32)}
    body = "scaled = PRelu(x, w) y = Dropout(scaled, half, yes)"
    path = save(mpc, body, "float[1, 4000] x", w=[1.0], half=0.5, yes=True)
    losses = run_training(mpc, path, inputs, steps=3, loss="mse", optimizer="sgd(lr=0)", **way).losses
    assert len(set(losses)) == 3
    np.testing.assert_allclose(losses, 2, atol=0.16)


def test_each_run_draws_anew(mpc, target):
    """Also in a run that the guard sends to FP32, and from one shape to the next."""
    package = pytest.importorskip("mpc")
    model = NOISY + "\noutput noise = rand(32)"
    path = mpc.compile(model, target=target, set={"batch": "4,256"})
    x = np.ones((256, 512), np.float32)
    first, second = package.load(path), package.load(path)
    draws = [first(batch)[1].tobytes() for batch in (x, x, x[:4], x * 1e9, x)]
    assert len(set(draws)) == len(draws)
    assert first.fallback_runs == 1
    assert [second(x)[1].tobytes() for _ in draws] == draws
