"""mpc bench: sweeps, ablations and comparisons."""

import json
import re

import numpy as np
import pytest

from analyses import BRIEFLY, MODEL, bench, rows_of


@pytest.fixture
def model(mpc):
    return mpc.write(MODEL, "model.net")


class TestBench:
    def test_sweeps_multiply_and_the_forms_agree(self, mpc, model, target):
        sweep = [model, "--target", target, "--sweep", "precision=fp32,fp16", "--sweep", "batch=2,8"]
        result = json.loads(bench(mpc, *sweep, "--json"))
        variants = result["variants"]
        assert [(v["math"], v["batch"]) for v in variants] == [
            (p, b) for p in ("fp32", "fp16") for b in (2, 8)
        ]
        assert {key: result[key] for key in variants[0]} == variants[0]
        for variant in variants:
            rate = 1e3 * variant["batch"] / variant["compiled_ms"]
            assert variant["compiled_rows_per_s"] == pytest.approx(rate, rel=1e-4)
            assert (variant["eager_cast_launches"] > 0) == (variant["math"] == "fp16")
            for key in ("eager_graph_ms", "compiled_unsynchronised_ms", "compiled_alone_ms"):
                assert (variant[key] is None) == (target == "host")
        assert bool(result["findings"]) == (target != "host")
        rows = rows_of(bench(mpc, *sweep, "--csv"))
        assert [list(row) for row in rows] == [list(variant) for variant in variants]
        assert [int(row["launches"]) for row in rows] == [variant["launches"] for variant in variants]
        assert re.search(r"\n  fp16, batch 8 .* \d\S*x\n", bench(mpc, *sweep))

    def test_any_parameter_is_swept_and_inputs_become_samples(self, mpc, model):
        sweep = ["--sweep", "width=8,64", "--sweep", "batch=3", *mpc.inputs({"x": np.ones((4, 8))})]
        narrow, wide = rows_of(bench(mpc, model, "--target=host", "--csv", *sweep))
        assert (narrow["settings"], wide["settings"], wide["batch"]) == ("width=8", "width=64", "3")
        assert int(narrow["device_bytes"]) < int(wide["device_bytes"])

    def test_a_failed_variant_loses_no_other(self, mpc, model):
        rows = rows_of(bench(mpc, model, "--target=host", "--csv", "--sweep", "batch=2,-1,3", status=1))
        assert [bool(row["error"]) for row in rows] == [False, True, False]
        assert [bool(row["compiled_ms"]) for row in rows] == [True, False, True]

    def test_the_ablation_covers_every_optional_pass_and_loss_scaling(self, mpc, model):
        passes = re.findall(r"^  \* (\S+)", mpc("compile", "--help").stdout, re.MULTILINE)
        flags = ["--target=host", "--train", "--precision=fp16", "--ablate", "--no-eager", "--csv"]
        launches = {row["without"]: int(row["launches"]) for row in rows_of(bench(mpc, model, *flags))}
        assert list(launches) == ["", "loss scaling", *dict.fromkeys(passes)]
        assert launches["loss scaling"] < launches[""] < launches["fuse"]

    def test_a_compile_is_cold_only_with_nothing_from_the_cache(self, mpc):
        model = mpc.write("input x: f32[1, 8, 6, 6]\noutput y = x |> conv2d(8, 3) |> tanh\n")
        command = ["bench", model, "--target=host", "--no-eager", "--json", *BRIEFLY]
        cache = {"MPC_CACHE_DIR": str(mpc.path())}
        first, second, once = (
            json.loads(mpc(*command, *flags, env=cache).stdout) for flags in ([], [], ["--compile-once"])
        )
        assert first["cold_compile_s"] == first["compile_s"] != first["cached_compile_s"]
        assert second["cold_compile_s"] not in (None, second["compile_s"])
        assert once["cold_compile_s"] is once["cached_compile_s"] is None
        phases = sum(first[f"cold_compile_{phase}_s"] for phase in ("passes", "tuning", "kernels", "weights"))
        assert 0 < phases <= first["cold_compile_s"]

    def test_comparing_two_results(self, mpc, model):
        before = json.loads(bench(mpc, model, "--target=host", "--json"))
        slower = {key: 100 * before[key] for key in ("compiled_ms", "compiled_max_ms")}
        after = before | slower | {"compiled_min_ms": slower["compiled_ms"], "cudnn_version": "1.2.3"}
        old, new = mpc.write(json.dumps(before), "old.json"), mpc.write(json.dumps(after), "new.json")
        report = " ".join(mpc("bench", new, "--compare", old).stdout.split())
        assert "100.00x as slow" in report
        assert f"differ in cuDNN ({before['cudnn_version']}, then 1.2.3) " in report
        assert re.search(
            r"batch +4 +8  differs", bench(mpc, model, "--target=host", "--set=batch=8", "--compare", old)
        )
        for text, message in [
            ("", "is not JSON"),
            ("[1]", "no compiled_ms"),
            ('{"compiled_ms": "1"}', "no compiled_ms"),
        ]:
            assert message in mpc.error("bench", mpc.write(text, "bad.json"), "--compare", old)

    @pytest.mark.parametrize(
        ("line", "message"),
        [
            ("bench m.net --sweep precision=fp16,fp4", "not 'fp4'"),
            ("bench m.net --sweep size", "a name, '=' and a value"),
            ("bench m.net --sweep size=1,,2", "commas"),
            ("bench m.net --sweep batch --sweep batch=2", "twice"),
            ("bench m.net " + " ".join(f"--sweep {name}=1,2,3,4,5" for name in "abcd"), "625 variants"),
            ("bench m.plan --sweep batch", "needs a MODEL"),
            ("bench m.net --seconds 0", "more than 0"),
            ("explain m.net --csv --dot", "--csv and --dot"),
            ("m.net -o p --tolerance 1e-3", "needs --calibrate"),
            ("m.net -o p --calibrate x=x.npy --precision fp16", "--precision auto"),
            ("m.net -o p --calibrate x=x.npy --train", "inference"),
        ],
    )
    def test_wrong_usage(self, mpc, line, message):
        assert message in mpc.error(*line.split(), status=2)
