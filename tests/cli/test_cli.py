"""The command line's contract: exit statuses, streams, options, and one clear message for each mistake."""

import json
import re

import numpy as np
import pytest

from harness import BINARY, ROOT, assert_close, gpu_target

COMMANDS = ["compile", "run", "check", "bench", "explain"]

MODEL = """\
param batch = 4
input x: f32[batch, 8]
hidden = x |> first: linear(16) |> tanh
output logits = hidden |> second: linear(8)
"""

LOOKUP = """\
input ids: i32[4]
output rows = table: embedding(ids, 10, 8)
"""

without_gpu = pytest.mark.skipif(gpu_target() is not None, reason="needs a machine without a GPU")


@pytest.fixture
def state(rng):
    shapes = {"first.weight": (16, 8), "first.bias": (16,), "second.weight": (8, 16), "second.bias": (8,)}
    return {key: rng.normal(0, 0.3, shape).astype(np.float32) for key, shape in shapes.items()}


@pytest.fixture
def x(rng):
    return rng.normal(size=(4, 8)).astype(np.float32)


@pytest.fixture
def model(mpc, state):
    """The arguments for MODEL with its weights."""
    return [mpc.write(MODEL, "model.net"), "--weights", mpc.weights(state)]


@pytest.fixture
def plan(mpc, model):
    mpc(*model, "--target", "host", "--precision", "fp32", "-o", "model.plan")
    return mpc.folder / "model.plan"


def forward(state, x):
    hidden = np.tanh(x.astype(np.float64) @ state["first.weight"].T + state["first.bias"])
    return hidden @ state["second.weight"].T + state["second.bias"]


def assert_one_error(mpc, arguments, *parts, status=1):
    __tracebackhide__ = True
    result = mpc(*arguments, status=status)
    assert result.stdout == ""
    assert result.stderr.count("error:") == 1, result.stderr
    for part in parts:
        assert part in result.stderr


class TestUsage:
    def test_version(self, mpc):
        assert re.fullmatch(r"mpc \d+\.\d+\.\d+\n", mpc("--version").stdout)

    def test_no_arguments_is_wrong_usage(self, mpc):
        assert mpc.error(status=2) == mpc("--help").stdout == mpc("-h").stdout

    @pytest.mark.parametrize("command", COMMANDS)
    def test_help_lists_a_commands_own_options_and_the_manual_has_them(self, mpc, command):
        result = mpc(command, "--help")
        assert result.stderr == ""
        assert result.stdout == mpc("help", command).stdout
        flags = re.findall(r"^  (--[a-z-]+)", result.stdout, re.MULTILINE)
        assert ("--json" in flags) == (command in ("bench", "explain"))
        manual = (ROOT / "docs/reference/cli.md").read_text()
        assert [flag for flag in flags if flag not in manual] == []

    @pytest.mark.parametrize(
        ("line", "message"),
        [
            ("rnu m.plan", "unknown command 'rnu'; did you mean 'run'?"),
            ("m.net -o p --precison fp16", "did you mean '--precision'?"),
            ("m.net -o p --dump-after sorce", "did you mean 'source'?"),
            ("m.net -o p --disable fuze", "did you mean 'fuse'?"),
            ("m.net -o p --precision int8", "auto, fp32, tf32, fp16, bf16 or fp8, not 'int8'"),
            ("m.net -o p --target cpu", "not 'cpu'"),
            ("m.net -o p --tune slow", "off, fast or full"),
            ("m.net -o p --seed -1", "not '-1'"),
            ("m.net -o p --seed 18446744073709551616", "whole number"),
            ("m.net -o p --set batch", "not 'batch'"),
            ("m.net -o p --weights", "--weights needs a value"),
            ("m.net --weights --seed 1 -o p", "--weights needs a value"),
            ("m.net -o=", "-o needs a value"),
            ("m.net", "needs -o PLAN"),
            ("a.net b.net -o p", "found 'a.net' and 'b.net'"),
            ("run", "no MODEL or PLAN"),
            ("run m.net --json", "not an option of run"),
            ("run m.net --eager=1", "takes no value"),
            ("run m.net --eager --reference", "cannot be used together"),
            ("run m.net --input x=a.npy --input x=b.npy", "'x' twice"),
            ("run m.plan --precision fp16", "--precision needs a MODEL"),
            ("check m.plan", "--expect"),
            ("check m.net --tolerance nan", "not 'nan'"),
        ],
    )
    def test_wrong_usage(self, mpc, line, message):
        assert_one_error(mpc, line.split(), message, "--help", status=2)

    def test_options_go_anywhere_in_either_form(self, mpc, model, plan):
        mpc("-o=b.plan", "--precision=fp32", f"--weights={model[2]}", "--target=host", "--", model[0])
        assert (mpc.folder / "b.plan").read_bytes() == plan.read_bytes()
        assert json.loads(mpc("--json", "explain", plan).stdout)["precision"] == "fp32"

    def test_results_that_cannot_be_written_are_a_failure(self, mpc):
        result = mpc("--version", under=["sh", "-c", '"$@" > /dev/full', "sh"], status=1)
        assert "standard output" in result.stderr


class TestCompile:
    def test_summary(self, mpc, model):
        result = mpc(*model, "--target", "sm_80", "-o", "p")
        assert result.stderr == ""
        lines = result.stdout.splitlines()
        assert lines[0] == "p: model.net for sm_80"
        assert [line.split()[0] for line in lines[1:]] == [
            "kernels",
            "precision",
            "checked",
            "memory",
            "needs",
            "seconds",
        ]

    def test_seed_decides_absent_weights(self, mpc, model):
        plans = [mpc.compile(model[0], target="host", seed=seed).read_bytes() for seed in (None, 0, 1)]
        assert plans[0] == plans[1] != plans[2]
        assert "warning" in mpc(model[0], "--target", "host", "-o", "p").stderr

    @pytest.mark.parametrize(
        ("text", "parts"),
        [
            ("input x: f32[4, 8]\noutput y = x + * 2\n", ["bad.net:2:16: error:", "^"]),
            ("input x: f32[4, 8]\ninput z: f32[3]\noutput y = x + z\n", ["bad.net:3:", "[4, 8]", "[3]"]),
        ],
    )
    def test_a_bad_model_leaves_the_old_plan(self, mpc, plan, text, parts):
        before = plan.read_bytes()
        assert_one_error(mpc, [mpc.write(text, "bad.net"), "-o", plan], *parts)
        assert plan.read_bytes() == before

    def test_missing_weight(self, mpc, model, state):
        del state["second.bias"]
        assert_one_error(mpc, [model[0], "--weights", mpc.weights(state), "-o", "p"], "second.bias")
        assert not (mpc.folder / "p").exists()

    def test_misshapen_weight(self, mpc, model, state):
        weights = mpc.weights(state | {"first.weight": np.zeros((16, 9), np.float32)})
        assert_one_error(
            mpc, [model[0], "--weights", weights, "-o", "p"], "first.weight", "[16, 9]", "[16, 8]"
        )

    def test_dropped_gpu(self, mpc, model):
        assert_one_error(mpc, [*model, "--target", "sm_70", "-o", "p"], "sm_70", "Volta")

    @pytest.mark.parametrize("output", ["model.net", "link", "included.net", ".", "absent/p"])
    def test_refused_outputs(self, mpc, model, output):
        (mpc.folder / "link").symlink_to(model[2])
        mpc.write("param unused = 1\n", "included.net")
        before = {path: path.read_bytes() for path in mpc.folder.iterdir()}
        assert_one_error(mpc, [*model, "-o", output], output)
        assert {path: path.read_bytes() for path in mpc.folder.iterdir()} == before

    def test_a_dump_reads_back(self, mpc, model):
        source = mpc(*model, "--target", "host", "--dump-after", "source", "-o", "p").stdout
        assert "first.weight" in source
        assert mpc(mpc.write(source, "source.ir"), "--dump-after", "source").stdout == source
        every = mpc(*model, "--target", "host", "--dump-after", "all").stdout
        assert every.startswith(source)
        assert len(every) > 2 * len(source)

    def test_disabling_fusion_adds_launches(self, mpc):
        chain = mpc.write("input x: f32[64]\noutput y = tanh(exp(x) + 1)\n")
        fused, unfused = (
            json.loads(mpc("explain", chain, "--target", "host", "--json", *flags).stdout)["launches"]
            for flags in ([], ["--disable", "fuse"])
        )
        assert fused == 1
        assert unfused >= 3

    @pytest.mark.parametrize("rows", [1, 3, 4, 9])
    def test_a_sample_of_any_length_steers_auto(self, mpc, model, state, x, rows):
        sample = mpc.inputs({"x": np.full((rows, 8), 1e6)})
        mpc(*model, "--target", "host", *sample, "-o", "p")
        assert_close(mpc.run(mpc.folder / "p", {"x": 1e6 * x})["logits"], forward(state, 1e6 * x), "auto")


class TestRun:
    @pytest.mark.parametrize("eager", [False, True])
    def test_model(self, mpc, state, x, target, eager):
        logits = mpc.run(MODEL, {"x": x}, weights=state, target=target, eager=eager)["logits"]
        assert logits.dtype == np.float32
        assert_close(logits, forward(state, x), "auto")

    def test_reference_is_float64(self, mpc, state, x):
        logits = mpc.reference(MODEL, {"x": x}, weights=state)["logits"]
        np.testing.assert_allclose(logits, forward(state, x), rtol=0, atol=1e-12)

    @pytest.mark.parametrize(("dtype", "order"), [("<f2", "C"), (">f4", "C"), ("<f4", "F"), (">f8", "F")])
    def test_inputs_as_saved(self, mpc, plan, state, x, dtype, order):
        saved = x.astype(dtype, order=order)
        assert_close(mpc.run(plan, {"x": saved})["logits"], forward(state, saved), "fp32")

    @pytest.mark.parametrize(
        ("inputs", "parts"),
        [
            ({}, ["missing", "--input x=FILE.npy", "f32[4, 8]"]),
            ({"X": np.zeros((4, 8))}, ["unknown input 'X'", "'x' f32[4, 8]"]),
            ({"x": np.zeros((1, 8), np.float32)}, ["input 'x'", "found f32[1, 8], expected f32[4, 8]"]),
            ({"x": np.zeros(32, np.float32)}, ["found f32[32], expected f32[4, 8]"]),
            ({"x": np.full((4, 8), 2**24 + 1)}, ["16777217", "no exact value"]),
            ({"x": np.full((4, 8), 1e300)}, ["1e+300", "out of range"]),
        ],
    )
    def test_wrong_input(self, mpc, plan, inputs, parts):
        assert_one_error(mpc, ["run", plan, *mpc.inputs(inputs), "--output-dir", "out"], *parts)
        assert not (mpc.folder / "out").exists()

    def test_integer_inputs(self, mpc, rng, target):
        table = rng.normal(size=(10, 8)).astype(np.float32)
        lookup = mpc.compile(LOOKUP, weights={"table.weight": table}, target=target, precision="fp32")
        ids = np.array([9, 0, 3, 3], np.uint64)
        np.testing.assert_array_equal(mpc.run(lookup, {"ids": ids})["rows"], table[ids])
        for wrong, message in [
            ([0, 2**32 + 1, 0, 0], "4294967297"),
            ([0.0] * 4, "f64"),
            ([0, 10, 0, 0], "ids"),
        ]:
            assert_one_error(mpc, ["run", lookup, *mpc.inputs({"ids": wrong})], message)

    @pytest.mark.parametrize("damage", ["half", "flipped", "empty", "other"])
    def test_damaged_plan(self, mpc, plan, x, damage):
        data = plan.read_bytes()
        middle = len(data) // 2
        flipped = data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]
        damaged = {
            "half": data[:middle],
            "flipped": flipped,
            "empty": b"",
            "other": BINARY.read_bytes()[:4096],
        }
        plan.write_bytes(damaged[damage])
        assert_one_error(mpc, ["run", plan, *mpc.inputs({"x": x})], "model.plan")

    def test_output_names_stay_in_the_folder(self, mpc, x):
        source = mpc(mpc.write("input x: f32[4, 8]\noutput result = -x\n"), "--dump-after", "source").stdout
        renamed = mpc.write(re.sub(r'"?result"?', '"../a%"', source), "renamed.ir")
        outputs = mpc.run(renamed, {"x": x}, target="host")
        assert list(outputs) == ["..%2Fa%25"]
        np.testing.assert_array_equal(outputs["..%2Fa%25"], -x)

    def test_an_output_does_not_replace_an_input(self, mpc, plan, x):
        np.save(mpc.folder / "logits.npy", x)
        assert_one_error(mpc, ["run", plan, "--input", "x=logits.npy"], "logits.npy", "not overwritten")
        np.testing.assert_array_equal(np.load(mpc.folder / "logits.npy"), x)

    def test_non_finite_outputs_get_a_remedy(self, mpc, model, x):
        run = ["run", *model, "--target", "host", "--precision", "fp16"]
        assert mpc(*run, *mpc.inputs({"x": x})).stderr == ""
        assert re.search(
            r"warning: output 'logits'.*--precision auto", mpc(*run, *mpc.inputs({"x": x * 1e6})).stderr
        )
        assert "so does input 'x'" in mpc(*run, *mpc.inputs({"x": x * np.nan})).stderr

    @without_gpu
    def test_without_a_gpu(self, mpc, model, state, x):
        assert "sm_90" in mpc(*model, "-o", "p").stdout
        assert_one_error(mpc, ["run", "p", *mpc.inputs({"x": x})], "no GPU", "--target host")
        assert_close(mpc.run(mpc.folder / "p", {"x": x}, target="host")["logits"], forward(state, x), "auto")
        for command in ("run", "check", "bench"):
            assert "no GPU" in mpc(command, *model, *mpc.inputs({"x": x})).stderr


class TestCheck:
    def test_passes_at_the_precisions_tolerance(self, mpc, model, target, precision):
        report = mpc("check", *model, "--target", target, "--precision", precision).stdout
        tolerance = {"fp32": "0.0001", "tf32": "0.005", "bf16": "0.05"}.get(precision, "0.01")
        assert re.search(rf"logits f32\[4, 8\]: relative error \S+, tolerance {tolerance}: ok", report)

    def test_names_the_first_layer_that_overflows(self, mpc, state, target):
        text = MODEL.replace("|> tanh", "|> relu") + "output more = logits |> third: linear(8)\n"
        state["second.weight"] = np.full((8, 16), 3e4, np.float32)
        state |= {"third.weight": np.eye(8, dtype=np.float32), "third.bias": np.zeros(8, np.float32)}
        arguments = mpc.arguments(text, weights=state, target=target, precision="fp16")
        result = mpc("check", *arguments, *mpc.inputs({"x": np.full((4, 8), 50.0)}), status=1)
        assert re.search(r"first layer that is non-finite: second \(linear\) at \S+:4:\d+", result.stdout)
        assert re.search(r"last layer within the tolerance: .*:3:\d+", result.stdout)
        assert result.stderr.count("error:") == 1

    def test_tolerance_overrides(self, mpc, model):
        result = mpc("check", *model, "--target=host", "--precision=bf16", "--tolerance=1e-6", status=1)
        assert "tolerance 1e-06: FAILED" in result.stdout
        assert "first layer that is off: " in result.stdout

    def test_a_nan_in_the_reference_is_not_passed_in_silence(self, mpc):
        result = mpc("check", mpc.write("input x: f32[64]\noutput y = sqrt(x) + 1\n"), "--target", "host")
        assert re.search(r"warning: output 'y' holds NaN .* first in .*sqrt", result.stderr)

    def test_against_expected_files(self, mpc, model, plan, state, x):
        np.save(mpc.folder / "right.npy", forward(state, x))
        np.save(mpc.folder / "wrong.npy", forward(state, x) * 1.05)
        check = ["check", *mpc.inputs({"x": x}), "--target", "host", "--expect"]
        assert ": ok" in mpc(*check, "logits=right.npy", plan).stdout
        assert (
            "error 0.0476, tolerance 0.0001: FAILED" in mpc(*check, "logits=wrong.npy", plan, status=1).stdout
        )
        assert "agrees with the reference" in mpc(*check, "logits=wrong.npy", *model, status=1).stdout
        assert_one_error(mpc, [*check, "logit=right.npy", plan], "did you mean 'logits'?")
        assert_one_error(mpc, ["check", plan, "--expect", "logits=right.npy"], "missing input")


class TestBench:
    def test_figures_agree_with_each_other(self, mpc, state, target):
        figures = mpc.bench(MODEL, weights=state, target=target)
        assert (figures["device"] == "host") == (target == "host")
        assert figures["compile_s"] > 0
        for mode in ("compiled", "eager"):
            assert 0 < figures[f"{mode}_min_ms"] <= figures[f"{mode}_ms"] <= figures[f"{mode}_max_ms"]
        assert figures["speedup"] == pytest.approx(figures["eager_ms"] / figures["compiled_ms"], rel=1e-4)
        assert 0 < figures["launches"] <= figures["eager_launches"]
        assert 0 < figures["live_bytes"] <= figures["arena_bytes"] < figures["device_bytes"]

    def test_absent_figures_are_null(self, mpc, model, plan):
        def nulls(figures):
            return {key for key, value in figures.items() if value is None}

        of_plan = nulls(mpc.bench(plan))
        assert {"compile_s", "eager_ms", "speedup", "break_even_runs"} <= of_plan
        assert "compiled_ms" not in of_plan
        only_of_a_model = {key for key in of_plan if "compile_" in key} | {"tune"}
        assert nulls(mpc.bench(model[0], target="host", no_eager=True)) == of_plan - only_of_a_model

    def test_table(self, mpc, model):
        table = mpc("bench", *model, "--target", "host").stdout
        assert re.search(r"steady state +[\d.]+ \w+ +[\d.]+ \w+\n", table)
        assert re.search(r"speed-up [\d.]+x; break-even (never|after \d+ runs)", table)


class TestExplain:
    def test_forms_agree(self, mpc, model, target):
        plan = mpc.compile(model[0], target=target)
        report = json.loads(mpc("explain", plan, "--json").stdout)
        steps = report["steps"]
        assert report["inputs"] == [{"name": "x", "dtype": "f32", "shape": [4, 8]}]
        assert report["launches"] == len(steps)
        assert report["flops"] == sum(step["flops"] for step in steps) >= 2 * 2 * 4 * 8 * 16
        assert all(step["time_ms"] is None if target == "host" else step["time_ms"] > 0 for step in steps)
        full = mpc("explain", plan).stdout
        brief = mpc("explain", plan, "--brief").stdout.split("\n\nfindings")[0].splitlines()
        for step, line in zip(steps, brief[-len(steps) :], strict=True):
            assert line.split()[0] == str(step["index"])
            assert line.endswith(step["label"])
            assert all(text in full for text in [step["label"], *step["notes"]])

    def test_kernel_source(self, mpc, plan):
        steps = json.loads(mpc("explain", plan, "--json").stdout)["steps"]
        sources = [
            mpc("explain", plan, "--kernel", s["index"]).stdout for s in steps if s["kind"] == "kernel"
        ]
        assert all(source.count("KERNEL(") == 1 for source in sources)
        assert any("tanh" in source for source in sources)
        assert_one_error(mpc, ["explain", plan, "--kernel", len(steps)], f"no launch {len(steps)}")

    def test_json_survives_a_name_that_is_not_utf8(self, mpc):
        model = mpc.write(MODEL, "caf\udce9.net")
        assert json.loads(mpc("explain", model, "--target", "host", "--json").stdout)["model"] == "caf?.net"
