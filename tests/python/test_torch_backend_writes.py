"""Graphs that change their arguments at inference, as transformers' generate does with a static cache."""

import copy

import pytest
import torch
from torch import nn

import mpc
from torch_checks import assert_same

pytestmark = [pytest.mark.large, pytest.mark.usefixtures("package", "inference")]


def attend(cache, length, x):
    cache.index_copy_(1, length[None], x[:, None])
    length.add_(1)
    return (cache * x[:, None]).sum(1), cache[0]


@pytest.mark.parametrize("precision", ["fp32", pytest.param("auto", marks=pytest.mark.slow)])
def test_a_cache_is_written_where_it_lies_and_only_its_new_rows_leave_the_plan(backend, device, precision):
    compiled = torch.compile(attend, backend="mpc", options={"precision": precision, "tune": "off"})
    caches = [(torch.zeros(2, 6, 3, device=device), torch.tensor(0, device=device)) for _ in range(4)]
    for which in [0, 0, 0, 1, 0, 1, 1, 1]:
        (ours, length), theirs = caches[which], caches[which + 2]
        ours[0, 5] += 1
        theirs[0][0, 5] += 1
        x = torch.randn(2, 3, device=device)
        y, row = compiled(ours, length, x)
        assert_same(y, attend(*theirs, x)[0], precision)
        assert row.data_ptr() == ours.data_ptr()
        torch.testing.assert_close(caches[:2], caches[2:], rtol=0, atol=0)
    assert (len(backend.plans), backend.runs, backend.warnings) == (1, 8, [])
    assert (2, 6, 3) not in [info.shape for info in backend.plans[0]().outputs]
    with pytest.raises(mpc.Error, match="outside"):
        compiled(ours, length.fill_(6), x)
    assert (length.item(), ours.tolist()) == (6, theirs[0].tolist())


def test_an_argument_that_shares_written_memory_goes_to_pytorch(backend):
    compiled = backend(lambda a, b: a.mul_(2) + b)
    for is_shared in (False, True, False):
        a = torch.ones(3)
        assert compiled(a, a[:] if is_shared else a + 0).tolist() == [4 if is_shared else 3] * 3
        assert a.tolist() == [2] * 3
    (warning,) = backend.warnings
    assert ("shares its memory" in warning, backend.runs) == (True, 2)


class Averaging(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)
        self.register_buffer("average", torch.zeros(3))

    def forward(self, x):
        self.average[1:].lerp_(x[1:], 0.5)
        return super().forward(self.average)


@pytest.mark.slow
def test_a_modules_buffer_is_written(backend, device):
    ours, theirs = Averaging().to(device), Averaging().to(device)
    theirs.load_state_dict(ours.state_dict())
    compiled = backend(ours)
    for x in torch.randn(4, 3, device=device):
        assert_same(compiled(x), theirs(x))
        assert_same(ours.average, theirs.average)
    assert (len(backend.plans), backend.runs, backend.warnings) == (1, 4, [])


@pytest.mark.slow
def test_a_parameter_is_written_by_pytorch(backend):
    @backend
    def decay(weight):
        with torch.no_grad():
            return weight.mul_(0.5).sum()

    weight = nn.Parameter(torch.ones(2))
    assert (decay(weight).item(), weight.tolist(), backend.runs) == (1, [0.5, 0.5], 0)
    assert "in place" in backend.warnings[0]


def tiny_llama(device):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(vocab_size=40, num_hidden_layers=1, initializer_range=0.5, **sizes)
    return transformers.LlamaForCausalLM(config).eval().to(device)


def generate(model, prompts, cache):
    how = {"max_new_tokens": 8, "min_new_tokens": 8, "do_sample": False, "disable_compile": True}
    return [model.generate(each, cache_implementation=cache, **how).tolist() for each in prompts]


@pytest.mark.parametrize(
    ("cache", "lengths", "plans"),
    [
        ("static", [5, 5], 2),
        pytest.param("static", [5, 7, 3, 12], 4, marks=pytest.mark.slow),
        pytest.param(None, [5, 7, 3, 12], 4, marks=pytest.mark.slow),
    ],
)
def test_generate(backend, device, cache, lengths, plans):
    model, prompts = tiny_llama(device), [torch.randint(3, 40, (1, n), device=device) for n in lengths]
    expected = generate(copy.deepcopy(model), prompts, cache)  # which remembers its longest cache
    model.forward = backend(model.forward)
    assert generate(model, prompts, cache) == expected
    assert (len(backend.plans), backend.runs, backend.warnings) == (plans, 8 * len(lengths), [])
