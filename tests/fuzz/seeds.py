"""Writes a fuzzer's first inputs. Usage: seeds.py READER FOLDER; words for mutations go to FOLDER.dict."""

import io
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from onnx import NodeProto, TensorProto, defs, external_data_helper, helper, numpy_helper

ROOT = Path(__file__).resolve().parents[2]
SEPARATOR = b"\n--other--\n"  # as in input.h
EXTREMES = ["-1", "2147483647", "2147483648", "9223372036854775807", "-9223372036854775808", "1e308"]


def language() -> Iterator[bytes]:
    declaration = "input x: f32[2, 3, 8, 8]\n"
    for path in sorted(ROOT.glob("models/**/*.net")):
        yield path.read_bytes()
    for case in (ROOT / "tests/unit/frontend/language_errors.txt").read_text().split("\n==\n"):
        yield (declaration + case.split("\n--\n")[0] + "\n").encode()
    manual = (ROOT / "docs/reference/language.md").read_text()
    for block in re.findall(r"```\w*\n(.*?)```", manual, re.DOTALL):
        yield block.encode()
    for name, parameters in prelude_blocks():
        required = [part for part in parameters.split(",")[1:] if "=" not in part and part.isprintable()]
        optional = [part for part in parameters.split(",") if re.fullmatch(r" ?\w+ = [\w.-]+", part)]
        arguments = ", ".join(["x", *["2"] * len(required), *optional])
        yield f"{declaration}output y = a: {name}({arguments})\n".encode()
    yield (
        b'include "other"\n'
        + declaration.encode()
        + b"output y = f(x)\n"
        + SEPARATOR
        + b"block f(x) { return x }\n"
    )


def prelude_blocks() -> list[tuple[str, str]]:
    text = "".join(path.read_text() for path in sorted(ROOT.glob("frontend/prelude/*.net")))
    return re.findall(r"^block (\w+)\((.*)\) *\{", text, re.MULTILINE)


def npy() -> Iterator[bytes]:
    for dtype in ["<f4", ">f8", "<f2", "<i8", ">i4", "i1", "u1", "<u4", ">u8", "?", "g", "<c8"]:
        for version, shape, order in [((1, 0), (2, 3), "C"), ((2, 0), (3, 1, 2), "F"), ((3, 0), (), "C")]:
            file = io.BytesIO()
            array = np.ones(shape, dtype)
            np.lib.format.write_array(file, np.asfortranarray(array) if order == "F" else array, version)
            yield file.getvalue()


def safetensors() -> Iterator[bytes]:
    for dtype, size in [
        ("F32", 4),
        ("BF16", 2),
        ("F64", 8),
        ("I64", 8),
        ("U16", 2),
        ("U64", 8),
        ("BOOL", 1),
        ("F8_E4M3", 1),
    ]:
        entries = {
            "__metadata__": {"format": "pt"},
            "a": {"dtype": dtype, "shape": [2, 3], "data_offsets": [0, 6 * size]},
            "b": {"dtype": dtype, "shape": [], "data_offsets": [6 * size, 7 * size]},
        }
        header = json.dumps(entries).encode().ljust(256)  # the spaces leave room for longer numbers
        file = len(header).to_bytes(8, "little") + header + bytes(7 * size)
        yield file
        yield json.dumps({"weight_map": {"a": "other", "b": "other"}}).encode() + SEPARATOR + file


def onnx() -> Iterator[bytes]:
    """A model of one node for each operator, with guessed operands and every attribute that has a default."""
    ones = np.ones((2, 2, 2, 2), np.float32)
    operands = [numpy_helper.from_array(ones, "floats"), numpy_helper.from_array(np.array([1]), "integers")]
    for schema in sorted(defs.get_all_schemas(), key=lambda each: (each.domain, each.name)):
        names = ["floats" if "tensor(float)" in each.types else "integers" for each in schema.inputs]
        for count in sorted({schema.min_input, len(names)}):
            node = helper.make_node(schema.name, ["x", *names[1:count]][:count], ["y"])
            for name, attribute in sorted(schema.attributes.items()):
                if attribute.default_value.type:
                    node.attribute.append(attribute.default_value)
                elif attribute.type.name in ("INT", "INTS") and (attribute.required or count == len(names)):
                    node.attribute.append(
                        helper.make_attribute(name, 1 if attribute.type.name == "INT" else [1, 1])
                    )
            if not schema.domain:
                yield onnx_model(node, operands, schema.since_version)
    external_data_helper.set_external_data(operands[0], "other", 0, ones.nbytes)
    operands[0].ClearField("raw_data")
    yield (
        onnx_model(helper.make_node("Add", ["x", "floats"], ["y"]), operands, 17) + SEPARATOR + ones.tobytes()
    )


def onnx_model(node: NodeProto, operands: list[TensorProto], opset: int) -> bytes:
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, [2, 2, 2, 2])
    used = [operand for operand in operands if operand.name in node.input]
    graph = helper.make_graph([node], "", [x], [helper.make_empty_tensor_value_info("y")], used)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", min(max(opset, 13), 23))])
    return bytes(model.SerializeToString())


def plan() -> Iterator[bytes]:
    for path in sorted(ROOT.glob("tests/**/*.plan")):
        yield path.read_bytes()
    for layers, options in [
        ("a: conv2d(8, 3, padding = 1) |> relu", ["--set", "batch=1,4"]),
        ("softmax(0)", ["--set", "batch=1..3,4..9"]),
        ("a: linear(8) |> gelu", ["--loss", "mse", "--optimizer", "sgd"]),
        (
            "a: linear(8)",
            ["--loss", "mse", "--optimizer", "sgd", "--set", "batch=4,1", "--evaluate", "--outputs", "y"],
        ),
        ("attention(x, x)", []),
        ("a: conv2d(16, 1) |> b: conv2d(16, 3) |> flatten(1) |> c: linear(64)", ["--precision", "fp8"]),
        ("relu", ["--target=sm_80,sm_90", "--tune=off"]),
    ]:
        with tempfile.TemporaryDirectory() as folder:
            model, output = Path(folder, "m.net"), Path(folder, "m.plan")
            model.write_text(f"param batch = 2\ninput x: f32[batch, 8, 8, 8]\noutput y = x |> {layers}\n")
            command = [
                os.environ.get("MPC", ROOT / "build/mpc"),
                model,
                "--target=host",
                *options,
                "-o",
                output,
            ]
            subprocess.run(command, check=True, capture_output=True)
            yield output.read_bytes()


def words(reader: str) -> list[str]:
    if reader == "language":
        scanner = (ROOT / "frontend/language/scanner.l").read_text()
        return re.findall(r'^"([^"\\]+)"', scanner, re.MULTILINE) + [name for name, _ in prelude_blocks()]
    return []


def main(reader: str, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for index, seed in enumerate(globals()[reader]()):
        (folder / f"seed-{index}").write_bytes(seed)
    folder.with_suffix(".dict").write_text("".join(f'"{word}"\n' for word in EXTREMES + words(reader)))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
