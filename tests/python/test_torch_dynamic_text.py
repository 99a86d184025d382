"""The text that `dynamic_shapes` gives is right at every size of its ranges, or the model is refused."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import mpc as package_
from mpc._importer import translate
from torch_checks import Function, evaluate

pytestmark = [pytest.mark.large, pytest.mark.usefixtures("inference")]

BATCH, SEQ = Dim("batch", min=1, max=6), Dim("seq", min=1, max=9)


class Pair(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, a, b):
        return self.function(a, b)


def declarations(translation):
    return [line.partition(": ")[2] for line in translation.text.splitlines() if line.startswith("input ")]


def with_positions_and_diagonals(x):
    rows, columns = x.shape
    marked = x.clone()
    marked.diagonal(1).fill_(7)
    grid = nn.functional.affine_grid(
        x.flatten()[:6].view(1, 2, 3), (1, 1, rows, columns), align_corners=False
    )
    return x + torch.linspace(-1, rows, columns), x.diagonal(-1), x.trace(), marked, grid


def test_operators_that_pytorch_traces_best_at_fixed_sizes(mpc):
    shapes = [[Dim("rows", min=6, max=9), Dim("columns", min=3, max=4)]]
    translation = translate(Function(with_positions_and_diagonals), torch.ones(7, 3), dynamic_shapes=shapes)
    for x in (torch.randn(6, 4), torch.randn(8, 3)):
        found = evaluate(mpc, translation, [x], set=translation.settings(), buckets=1)
        torch.testing.assert_close(found, list(with_positions_and_diagonals(x)))


def test_each_path_through_the_model_is_a_case(mpc):
    model = Function(lambda x: (x.flip(1) if x.shape[1] > 5 else x / x.shape[1]).squeeze().sum(0).flatten())
    translation = translate(model, torch.ones(1, 3, 2), dynamic_shapes=[{0: BATCH, 1: SEQ}])
    assert translation.settings() == {"batch": "1..6", "seq": "1..9"}
    for batch, seq in [(1, 1), (1, 5), (1, 6), (2, 1), (6, 2), (3, 9)]:
        x = torch.randn(batch, seq, 2)
        torch.testing.assert_close(
            evaluate(mpc, translation, [x], set={"batch": batch, "seq": seq}), [model(x)]
        )


@pytest.mark.slow
def test_an_export_has_one_body_for_all_sizes_and_refuses_others(mpc, tmp_path):
    model = nn.Sequential(nn.Conv1d(2, 3, 3, padding=1), nn.MaxPool1d(3, 2, 1), nn.Flatten())
    package_.export(model, torch.ones(2, 2, 4), path := tmp_path / "a.net", dynamic_shapes=[{2: SEQ}])
    assert "if " not in path.read_text()
    x = torch.randn(2, 2, 7)
    y = mpc.reference(path, {"input": x.numpy()}, weights=path.with_suffix(".safetensors"), set={"seq": 7})
    torch.testing.assert_close(torch.from_numpy(y["output"]).float(), model(x))
    assert "seq from 1 to 9" in mpc.error("explain", path, "--set", "seq=10", "--target", "host")


def test_derived_and_automatic_sizes(mpc):
    model, pairs = Pair(lambda a, b: a.view(-1, 2) * b[1:, None]), Dim("pairs", min=2, max=5)
    inputs = torch.ones(6), torch.ones(4)
    translation = translate(model, inputs, dynamic_shapes={"a": [2 * pairs], "b": [pairs + 1]})
    assert (declarations(translation), translation.params) == (
        ["f32[2 * pairs]", "f32[1 + pairs]"],
        {"pairs": range(2, 6)},
    )
    inputs = torch.randn(10), torch.randn(6)
    torch.testing.assert_close(evaluate(mpc, translation, inputs, set={"pairs": 5}), [model(*inputs)])


@pytest.mark.parametrize(
    ("function", "size", "declared", "values"),
    [
        (lambda x: x + torch.arange(100)[: x.shape[0]], 5, "f32[x_0]", range(1, 101)),
        (lambda x: x * 2, 100, "f32[x_0]", range(1, 257)),
        pytest.param(lambda x: x.view(-1, 4), 12, "f32[4 * x_0]", range(1, 17), marks=pytest.mark.slow),
        pytest.param(lambda x: x[1], 3, "f32[x_0]", range(2, 65), marks=pytest.mark.slow),
        pytest.param(lambda x: x + torch.ones(3), 3, "f32[3]", None, marks=pytest.mark.slow),
    ],
    ids=["table", "unlimited", "multiple", "least", "fixed"],
)
def test_the_range_of_an_axis_without_limits(function, size, declared, values):
    translation = translate(Function(function), torch.ones(size), dynamic_shapes=[[Dim.AUTO]])
    assert (declarations(translation), translation.params.get("x_0")) == ([declared], values)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x / len(x), r"fixes axis 0 of 'x' at 3.*\n  at .*: \(lambda x: x / len"),
        (lambda x: x @ torch.ones(3), r"fixes axis 0 of 'x' at 3.*\n  at .*: \(lambda x: x @"),
        (lambda x: x + torch.arange(5)[: x.shape[0]], "(?s)with seq = 9, .*needs seq <= 5"),
        pytest.param(lambda x: x[1], "(?s)with seq = 1, .*needs seq >= 2", marks=pytest.mark.slow),
        pytest.param(lambda x: x.squeeze(), "with seq = 1, .* differ in .* rank", marks=pytest.mark.slow),
    ],
    ids=["fixed", "fixed within PyTorch", "most", "least", "rank"],
)
def test_a_range_that_the_model_does_not_take(function, message):
    with pytest.raises(package_.Error, match=message):
        translate(Function(function), torch.ones(3), dynamic_shapes=[[SEQ]])


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"c": [SEQ]}, "names 'c'"),
        ([[SEQ]], "1 entries, for 2"),
        ({"a": {1: SEQ}}, "axis 1, which 'a' does not have"),
        ({"a": [SEQ, None]}, "same length"),
        ({"a": ["seq"]}, "Unexpected dimension"),
        ({"a": [5]}, "the size 5, not 3"),
        ({"a": [Dim("n", min=4)]}, "size 3, which is outside"),
        ({"a": [2 * SEQ]}, r"size 3 in the example, which is not 2\*seq"),
        ([[SEQ], [SEQ]], "'b' has the size 4 in the example, which is not seq"),
    ],
)
def test_shapes_that_do_not_fit_the_inputs(shapes, message):
    with pytest.raises(ValueError, match=message):
        package_.compile(Pair(torch.outer), (torch.ones(3), torch.ones(4)), dynamic_shapes=shapes)


@pytest.mark.slow
def test_the_forms_that_torch_export_takes():
    class Nested(nn.Module):
        def forward(self, pair, scale, *rest, **named):
            return sum(x.sum() for x in (*pair, *rest, *named.values())) * scale

    a, b, c = (torch.ones(n) for n in (2, 3, 4))
    collection, more = torch.export.ShapesCollection(), torch.export.AdditionalInputs()
    collection[b] = collection[c] = {0: Dim.DYNAMIC(min=2)}
    more.add(((a, a), 2, b))
    free = {0: Dim.AUTO(min=2)}
    grouped = {"pair": (None, free), "scale": None, "rest": (free,)}
    for shapes in (collection, more, grouped, tuple(grouped.values()), ((None, free), None, free)):
        translation = translate(Nested(), ((a, b), 2, c), dynamic_shapes=shapes)
        assert declarations(translation) == ["f32[2]", "f32[pair_1_0]", "f32[rest_0_0]"]
    for shapes in ({"named": {"c": free}}, {"c": free}):
        translation = translate(Nested(), {"c": c, "pair": [a], "scale": 2}, dynamic_shapes=shapes)
        assert declarations(translation) == ["f32[2]", "f32[c_0]"]
    program = torch.export.export(Function(torch.neg), (b,), dynamic_shapes=[free])
    assert declarations(translate(program, dynamic_shapes=[[Dim("n", min=2, max=8)]])) == ["f32[n]"]


@pytest.mark.slow
def test_a_padding_mask_stays_the_same_for_every_query():
    import transformers

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    model = transformers.BertModel(transformers.BertConfig(vocab_size=9, **sizes))
    inputs = dict.fromkeys(["input_ids", "attention_mask"], torch.ones(2, 5).long())
    text = translate(model, inputs, dynamic_shapes=dict.fromkeys(inputs, (BATCH, SEQ))).text
    assert "reshape(batch, 1, 1, seq)" in text
    assert not any(word in text for word in ("if ", "index(", "bitwise_and"))
