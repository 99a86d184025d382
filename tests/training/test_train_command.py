"""mpc train: batches, schedules, reports and errors."""

import csv
import os
import pty
import subprocess

import numpy as np
import pytest

from harness import BINARY
from steps import WAYS, run_training, way_options

# Its loss is the weighted sum of a batch's values, and every step lowers w by the learning rate.
PROBE = """
input x: f32[3]
w = weight("w", [1])
output y = x * w
train {
  loss = sum(x * (10.0 ** cast(arange(3), f32))) + sum(w - detach(w))
  optimizer = sgd(lr = 0.5)
}
"""
CLASSIFIER = """
param classes = 4
input x: f32[2, 5]
output logits = x |> body: linear(6) |> relu |> head: linear(classes)
train {
  loss = cross_entropy(logits)
  optimizer = sgd(lr = 0.1)
}
"""
ZERO = {"w": np.zeros(1, np.float32)}


@pytest.fixture(params=WAYS)
def way(request):
    return way_options(request.param)


@pytest.fixture
def data(rng):
    return {"x": rng.standard_normal((8, 5), np.float32), "target": rng.integers(0, 4, 8)}


def rows_taken(run):
    return [int(digit) for loss in run.losses for digit in f"{round(loss):03}"[::-1]]


@pytest.mark.parametrize("count", [6, 7, 2])
def test_batches_go_round_and_round(mpc, way, count):
    run = run_training(mpc, PROBE, {"x": np.arange(count, dtype=np.float32)}, steps=5, **way)
    assert list(run.steps) == [1, 2, 3, 4, 5]
    assert rows_taken(run) == [row % count for row in range(15)]


def test_each_epoch_is_shuffled_by_the_seed(mpc, way):
    x = {"x": np.arange(10, dtype=np.float32)}
    first, again, other = (
        rows_taken(run_training(mpc, PROBE, x, epochs=3, shuffle=True, seed=seed, **way))
        for seed in (1, 1, 2)
    )
    epochs = [first[start : start + 10] for start in (0, 10, 20)]
    assert len(first) == 30
    assert all(sorted(epoch) == list(range(10)) for epoch in epochs)
    assert len({tuple(epoch) for epoch in epochs}) == 3
    assert first == again != other


def test_files_as_saved(mpc, data):
    plain = run_training(mpc, CLASSIFIER, data, steps=6, shuffle=True, reference=True)
    odd = {"x": np.asfortranarray(data["x"].astype(">f8")), "target": data["target"].astype(np.uint8)}
    assert run_training(mpc, CLASSIFIER, odd, steps=6, shuffle=True, reference=True).steps == plain.steps


def test_a_file_may_be_larger_than_a_tensor(mpc):
    path = mpc.path(".npy")
    rows = np.lib.format.open_memmap(path, "w+", np.uint8, (2**21 + 1, 1024))  # sparse on the disk
    rows[:2] = [[1], [3]]
    model = """
    input x: u8[1, 1024]
    output y = cast(x, f32) * weight("w", [1])
    train { loss = mean(y)
            optimizer = sgd(lr = 0) }
    """
    weights = {"w": np.ones(1, np.float32)}
    run = run_training(mpc, model, ["--input", f"x={path}"], steps=3, weights=weights, reference=True)
    assert run.steps == {1: 1, 2: 3, 3: 0}


def test_an_input_without_a_batch_axis_stays(mpc):
    model = PROBE.replace("input x: f32[3]", "input rows: f32[3]\ninput shift: f32[1]\nx = rows + shift")
    inputs = {"rows": np.arange(6, dtype=np.float32), "shift": np.ones(1, np.float32)}
    assert rows_taken(run_training(mpc, model, inputs, steps=2, reference=True)) == [1, 2, 3, 4, 5, 6]


def read_csv(path):
    with path.open() as file:
        rows = list(csv.DictReader(file))
    return {key: [float(row[key]) for row in rows] for key in rows[0]}


def test_warm_up_and_cosine_reach_the_step(mpc, way):
    log = mpc.path(".csv")
    schedule = {"lr": 2, "warmup": 2, "schedule": "cosine", "final_lr": 0.25, "loss_csv": log}
    run = run_training(mpc, PROBE, {"x": np.ones(6, np.float32)}, steps=6, weights=ZERO, **schedule, **way)
    rates = [1, 2, *(0.25 + 1.75 * (1 + np.cos(np.pi * np.arange(4) / 4)) / 2)]
    table = read_csv(log)
    assert table == {
        "step": [1, 2, 3, 4, 5, 6],
        "epoch": [0.5, 1, 1.5, 2, 2.5, 3],
        "lr": pytest.approx(rates),
        "loss": pytest.approx(run.losses),
    }
    assert run.weights["w"] == pytest.approx(-sum(rates))


def test_a_resumed_csv_repeats_no_step(mpc, data):
    log = mpc.path(".csv")
    early = run_training(mpc, CLASSIFIER, data, steps=2, reference=True)
    whole = run_training(mpc, CLASSIFIER, data, steps=4, loss_csv=log, reference=True)
    expected = log.read_text()
    run_training(mpc, CLASSIFIER, data, steps=2, resume=early.path, loss_csv=log, reference=True)
    assert log.read_text() == expected
    assert len(whole.steps) == 4


def test_a_run_without_save_keeps_what_it_has_learnt(mpc, data):
    command = ["train", *mpc.arguments(CLASSIFIER, steps=2, reference=True), *mpc.inputs(data)]
    before = set(mpc.folder.iterdir())
    mpc(*command, "--save", "/dev/null")
    assert set(mpc.folder.iterdir()) == before
    said = mpc(*command).stderr
    (path,) = mpc.folder.glob("trained-*.safetensors")
    assert path.name in said
    assert path.read_bytes() == run_training(mpc, CLASSIFIER, data, steps=2, reference=True).path.read_bytes()


def test_log_every(mpc, data):
    assert list(run_training(mpc, CLASSIFIER, data, steps=7, log_every=3, reference=True).steps) == [3, 6, 7]
    assert not run_training(mpc, CLASSIFIER, data, steps=7, log_every=0, reference=True).steps


def test_the_bar_is_drawn_only_on_a_terminal(mpc, data):
    command = [BINARY, "train", *mpc.arguments(CLASSIFIER, steps="4", reference=True), *mpc.inputs(data)]
    terminal, other_end = pty.openpty()
    subprocess.run(
        command, stdout=subprocess.DEVNULL, stderr=other_end, cwd=mpc.folder, check=True, timeout=60
    )
    shown = os.read(terminal, 1 << 16).decode()
    os.close(terminal)
    os.close(other_end)
    assert "[#####...............] 1/4" in shown
    assert shown.endswith("\r\033[K")
    assert (
        "\r" not in subprocess.run(command, capture_output=True, cwd=mpc.folder, check=True).stderr.decode()
    )


def test_a_pretrained_body_under_a_new_head(mpc, data, way):
    old = run_training(mpc, CLASSIFIER, data, steps=1, set={"classes": 9}, reference=True)
    refused = run_training(mpc, CLASSIFIER, data, steps=1, weights=old.path, status=1, **way)
    assert "head.weight" in refused.stderr
    new = run_training(mpc, CLASSIFIER, data, steps=3, weights=old.path, fresh="head", freeze="body", **way)
    start = run_training(mpc, CLASSIFIER, data, steps=0, weights=old.path, fresh="head", **way)
    assert new.weights["head.weight"].shape == (4, 6)
    assert not np.array_equal(new.weights["head.weight"], start.weights["head.weight"])
    np.testing.assert_array_equal(new.weights["body.weight"], old.weights["body.weight"])


def test_a_plan_trains_as_its_model_does(mpc, data, target):
    flags = {"loss": "cross_entropy", "optimizer": "adam(lr=0.01)", "target": target, "deterministic": True}
    plan = mpc.compile(CLASSIFIER, train=True, **flags)
    assert (
        run_training(mpc, plan, data, steps=4).steps
        == run_training(mpc, CLASSIFIER, data, steps=4, **flags).steps
    )


def test_an_inference_plan_is_refused(mpc, data):
    plan = mpc.compile(CLASSIFIER, target="host")
    assert "compile its model with --train" in run_training(mpc, plan, data, steps=1, status=1).stderr


@pytest.mark.parametrize("label", [4, -1, 2**32 + 1])
def test_a_bad_label_names_its_step(mpc, data, way, label):
    data["target"][5] = label
    run = run_training(mpc, CLASSIFIER, data, steps=4, save_every=2, status=1, **way)
    assert list(run.steps) == [1, 2]
    for part in ("error: step 3: ", "'target'", f"{label} (row 5)", "holds step 2"):
        assert part in run.stderr
    assert run.optimizer["course/steps"] == 2


def test_a_non_finite_loss_names_its_step_and_cause(mpc, data, way):
    data["x"][4, 1] = np.nan
    run = run_training(mpc, CLASSIFIER.replace("|> relu", ""), data, steps=4, status=1, **way)
    assert "step 3: the loss is NaN: input 'x' holds NaN in row 4" in run.stderr
    assert not run.path.exists()


def test_the_steps_before_a_failed_one_are_rescued(mpc, data, way):
    bad = data | {"x": np.float32(np.where(np.arange(8)[:, None] == 4, np.nan, data["x"]))}
    failed = run_training(mpc, CLASSIFIER, bad, steps=3, status=1, **way)
    assert f"{failed.path}.rescued keeps what was learnt up to step 2" in failed.stderr
    resumed = run_training(mpc, CLASSIFIER, data, resume=f"{failed.path}.rescued", **way)
    straight = run_training(mpc, CLASSIFIER, data, steps=3, **way)
    assert list(resumed.steps) == [3]
    np.testing.assert_allclose(
        resumed.weights["head.weight"], straight.weights["head.weight"], rtol=1e-4, atol=1e-6
    )


def test_a_batch_of_ignored_labels_is_named(mpc, data, way):
    data["target"][2:4] = -100
    run = run_training(mpc, CLASSIFIER, data, steps=4, status=1, **way)
    assert "step 2: the loss is NaN: every label of the batch is the ignored one" in run.stderr


def test_divergence_stops_and_spares_the_checkpoint(mpc, data, way):
    inputs = {"x": data["x"], "target": np.ones((8, 4), np.float32)}
    model = mpc.write(CLASSIFIER.replace("|> relu", ""))
    good = run_training(mpc, model, inputs, steps=1, loss="mse", **way)
    before = good.path.read_bytes()
    run = run_training(mpc, model, inputs, steps=50, loss="mse", lr=1e3, save=good.path, status=1, **way)
    assert f"step {len(run.steps) + 1}: the loss is" in run.stderr
    assert "training has diverged" in run.stderr
    last = run_training(mpc, model, inputs, steps=1, loss="mse", lr=1e39, save=good.path, status=1, **way)
    assert "step 1 left" in last.stderr
    assert good.path.read_bytes() == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"target": np.zeros(7, np.int64)}, "'x' has 8 rows and 'target' has 7"),
        ({"target": np.zeros(8, np.float32)}, "wrong element type"),
        ({"x": np.zeros((8, 4), np.float32)}, "wrong shape"),
        ({"x": np.zeros((0, 5), np.float32)}, "wrong shape"),
        ({"label": np.zeros(8, np.int64)}, "unknown input 'label'"),
    ],
)
def test_files_that_do_not_fit(mpc, data, change, message):
    assert message in run_training(mpc, CLASSIFIER, data | change, steps=1, reference=True, status=1).stderr


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        ({}, 2, "needs --steps N or --epochs N"),
        ({"steps": 1, "epochs": 1}, 2, "cannot be used together"),
        ({"steps": 1, "schedule": "linear"}, 2, "constant or cosine"),
        ({"steps": 1, "final_lr": 0.1}, 1, "need --schedule cosine"),
        ({"steps": 2**63}, 1, "too large"),
        ({"steps": 1, "save": "missing/w.safetensors"}, 1, "cannot write missing/w.safetensors"),
        ({"steps": 1, "loss_csv": "missing/loss.csv"}, 1, "cannot write missing/loss.csv"),
    ],
)
def test_mistakes_are_found_before_the_first_step(mpc, data, options, status, message):
    run = run_training(mpc, CLASSIFIER, data, reference=True, status=status, **options)
    assert message in run.stderr
    assert not run.steps


@pytest.mark.parametrize(("flag", "name"), [("--save", "keep.net"), ("--loss-csv", "keep.npy")])
def test_training_leaves_models_and_data_alone(mpc, flag, name):
    kept = mpc.write("kept", name)
    arguments = mpc.arguments("input x: f32[2, 4]\noutput y = x |> a: linear(4)", loss="mse", optimizer="sgd")
    inputs = mpc.inputs(dict.fromkeys(["x", "target"], np.ones((2, 4), np.float32)))
    assert "name of a model or its data" in mpc.error("train", *arguments, *inputs, "--steps", 1, flag, kept)
    assert kept.read_text() == "kept"
