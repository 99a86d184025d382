"""mpc.compile on a PyTorch module: its arguments, its outputs, its mode, and what is refused."""

import collections
import dataclasses

import numpy as np
import pytest
import torch
from torch import nn
from torch.ao.quantization import FusedMovingAvgObsFakeQuantize
from torch.utils import _pytree as pytree

import mpc
from architectures import built
from harness import assert_close
from mpc._importer import translate
from torch_checks import Function, assert_same, evaluate, small_cnn

pytestmark = [pytest.mark.large, pytest.mark.usefixtures("package", "inference")]


def test_a_module(device, tmp_path):
    model, x = small_cnn(device), torch.randn(2, 3, 6, 6, device=device)
    model[1].running_mean.normal_()
    plan = mpc.compile(model, x, output=tmp_path / "a.plan", tune="off")
    assert model.training
    assert [info.name for info in (*plan.inputs, *plan.outputs)] == ["input", "output"]
    expected = model.eval()(x)
    assert_same(plan(x), expected, "auto")
    y = mpc.load(tmp_path / "a.plan")(x.cpu().numpy())
    assert isinstance(y, np.ndarray)
    assert_close(y, expected.cpu().numpy(), "auto")


class Structured(nn.Module):
    def forward(self, a, b, unused, scale=1, mask=None):
        difference = (a - b) * scale
        return {"logits": difference, "none": mask, "a": a, "more": (difference, b.bfloat16())}


def test_a_modules_keywords_and_structured_outputs():
    a, b = torch.randn(2, 3), torch.randn(2, 3)
    plan = mpc.compile(
        Structured(), {"b": a, "scale": 2, "a": a, "mask": None, "unused": a}, precision="fp32"
    )
    assert [info.name for info in plan.inputs] == ["a", "b", "unused"]
    assert [info.name for info in plan.outputs] == ["logits", "a_", "more_0", "more_1"]
    expected = ((a - b) * 2, a, (a - b) * 2, b.bfloat16())
    for actual, wanted in zip(plan(a, b, unused=a), expected, strict=True):
        assert_same(actual, wanted)


class Branching(nn.Module):
    def forward(self, x):
        return x + 1 if x.sum() > 0 else x - 1


class Delicate(nn.Module):
    def forward(self, x):
        return x / (x + 1e-9), x * 1.000005 - x


def test_a_transformers_mask_is_not_read_while_tracing(mpc):
    model, x = nn.Transformer(4, 2, 1, 1, 4, batch_first=True).eval(), torch.randn(1, 3, 4)
    causal = model.generate_square_subsequent_mask(3)
    translation = translate(model, {"src": x, "tgt": x, "src_mask": causal, "tgt_mask": causal})
    for mask in (causal, causal.T.contiguous()):
        (actual,) = evaluate(mpc, translation, [x, x, mask, mask])
        assert_same(actual, model(x, x, mask, mask).detach())


def test_constants_near_zero_and_one_are_kept():
    x = torch.tensor([0.0, 2.0**20])
    ratio, excess = mpc.compile(Delicate(), x, precision="fp32")(x)
    assert (ratio.tolist(), excess.tolist()) == ([0, 1], [0, 5.25])


def test_a_failed_export_gives_the_cause_and_the_remedy(capfd):
    with pytest.raises(
        mpc.Error, match=r"(?s)cannot export .*data-dependent.*if x.sum\(\) > 0.*torch.where"
    ) as caught:
        mpc.compile(Branching(), torch.ones(3))
    assert (len(str(caught.value).splitlines()), capfd.readouterr()) == (3, ("", ""))
    with pytest.raises(mpc.Error, match=r"(?s)same reduction dim.*runs on these inputs"):
        mpc.compile(nn.Linear(2, 2), torch.ones(1, 3))
    with pytest.raises(mpc.Error, match="TorchScript"):
        mpc.compile(torch.jit.trace(nn.ReLU(), torch.ones(1)), torch.ones(1))
    with pytest.raises(TypeError, match="example inputs"):
        mpc.compile(Branching())


@pytest.mark.slow
def test_a_returned_cache_is_refused_with_the_remedy():
    import transformers

    model = transformers.GPT2Model(transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=9))
    ids = torch.tensor([[1, 2, 3]])
    with pytest.raises(mpc.Error, match=r"DynamicCache .*: pass use_cache=False"):
        mpc.compile(model, ids)
    plan = mpc.compile(model, {"input_ids": ids, "use_cache": False}, precision="fp32", tune="off")
    assert_same(plan(ids), model.eval()(ids).last_hidden_state)


class Lacking(nn.Module):
    def forward(self, x):
        torch.linalg.det(x)  # not used, and so no obstacle
        return torch.special.zeta(x, 2) + x.unique().sum() + nn.functional.dropout(x)


def test_unsupported_operators_are_refused_together():
    with pytest.raises(mpc.Error) as caught:
        mpc.compile(nn.Sequential(Lacking(), Lacking()), torch.ones(2, 2))
    assert str(caught.value).splitlines()[1:] == [
        "  aten.special_zeta (in '0' and 1 more)",
        "  aten._unique2 (in '0' and 1 more): the shape of its result depends on the data; "
        "give it a fixed size first, by padding it or with torch.where",
        "  aten.dropout (in '0' and 1 more): it draws random numbers, which only a training step can",
        'Replace them, or use torch.compile(model, backend="mpc"), which leaves them to PyTorch.',
        "Or write block `aten.special_zeta`(...) { return ... } in a .net file, and pass that to "
        "mpc.define_operators.",
    ]


def test_an_exported_program(tmp_path):
    model, x = small_cnn("cpu").eval(), torch.randn(2, 3, 6, 6)
    model[1].running_mean.normal_()
    program = torch.export.export(model, (x,), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
    torch.export.save(torch.export.export(model, (x,)).run_decompositions(), tmp_path / "a.pt2")
    for each, inputs, rows in ((program, x[:1], x[:1]), (torch.export.load(tmp_path / "a.pt2"), None, x)):
        plan = mpc.compile(each, inputs, precision="fp32", tune="off")
        assert [info.name for info in (*plan.inputs, *plan.outputs)] == ["input", "output"]
        assert_same(plan(rows), model(rows))


class Mapped(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 3)

    def forward(self, x):
        return torch.vmap(lambda a: torch.vmap(lambda b: a.dot(self.layer(b)))(x))(x) + 1


def test_vmap_in_a_module_that_was_made_in_inference_mode():
    with torch.inference_mode():
        model, x = Mapped(), torch.randn(2, 3)
        assert_same(mpc.compile(model, x, precision="fp32", tune="off")(x), model(x))


def test_several_batch_sizes():
    model, x = nn.Sequential(nn.Flatten(), nn.Linear(6, 2)), torch.randn(4, 2, 3)
    plan = mpc.compile(model, x, set={"batch": [1, 4]}, precision="fp32", tune="off")
    for rows in (x[:1], x):
        assert_same(plan(rows), model(rows))


class Switching(nn.Module):
    factor = 1

    def train(self, mode=True):
        self.factor = 1 if mode else 2
        return super().train(mode)

    def forward(self, x):
        return x * self.factor


def test_a_modules_own_eval_mode_is_used_and_undone():
    model = nn.Sequential(
        Switching(), Switching().eval(), torch.export.export(nn.ReLU(), (torch.ones(1),)).module()
    )
    modes = [part.training for part in model.modules()]
    x = torch.ones(1)
    assert mpc.compile(nn.Sequential(*model[:2]), x)(x).item() == 4
    assert mpc.compile(model[2], x)(x).item() == 1
    assert [part.training for part in model.modules()] == modes
    assert model(x).item() == 2


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "precision"), [(torch.float16, "fp16"), (torch.bfloat16, "bf16")])
@pytest.mark.parametrize("name", ["bert", "llama"])
def test_transformers_in_16_bits(device, name, dtype, precision):
    model, inputs = built(name)
    model, inputs = model.to(device, dtype), tuple(x.to(device) for x in inputs)
    actual = mpc.compile(model, inputs)(*inputs)
    assert_same(actual.float(), model.float()(*inputs), precision)
    assert actual.dtype == dtype


def test_large_weights_reach_the_compiler_in_shards(monkeypatch):
    monkeypatch.setattr("mpc._importer._translation._SHARD_BYTES", 64)
    model, x = nn.Sequential(nn.Linear(5, 4), nn.Tanh(), nn.Linear(4, 2)), torch.randn(3, 5)
    assert_same(mpc.compile(model, x, precision="fp32", tune="off")(x), model(x).detach())


@dataclasses.dataclass(frozen=True)
class Pair:
    first: torch.Tensor
    second: object


def test_the_tensors_of_a_dataclass_are_inputs_and_outputs():
    model = Function(lambda pair: Pair(pair.first * pair.second.second, pair.second.first + 1))
    plan = mpc.compile(model, Pair(torch.ones(2), Pair(torch.ones(3), 5)), tune="off")
    assert [each.name for each in plan.outputs] == ["first", "second"]
    results = plan(x_first=torch.arange(2.0), x_second_first=torch.arange(3.0))
    assert [each.tolist() for each in results] == [[0, 5], [1, 2, 3]]


class Keyless(collections.OrderedDict):
    """As diffusers registers its outputs."""


pytree.register_pytree_node(
    Keyless,
    lambda x: (list(x.values()), list(x)),
    lambda values, keys: Keyless(zip(keys, values, strict=True)),
)


def test_a_user_dict_and_a_class_without_keys_name_their_tensors():
    model = Function(lambda batch: Keyless(sample=batch.data["ids"] * 2))
    plan = mpc.compile(model, (collections.UserDict(ids=torch.ones(2)),), tune="off")
    assert [each.name for each in plan.outputs] == ["sample"]
    assert plan(x_ids=torch.arange(2.0)).tolist() == [0, 2]


def test_a_missing_operator_that_also_writes_is_named():
    with pytest.raises(mpc.Error, match="fused_moving_avg_obs_fake_quant"):
        mpc.compile(nn.Sequential(FusedMovingAvgObsFakeQuantize(), nn.Linear(2, 2)), torch.ones(2, 2))
