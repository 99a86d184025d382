"""Operators with edge cases that a translation easily gets wrong."""

import pytest
import torch
from torch import nn

import mpc
from harness import assert_close
from mpc._importer import translate
from torch_checks import Function

pytestmark = [pytest.mark.large, pytest.mark.usefixtures("package", "inference")]


class Edges(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(5, 8)

    def forward(self, ids, Mask, x):  # noqa: N803
        functional, q = nn.functional, self.table(ids).expand(1, 4, -1, -1)
        heads = q.transpose(1, 2).contiguous().transpose(1, 2)
        masked = functional.scaled_dot_product_attention(heads, heads, heads, Mask)
        return (
            masked.transpose(1, 2).contiguous().view(3, 32),  # needs the strides that PyTorch gives
            functional.scaled_dot_product_attention(q, q[:, :2], q[:, :2], is_causal=True, enable_gqa=True),
            functional.logsigmoid(x * -100),
            functional.binary_cross_entropy_with_logits(x * -100, torch.ones_like(x), reduction="none"),
            x.log1p(),
            x.expm1(),
        )


def test_masked_rows_negative_ids_and_tiny_values(device):
    model, ids = Edges().to(device), torch.tensor([0, 4, 2], device=device)
    mask = torch.tensor([[1, 1, 0], [0, 0, 0], [0, 1, 1]], device=device).bool()
    x = torch.tensor([1e-8, -0.019, 0.021, 2], device=device)
    plan = mpc.compile(model, (ids, mask, x), precision="fp32", tune="off")
    for actual, expected in zip(plan(ids, Mask=mask, x=x), model(ids, mask, x), strict=True):
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5 if actual.dim() > 1 else 1e-30)
    with pytest.raises(mpc.Error, match="ids"):
        plan(ids - 1, mask, x)


class Extremes(nn.Module):
    def forward(self, x, whole):
        divisors = torch.tensor([60, -7], device=whole.device)
        return (
            *(
                torch.div(whole, by, rounding_mode=mode)
                for by in (divisors, 9)
                for mode in ("floor", "trunc")
            ),
            *(function(whole) for function in (torch.floor, torch.ceil, torch.round, torch.trunc)),
            *(function(x, x.flip(1)) for function in (torch.logaddexp, torch.logaddexp2)),
            *(x.logcumsumexp(axis) for axis in (0, -1)),
            *(function(x, keepdim=True) for function in (torch.argmax, torch.argmin, torch.amax, torch.amin)),
            x[None].squeeze(1),
            x[None].squeeze((0, 2)),
            x.amax(0),
            nn.functional.adaptive_max_pool2d(x[None], (1, 5)),
            nn.functional.adaptive_max_pool1d(x, 1),
            *(
                nn.functional.binary_cross_entropy_with_logits(x[:1], x[:1] * 0, reduction=reduction)
                for reduction in ("none", "sum")
            ),
        )


def test_large_values_and_rare_arguments(device):
    x = torch.tensor([[-300, -200, 0.5, 100, 120], [-torch.inf, 3, -torch.inf, 3, -torch.inf]], device=device)
    whole = torch.tensor([[1700000123, 2**24 + 1], [-1700000123, -(2**53) - 1]], device=device)
    plan = mpc.compile(Extremes(), (x, whole), precision="fp32", tune="off")
    torch.testing.assert_close(plan(x, whole), Extremes()(x, whole))


def special_functions(x):
    names = ("erfc", "erfcx", "log_ndtr", "expm1", "log1p")
    return (
        *(getattr(torch.special, name)(x) for name in names),
        *(torch.special.xlog1py(*pair) for pair in ((x.flip(0), x), (x, 1e-8), (2, x))),
        *(x.erfc(), x.sign(), x.sgn(), x.heaviside(x[-1])),
    )


def unread_addends(x):
    addend, ones = x[:4].view(2, 2), x[-4:].view(2, 2).sign()
    return [
        product
        for beta in (0, 2)
        for product in (
            torch.baddbmm(addend, ones[None], ones[None], beta=beta, alpha=3),
            torch.addbmm(addend, ones[None], ones[None], beta=beta, alpha=3),
            torch.addmm(addend, ones, ones, beta=beta, alpha=3),
            torch.addmv(addend[0], ones, ones[0], beta=beta, alpha=3),
        )
    ]


def ranges(x):
    spaces, ends = (torch.linspace, torch.logspace), (x[-2], 4)
    return (
        *(space(x[-1], end, steps, device=x.device) for space in spaces for end in ends for steps in (1, 3)),
        *(torch.logspace(start.int(), 4, 1, device=x.device) for start in (x[-4], x[-3] * 4)),
        torch.logspace(x[-3] * 10, 4, 1, dtype=torch.float64, device=x.device),
    )


def large_integers(x):
    return x[-4:].long() * (2**40 + 1)


def without_autocast(x):
    with torch.autocast(x.device.type, enabled=False):
        return torch.special.log1p(x), x.sign()


def with_gradients(x):
    with torch.enable_grad():
        return x.log1p(), x.erfc()


def into_destinations(x):
    whole = large_integers(x)
    return (
        torch.div(whole, 7, rounding_mode="floor", out=torch.empty_like(whole)),
        *(function(x, out=torch.empty_like(x)) for function in (torch.log1p, torch.sign, torch.special.erfc)),
    )


RARE_FORMS = {
    "special": special_functions,
    "addends": unread_addends,
    "ranges": ranges,
    "aliases": lambda x: (large_integers(x).divide(7, rounding_mode="floor"), large_integers(x).fix()),
    "aliases_in_place": lambda x: (
        large_integers(x).divide_(7, rounding_mode="trunc"),
        large_integers(x).fix_(),
    ),
    "in_place": lambda x: (x.clone().log1p_(), x.clone().expm1_(), x.clone().erfc_(), x.clone().sign_()),
    "aliases_alone": lambda x: (x.true_divide(7), x.clone().true_divide_(7), x.divide(7)),
    "destinations": into_destinations,
    "autocast": without_autocast,
    "enable_grad": with_gradients,
    "cond": lambda x: [
        torch.cond(x[end] > 0, lambda y: y.log1p(), lambda y: y.expm1(), (x,)) for end in (-1, -4)
    ],
}


@pytest.mark.parametrize("name", RARE_FORMS)
def test_rare_forms(device, name):
    edges = [torch.nan, torch.inf, -torch.inf, 0, 1e-8, -1e-8, 1.49, 1.5, 2.13, 9, -9, 100, -100, 1e20, -1e20]
    model, x = Function(RARE_FORMS[name]), torch.tensor([*edges, -5, 5, 3, 2])
    actual = mpc.compile(model, (x.to(device),), precision="fp32", tune="off")(x.to(device))
    for result, expected in zip(actual, model(x), strict=True):
        tolerances = {"rtol": 1e-4, "atol": 1e-30} if expected.is_floating_point() else {}
        torch.testing.assert_close(result.cpu(), expected, equal_nan=True, **tolerances)


def of_any_type(x):
    names = ("erfc", "erfcx", "log_ndtr", "expm1", "log1p")
    if x.dtype == torch.float16:  # PyTorch has the other two in no 16-bit type
        names = ("erfc", "expm1", "log1p")
    counts = torch.arange(len(x), device=x.device)
    return *(getattr(torch.special, name)(x) for name in names), torch.special.xlog1py(x, counts)


@pytest.mark.parametrize(
    ("dtype", "values", "tolerance"),
    [
        pytest.param(torch.bool, [False, True], 1e-4, marks=pytest.mark.slow_on_host),
        pytest.param(torch.uint8, [0, 2, 3, 255], 1e-4, marks=pytest.mark.slow_on_host),
        (torch.int8, [-128, -3, 12, 16, 127], 1e-4),
        (torch.float16, [-0.019, 1e-4, 0.021, 1.49, 3], 1e-3),
        (torch.float64, [-6, -0.0198, 1e-12, 0.0198, 0.021, 1.49, 1.5, 2, 20], 1e-12),
    ],
    ids=["bool", "uint8", "int8", "float16", "float64"],
)
def test_special_functions_of_other_types(device, dtype, values, tolerance):
    model, x = Function(of_any_type), torch.tensor(values, dtype=dtype)
    actual = mpc.compile(model, (x.to(device),), precision="fp32", tune="off")(x.to(device))
    for result, expected in zip(actual, model(x), strict=True):
        torch.testing.assert_close(result.cpu(), expected, equal_nan=True, rtol=tolerance, atol=1e-30)


def test_a_block_under_autocast_has_pytorchs_types(device):
    def products(x):
        with torch.autocast(device, torch.bfloat16):
            y = x @ x
            with torch.autocast(device, enabled=False):
                z = nn.functional.avg_pool2d(x[None] @ x, 2, divisor_override=1)
            return y, z, y + x

    x = torch.tensor([[1.001, 2], [3, 4]], device=device)
    plan = mpc.compile(Function(products), x, precision="fp32", tune="off")
    torch.testing.assert_close(plan(x), products(x))


def rounded_quotients(x):
    return torch.tensor([1.0, 6, 2], device=x.device) * x[0] // 0.1, x[0] % 0.1


def resized(x):
    image = (x[:, None] * x).cumsum(0)[None, None].repeat(1, 1, 2, 2)
    return [nn.functional.interpolate(image, (3, 5), mode="bilinear", antialias=True, align_corners=True)]


def larger_source(x):
    return [(x[:, None] * x).scatter(0, (x[None, :2] > 1).long(), x.repeat(5, 2))]


RARE_ARGUMENTS = {
    "quotients": rounded_quotients,
    "antialias": resized,
    "as_strided": lambda x: [(x[:, None] + x * 9).T.as_strided((2, 3), (1, 2), 1)],
    "vector_norm": lambda x: [torch.linalg.vector_norm(x.view(2, 2), keepdim=True)],
    "float64": lambda x: [x.double() + 1700000001 - 1700000001.0],
    "signbit": lambda x: [torch.signbit(x * 0), torch.signbit(x)],
    "bools": lambda x: [(x > 1) + (x < 0), (x > 0) * (x < 3)],
    "scatter": larger_source,
    "conv3d": lambda x: [
        nn.functional.conv3d(x.repeat(6).view(1, 1, 3, 2, 4), x.repeat(2).view(1, 1, 2, 2, 2))
    ],
    "adaptive": lambda x: [nn.functional.adaptive_max_pool2d(x.repeat(3).view(1, 4, 3), (3, 2))],
}


def test_rare_arguments(device):
    model = Function(lambda x: {name: function(x) for name, function in RARE_ARGUMENTS.items()})
    x = torch.tensor([1.0, -2, 3, 0.5])
    plan = mpc.compile(model, x.to(device), precision="fp32", tune="off")
    actual = {info.name: y.cpu() for info, y in zip(plan.outputs, plan(x.to(device)), strict=True)}
    torch.testing.assert_close(
        actual, {f"{name}_{i}": y for name, ys in model(x).items() for i, y in enumerate(ys)}
    )
    assert (actual["quotients_0"].tolist(), actual["float64_0"][0].item()) == ([9, 59, 19], 1)


class Attentions(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("values", torch.randn(1, 2, 4, 8))

    def forward(self, q, k, bias):
        attend = nn.functional.scaled_dot_product_attention
        cases = [(v, mask) for v in (q, self.values) for mask in (None, bias, bias > -9)]
        return [attend(q + index / 8, k, v, mask) for index, (v, mask) in enumerate(cases)]


def test_signbit_reads_the_sign_of_nan(device):
    x = torch.tensor([torch.nan, -torch.nan, 0.0, -0.0])
    plan = mpc.compile(Function(torch.signbit), x.to(device), tune="off")
    assert plan(x.to(device)).tolist() == [False, True, False, True]


def test_attention_keeps_nan_and_zeroes_only_rows_without_keys(device):
    model, (q, k), bias = Attentions(), torch.randn(2, 1, 2, 4, 8), torch.randn(4, 4)
    k[0, 1, 2, 0], bias[0, 1], bias[2] = torch.nan, torch.nan, -torch.inf
    plan = mpc.compile(model, (q, k, bias), precision="fp32", tune="off", device=device)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        torch.testing.assert_close(plan(q, k, bias), model(q, k, bias), equal_nan=True)


@pytest.mark.parametrize(("dtype", "precision"), [(torch.float32, "fp32"), (torch.float16, "fp16")])
def test_attention_stays_whole_whatever_its_type(mpc, target, dtype, precision):
    model, (q, k), bias = Attentions(), torch.randn(2, 1, 2, 4, 8).to(dtype), torch.randn(4, 4).to(dtype)
    bias[2] = -torch.inf
    with translate(model.to(dtype), (q, k, bias)).saved() as (path, weights):
        dump = mpc(*mpc.arguments(path, target=target, dump_after="raise", **weights)).stdout
        inputs = {"q": q.numpy(), "k": k.numpy(), "bias": bias.numpy()}
        outputs = mpc.run(path, inputs, target=target, precision=precision, **weights)
    assert dump.count("= attention(") == 6
    for index, expected in enumerate(model.float()(q.float(), k.float(), bias.float())):
        assert_close(outputs[f"output_{index}"], expected.numpy(), precision)
