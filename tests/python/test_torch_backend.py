"""The torch.compile backend: reuse of plans, shapes, strides, views and branches."""

import pytest
import torch
from torch import nn

from torch_checks import assert_same, small_cnn

pytestmark = [pytest.mark.large, pytest.mark.usefixtures("package", "inference")]


def test_outputs_are_new_and_a_plan_is_reused(backend, device):
    model = small_cnn(device).eval()
    compiled, inputs = backend(model), torch.randn(3, 2, 3, 6, 6, device=device)
    outputs = [compiled(x) for x in inputs]
    for x, y in zip(inputs, outputs, strict=True):
        assert_same(y, model(x))
    assert (len(backend.plans), backend.runs, backend.warnings) == (1, 3, [])


@pytest.mark.slow
def test_outputs_have_pytorchs_strides_and_sharing(backend, device):
    def function(x):
        y = x.T + 1
        return y[1], y, x[1:], (x * 2)[:, ::2]

    compiled = backend(function)
    for start in (0, 1):
        x = torch.randn(4, 4, device=device)[start : start + 3]
        outputs = row, y, rest, _ = compiled(x)
        for actual, expected in zip(outputs, function(x), strict=True):
            assert_same(actual, expected)
        assert y.stride() == (1, 4)
        assert (row.data_ptr(), rest.data_ptr()) == (y[1].data_ptr(), x[1:].data_ptr())
    assert (backend.runs, backend.warnings) == (2, [])


def test_views_follow_their_own_argument_when_the_first_ones_share_memory(backend, device):
    compiled = backend(lambda a, b: (a + b, b[None]))
    rows = torch.arange(12.0, device=device).view(6, 2)
    for a, b in [(rows[0], rows[1]), (rows[0], rows[4]), (rows[0] + 1, rows[5] + 1)]:
        total, view = compiled(a, b)
        assert torch.equal(total, a + b)
        assert (view.tolist(), view.data_ptr()) == ([b.tolist()], b.data_ptr())
    assert (len(backend.plans), backend.runs, backend.warnings) == (1, 3, [])


def test_a_bad_first_call_does_not_cost_the_later_ones(backend):
    table = nn.Embedding(5, 4)
    compiled = backend(table)
    with pytest.raises(IndexError):
        compiled(torch.tensor([1, 7]))
    assert_same(compiled(torch.tensor([1, 4])), table.weight[[1, 4]])
    assert (backend.runs, backend.warnings) == (1, [])


def test_branches_without_indices_are_compiled(backend, device):
    compiled = backend(lambda x: torch.cond(x.sum() > 0, lambda: x * 2, lambda: x - 1))
    x = torch.ones(3, device=device)
    assert (compiled(x).tolist(), compiled(-x).tolist()) == ([2] * 3, [-2] * 3)
    assert (backend.runs, backend.warnings) == (2, [])


@pytest.mark.slow
@pytest.mark.parametrize("norm_first", [False, True])
def test_pytorchs_fused_transformer_layers(backend, norm_first):
    activation = "gelu" if norm_first else "relu"
    layer = nn.TransformerEncoderLayer(
        8, 2, 16, activation=activation, batch_first=True, norm_first=norm_first
    )
    for weight in layer.eval().parameters():
        weight.normal_(std=0.5)
    x, padding = torch.randn(3, 3, 8), torch.tensor([[0, 0, 0], [0, 0, 1], [0, 1, 1]]).bool()

    def function(x):
        y = layer(x, src_key_padding_mask=padding)
        return layer.self_attn(y, y, y, attn_mask=padding.flip(0), average_attn_weights=norm_first)

    for actual, expected in zip(backend(function)(x), function(x), strict=True):
        assert_same(actual, expected)
    assert (backend.runs, backend.warnings) == (1, [])


@pytest.mark.slow
def test_autocast(backend, device):
    model, x = nn.Linear(4, 3).to(device), torch.randn(2, 4, device=device)
    with torch.autocast(device, torch.bfloat16):
        assert_same(backend(model)(x), model(x), "bf16")
    assert (backend.runs, backend.warnings) == (1, [])


def test_a_divisor_and_a_scattered_mean(backend):
    def function(x):
        pooled = nn.functional.avg_pool2d(x[None], 2, divisor_override=1)
        return pooled, x.scatter_reduce(0, (x > 0).long(), x, "mean")

    x = torch.randn(4, 4)
    torch.testing.assert_close(backend(function)(x), function(x))
    assert (backend.runs, backend.warnings) == (1, [])


def test_a_float_setting_under_dynamic_shapes(backend):
    model, x = nn.LayerNorm(4), torch.randn(3, 4)
    compiled = backend(model, dynamic=True)
    for model.eps in (1e-5, 0.5):
        assert_same(compiled(x), model(x))
    assert (backend.runs, backend.warnings) == (2, [])


@pytest.mark.slow
def test_a_transformer_with_labels(backend):
    import transformers

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    model = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=9, **sizes)).eval()
    inputs = {"input_ids": torch.randint(9, (2, 5)), "labels": torch.tensor([1, 0])}
    assert_same(backend(model)(**inputs).loss, model(**inputs).loss)
    assert backend.runs
    assert backend.warnings == []
