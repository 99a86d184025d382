"""The forms of mpc explain, the HTML report, and names that must stay text in each of them."""

import json
import re
import shutil
import subprocess
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest

from analyses import MODEL, bench, rows_of

HOSTILE = "=1+1,\"</title></svg><script>alert('x')</script> &amp; */ \\N %s\\"


@pytest.fixture
def model(mpc):
    return mpc.write(MODEL, "model.net")


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attrs}

    def handle_data(self, data):
        self.text += data + "|"


class TestExplain:
    def test_a_plan_keeps_each_launchs_purpose_floor_and_reasons(self, mpc, model):
        report = mpc.explain(mpc.compile(model, target="host", precision="fp16"))
        steps, peak = report["steps"], report["peak"]
        assert [step["purpose"] for step in steps[:4]] == ["cast", "maths", "other", "maths"]
        assert "model.net:3: linear first" in steps[1]["notes"]
        assert "f32 becomes f16: its reader takes 16 bits" in steps[0]["notes"]
        assert steps[2]["why_no_tensor_cores"] == "it holds no matrix product"
        assert steps[1]["floor_ms"] == pytest.approx(1e3 * steps[1]["bytes"] / peak["bytes_per_s"], rel=1e-4)
        assert sum(report["split"].values()) == pytest.approx(1, abs=1e-4)
        assert [finding["id"] for finding in report["findings"]] == ["launch-bound", "casts"]
        assert all("estimated" in finding["text"] for finding in report["findings"])

    @pytest.mark.gpu
    def test_variants_are_measured(self, mpc, model):
        report = mpc.explain(model, tune="off", precision="fp16", seconds=0.02)
        assert report["peak"]["assumed_as"] is None
        assert [(v["math"], v["batch"]) for v in report["variants"][:3]] == [
            ("fp16", 4),
            ("tf32", 4),
            ("fp16", 8),
        ]
        assert report["variants"][0]["without_casts_ms"] > 0

    def test_the_graph_and_the_trace_follow_the_data(self, mpc):
        text = (
            "input x: f32[4, 8]\noutput y = (x |> a: linear(8)) @ transpose(tanh(x) |> b: linear(8), 0, 1)\n"
        )
        explain = ["explain", mpc.write(text), "--target=host", "--precision=fp32"]
        dot = mpc(*explain, "--dot", "--trace", "trace.json").stdout
        names = dict(re.findall(r'(\w+) \[.*label="(?:\d+  )?(\w+)', dot))
        edges = {(names[a], names[b]) for a, b in re.findall(r"(\w+) -> (\w+)", dot)}
        assert edges == {
            ("x", "a"),
            ("x", "tanh"),
            ("tanh", "b"),
            ("a", "matmul"),
            ("b", "matmul"),
            ("matmul", "y"),
        }
        events = json.loads((mpc.folder / "trace.json").read_text())["traceEvents"]
        spans = {e["name"].split(":")[0]: (e["ts"], e["ts"] + e["dur"]) for e in events if e["ph"] == "X"}
        assert all(spans[a][1] <= spans[b][0] + 1e-6 for a, b in edges if a != "x" and b != "y")


class TestReport:
    def test_it_stands_alone_and_has_every_part(self, mpc, model, target):
        bench(
            mpc,
            model,
            "--target",
            target,
            "--sweep=precision=fp32,fp16",
            "--sweep=batch=2,8",
            "--report=r.html",
        )
        page = Page(mpc.folder / "r.html")
        assert page.tags.count("svg") == 5
        assert not {"script", "link", "img", "b"} & set(page.tags)
        assert not {"src", "href"} & page.attributes
        assert re.search(r"\|\d\|3\|hidden = x .* <b>comment</b> & more\|", page.text)
        assert "fp16, batch 8: " in page.text
        assert ("CPU's times" in page.text) == (target == "host")
        assert not re.search(r"\b(nan|inf)\b", (mpc.folder / "r.html").read_text())

    def test_it_says_what_it_cannot_show(self, mpc, model):
        mpc("explain", mpc.compile(model, target="host"), "--report", "r.html")
        text = Page(mpc.folder / "r.html").text
        assert text.count("Not measured") == 5
        assert "estimates from floors" in text

    @pytest.mark.parametrize("flag", ["--report", "--trace"])
    def test_it_replaces_no_source(self, mpc, model, flag):
        for path in ("model.net", "included.net", "absent/r.html"):
            assert path in mpc.error("explain", model, flag, path)
        assert model.read_text() == MODEL


class TestHostileNames:
    @pytest.fixture
    def explain(self, mpc, model):
        source = mpc(model, "--dump-after", "source").stdout
        quoted = '"' + "".join(f"\\{byte:02x}" for byte in HOSTILE.encode() + b"\n\x1b\xff") + '"'
        source = re.sub(r"(?<=layer=)first|(?<=kind=)tanh|\blogits\b", lambda _: quoted, source)
        return ["explain", mpc.write(source, "<i>&.ir"), "--target=host", "--precision=fp32"]

    def test_html(self, mpc, explain):
        bench(mpc, *explain[1:], "--report", "r.html")
        page = Page(mpc.folder / "r.html")
        assert "script" not in page.tags
        assert f"|{HOSTILE}  ?: linear|" in page.text
        assert "|<i>&.ir in fp32" in page.text

    def test_csv(self, mpc, explain):
        text = mpc(*explain, "--csv").stdout
        rows = rows_of(text)
        assert len(rows) == len(text.splitlines()) - 1 == 3
        assert rows[0]["label"] == f"'{HOSTILE}  ?: linear"

    @pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
    def test_dot(self, mpc, explain):
        drawn = subprocess.run(
            ["dot", "-Tsvg"], input=mpc(*explain, "--dot").stdout.encode(), capture_output=True, check=True
        )
        texts = [
            e.text.replace("\xa0", " ") for e in ElementTree.fromstring(drawn.stdout).findall(".//{*}text")
        ]
        assert f"0  {HOSTILE}  ?: linear" in texts
        assert f"{HOSTILE}  ?" in texts

    def test_trace_and_generated_code(self, mpc, explain):
        mpc(*explain, "--trace", "trace.json")
        events = json.loads((mpc.folder / "trace.json").read_text())["traceEvents"]
        assert f"{HOSTILE}  ?: linear" in [event["name"] for event in events]
        kernel = mpc(*explain, "--kernel", 1).stdout
        assert "tanh" in kernel
        assert "<script" not in kernel
