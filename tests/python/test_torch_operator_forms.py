"""Forms of PyTorch's operators that its own samples lack, with their gradients."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from harness import assert_close
from mpc._importer import translate
from operator_checks import check
from operator_samples import case_of, tensors_in

pytestmark = pytest.mark.large


def written_through_views(x):
    y = x.clone()
    y[:, ::2] = y[:, 1::2] * 2
    y.diagonal(1, 1, 2).mul_(3)
    y[:, torch.tensor([0, -2])] += 1
    return y


def written_under_masks(x):
    y, z, w = x.clone(), x.clone(), x.clone()
    y[y > 1] = 0
    z[:, x[0, :, 0] > 0] = x[1, 0]
    w[torch.arange(12).view(2, 6) % 4 == 1] = x[0, :3] * 2
    return y, z, w


def exponential_units(x):
    x = x * 1e4
    scaled = torch.ops.aten.elu(x, 2, 3, 0.5)
    return functional.elu(x), functional.selu(x), functional.celu(x, 0.5), scaled


def spectrum_of_silence(x):
    return torch.fft.rfft(x * (torch.arange(6) < 4)[:, None]).abs()


def complex_products(x):
    a, b = torch.complex(x[0], x[1]), torch.complex(x[1], -x[0].cos())
    joined = torch.cat([a**3, x[0], b.square()], 1), torch.stack([a, b], 1)
    products = a @ b.mT, a.t().movedim(0, 1).repeat(2, 1), torch.einsum("ij,kj,kl->il", a, b, a)
    return [torch.view_as_real(each) for each in (*joined, *products)]


def beside_blocks_without_gradients(x):
    y = x.sin()
    with torch.no_grad():
        largest, copy = y.float().to(x.device).type_as(x).amax(), y.to(copy=True)
    with torch.inference_mode():
        teacher = y.cos()
    with torch.autocast("cpu", enabled=False):
        before = y.exp()
        with torch.no_grad():
            within = before.cos()
        after = within + y
    return before, after, y * largest, y * copy, y + teacher, y * y.mean().item()


FORMS = {
    "without_gradients": beside_blocks_without_gradients,
    "exponential_units": exponential_units,
    "complex_products": complex_products,
    "silence": spectrum_of_silence,
    "views": written_through_views,
    "masks": written_under_masks,
    "strides": lambda x: (x.mT.as_strided((3, 2), (5, 2), 1), x[:, 1::2].as_strided((2, 4), (8, 1))),
    "circular": lambda x: functional.pad(x, (1, 2), "circular"),
    "larger_source": lambda x: x.scatter(1, torch.tensor([[[4, 2], [0, 5]]]), x.detach() * 2),
    "gamma": lambda x: [f(x * scale) for f in (torch.lgamma, torch.digamma) for scale in (1, 20)],
    "few_of_many": lambda x: (x.reshape(-1, 1) * x[0, 0].exp()).flatten().topk(2),
    "whole_logarithms": lambda x: (x * 8).round().exp2().log2().floor(),
}


@pytest.mark.parametrize("name", FORMS)
def test_values_and_gradients(mpc, name):
    torch.manual_seed(0)
    case = case_of(name, FORMS[name], ([torch.randn(2, 6, 4)], {}))
    outcome = check(mpc, [case], {"reference": True})
    assert case.gradients
    assert (outcome.passed, outcome.faults) == (1, []), outcome.refusals


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (nn.LSTM, {"num_layers": 2, "bidirectional": True, "batch_first": True}),
        (nn.LSTM, {"proj_size": 2, "bias": False}),
        (nn.GRU, {}),
    ],
)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_recurrent_layers(mpc, kind, options):
    layer, x = kind(4, 3, **options), torch.randn(2, 3, 4)
    model = translate(layer, x)
    found = mpc.reference(model.text, {"input": x.numpy()}, weights=model.weights)
    for name, expected in zip(model.outputs, tensors_in(layer(x)), strict=True):
        assert_close(found[name], expected.detach().numpy(), "fp32", name)


def test_padding_and_indexing_leave_the_batch_free():
    def model(x, index):
        return functional.pad(x, (1, 1)).scatter(1, index, 1.0).gather(1, index).sort()[0]

    assert translate(model, (torch.randn(3, 4), torch.zeros(3, 2).long()), batch=True).params
