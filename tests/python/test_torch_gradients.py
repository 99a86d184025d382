"""The torch.compile backend with gradients: loops that PyTorch drives give what they give without it."""

import copy
import gc

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from torch_checks import assert_same

pytestmark = [pytest.mark.large, pytest.mark.usefixtures("package", "training")]


def twins(model, backend, **options):
    ours = copy.deepcopy(model)
    return model, ours, backend(ours, **options)


def mlp(device):
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3)).to(device)


def assert_same_model(ours, theirs, precision="fp32"):
    __tracebackhide__ = True
    for actual, expected in zip(ours.state_dict().values(), theirs.state_dict().values(), strict=True):
        assert_same(actual, expected, precision)
    for actual, expected in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert (actual.grad is None) == (expected.grad is None)
        if expected.grad is not None:
            assert_same(actual.grad, expected.grad, precision)


@pytest.fixture
def contexts(monkeypatch):
    from mpc._autograd._passes import Passes

    made, create = [], Passes.__init__
    monkeypatch.setattr(Passes, "__init__", lambda *arguments: made.append(create(*arguments)))
    return made


def test_a_loop_with_a_last_smaller_batch_and_validation(backend, device, contexts):
    layers = [nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(36, 3)]
    theirs, ours, compiled = twins(nn.Sequential(*layers).to(device), backend)
    batches = [
        (torch.randn(n, 3, 5, 5, device=device), torch.arange(n, device=device) % 3) for n in (4, 4, 3)
    ]

    def train(model):
        optimizer, scores = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9), []
        for _ in range(2):
            model.train()
            for x, labels in batches:
                loss = nn.functional.cross_entropy(model(x), labels)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            with torch.no_grad():
                scores.append(model.eval()(batches[0][0]))
        return torch.stack(scores)

    assert_same(train(compiled), train(theirs))
    assert_same_model(ours, theirs)
    # One context for each plan: the first shape's, and a range's once Dynamo has made the batch symbolic.
    assert (ours[1].num_batches_tracked, len(contexts), backend.warnings) == (6, 2, [])


def test_accumulation_two_forward_passes_and_a_retained_graph(backend, device, contexts):
    theirs, ours, compiled = twins(mlp(device), backend)
    a, b = torch.randn(2, 4, 6, device=device)

    def exercise(model):
        model(a).sum().backward()
        kept = [parameter.grad for parameter in model.parameters()]
        model.zero_grad()
        for x in (b, a):
            model(x).square().sum().backward()
        (model(a) * model(b)).sum().backward()
        y = model(b)
        y.sum().backward(retain_graph=True)
        model(a)  # its node dies unused
        y.exp().sum().backward()
        with pytest.raises(RuntimeError, match="a second time"):
            y.sum().backward()
        return torch.cat([gradient.flatten() for gradient in kept])

    gc.disable()  # contexts come back without a collection
    try:
        assert_same(exercise(compiled), exercise(theirs))
    finally:
        gc.enable()
    assert_same_model(ours, theirs)
    assert (len(backend.plans), len(contexts), backend.warnings) == (1, 2, [])

    for parameter in [*ours.parameters(), *theirs.parameters()]:
        parameter.data, parameter.grad = parameter.data * 2, None
    for model in (compiled, theirs):
        model(a).square().sum().backward()
    assert_same_model(ours, theirs)

    with pytest.raises(RuntimeError, match="create_graph"):
        torch.autograd.grad(compiled(a).sum(), ours[0].weight, create_graph=True)
    y = compiled(a)
    torch.optim.SGD(ours.parameters(), 0.1).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_numbers_that_change(backend):
    def function(x, factor, eps):
        return nn.functional.layer_norm(x, x.shape[1:], eps=eps).view(x.shape[0] * 2, -1).exp() * factor

    compiled, x = backend(function, dynamic=True), torch.randn(3, 4, requires_grad=True)
    for numbers in [(0.5, 0.1), (0.25, 0.1), (0.25, 0.2)]:
        assert_same(*(torch.autograd.grad(each(x, *numbers).sum(), x)[0] for each in (compiled, function)))
    assert (len(backend.plans), backend.warnings) == (2, [])


def test_training_mode_without_gradients(backend, device):
    theirs, ours, compiled = twins(nn.Sequential(nn.BatchNorm1d(6), nn.Dropout(0.5)).to(device), backend)
    x = torch.randn(50, 6, device=device)
    with torch.no_grad():
        for _ in range(2):
            y, whole = compiled(x), theirs[0](x)
            assert_same(y, 2 * whole * (y != 0))
    assert 0.35 < (y == 0).float().mean() < 0.65
    assert_same_model(ours, theirs)
    assert (len(backend.plans), backend.warnings) == (1, [])


def test_the_default_precision(device):
    theirs = nn.Sequential(nn.Linear(4, 512), nn.LayerNorm(512), nn.Tanh(), nn.Linear(512, 512)).to(device)
    ours, x = copy.deepcopy(theirs), 2000 + torch.randn(256, 4, device=device)
    results = [model(x) for model in (torch.compile(ours, backend="mpc", options={"tune": "off"}), theirs)]
    for y in results:
        y.square().mean().backward()
    assert results[0].grad_fn.name() == "MpcFunctionBackward"
    assert_same(*(y.detach() for y in results), "bf16")
    assert_same_model(ours, theirs, "bf16")


def test_dropout_follows_pytorchs_generator(backend, device):
    compiled = backend(lambda x: nn.functional.dropout(x, 0.25))
    x = torch.ones(2000, device=device, requires_grad=True)
    torch.manual_seed(1)
    first, second = compiled(x), compiled(x)
    torch.manual_seed(1)
    assert torch.equal(compiled(x), first)
    assert 0.3 < (first != second).float().mean() < 0.45
    assert torch.equal(torch.autograd.grad(first.sum(), x)[0], first)
    assert (len(backend.plans), backend.warnings) == (1, [])


class Awkward(nn.Module):
    """Tied, frozen, unused and channels-last weights, a buffer that is read and written, and views."""

    def __init__(self):
        super().__init__()
        self.conv, self.frozen = nn.Conv2d(2, 2, 2), nn.Parameter(torch.randn(2), requires_grad=False)
        self.unused = nn.Parameter(torch.ones(2))
        self.register_buffer("scale", torch.ones(2))

    def forward(self, x, counter):
        x.mul_(2)
        counter += 1
        y = self.conv(self.conv(x)) * self.frozen * self.scale.clone()
        with torch.no_grad():
            self.scale.add_(y.mean())
        z = y.tanh() + y.detach() + self.unused.detach()
        return z[:, 0], z[1:], y.argmax(1), x[0]


def test_writes_views_and_weights_without_gradients(backend, device):
    theirs, ours, compiled = twins(Awkward().to(device, memory_format=torch.channels_last), backend)
    source = torch.randn(3, 2, 4, 4, device=device, requires_grad=True)

    def exercise(model):
        found, counter = [], torch.zeros((), device=device)
        source.grad = None
        for _ in range(2):
            x = source + 1
            first, rest, best, row = model(x, counter)
            rest.mul_(3)
            (first.square().sum() + x.sin().sum() + row.sum()).backward()
            found += [first, best, x]
        return [*found, counter, source.grad]

    for actual, expected in zip(exercise(compiled), exercise(theirs), strict=True):
        assert actual.requires_grad == expected.requires_grad
        assert_same(actual.detach(), expected.detach())
    assert_same_model(ours, theirs)
    assert ours.conv.weight.grad.stride() == ours.conv.weight.stride()
    assert (len(backend.plans), backend.warnings) == (2, [])  # it is cut between the two views of `z`


def test_a_write_that_autograd_does_not_see_is_left_to_pytorch(backend):
    def function(x):
        y = x * 3
        with torch.no_grad():
            y.clamp_(-1, 1)
        return y + 1

    x = torch.randn(8, requires_grad=True)
    backend(function)(x).sum().backward()
    assert torch.equal(x.grad, torch.full((8,), 3.0))
    (warning,) = backend.warnings
    assert "mpc" in warning
    assert "PyTorch" in warning


def test_autocast_and_a_scaler_that_must_see_infinities(backend, device):
    theirs, ours, compiled = twins(mlp(device), backend)
    x = torch.randn(4, 6, device=device)

    def train(model):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        scaler = torch.amp.GradScaler(device, init_scale=2.0**20, backoff_factor=2.0**-10)
        for _ in range(3):
            optimizer.zero_grad()
            with torch.autocast(device, torch.float16):
                y = model(x)
            scaler.scale(y.float().sum()).backward()
            scaler.step(optimizer)
            scaler.update()
        return y.dtype, scaler.get_scale()

    assert train(compiled) == train(theirs) == (torch.float16, 2.0**10)
    assert_same_model(ours, theirs, "fp16")
    assert (len(backend.plans), backend.warnings) == (1, [])


def test_a_bad_index_gives_no_gradients(backend, device):
    model = nn.Embedding(5, 4).to(device)
    compiled = backend(nn.Sequential(model, nn.Tanh()))
    with pytest.raises(RuntimeError, match="an index outside"):
        compiled(torch.tensor([1, 5], device=device)).sum().backward()
    assert model.weight.grad is None
    compiled(torch.tensor([1, 4], device=device)).sum().backward()
    assert model.weight.grad.any(1).tolist() == [False, True, False, False, True]


@pytest.mark.slow_on_host
def test_a_small_transformer_in_16_bits(device):
    from mpc._backend import compile_graph

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.norm = nn.Embedding(50, 128), nn.LayerNorm(128)
            self.projections = nn.ModuleList(nn.Linear(128, 128) for _ in range(3))
            self.head = nn.Linear(128, 16)

        def forward(self, ids):
            x = self.norm(self.table(ids))
            heads = [each(x).unflatten(-1, (2, 64)).transpose(1, 2) for each in self.projections]
            mixed = nn.functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
            return self.head(nn.functional.gelu(x + mixed))

    theirs = Block().to(device)
    ours, ids = copy.deepcopy(theirs), torch.randint(50, (4, 32), device=device)
    compiled = torch.compile(ours, backend=compile_graph, options={"precision": "bf16", "tune": "off"})
    for model in (compiled, theirs):
        model(ids).square().mean().backward()
    found, expected = (torch.cat([p.grad.flatten() for p in each.parameters()]) for each in (ours, theirs))
    assert not torch.equal(found, expected)
    assert_same(found, expected, "bf16")


class TwoLayers(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.a, self.b, self.function = nn.Linear(4, 4), nn.Linear(4, 4), function

    def forward(self, x):
        return self.function(self, x)


def test_parameters_that_change_in_ways_that_dynamo_misses(backend):
    model = TwoLayers(lambda self, x: self.b((self.a.weight * x).tanh()))
    theirs, ours, compiled = twins(model.requires_grad_(False), backend)
    x = torch.randn(4)
    assert_same(compiled(x), theirs(x))
    for change in (
        lambda each: each.b.requires_grad_(True),
        lambda each: each.a.requires_grad_(True),
        lambda each: setattr(each.a.weight, "data", each.a.weight.data.t()),
        lambda each: each.double(),
    ):
        for module, call in ((theirs, theirs), (ours, compiled)):
            module.zero_grad()
            change(module)
            call(x).square().sum().backward()
        assert_same_model(ours, theirs)


def test_detached_and_unused_outputs_pass_no_gradient(backend):
    def outputs(self, x):
        y = self.a(x)
        return y.detach(), y, y[0].detach(), self.a.bias.detach(), self.b(y)

    theirs, ours, compiled = twins(TwoLayers(outputs), backend)
    x = torch.randn(3, 4)
    for model in (theirs, compiled):
        before, y, row, bias, _ = model(x)
        assert before.data_ptr() == y.data_ptr()
        (before * y * row * bias).sum().backward()
    assert_same_model(ours, theirs)
    assert (ours.b.weight.grad, backend.warnings) == (None, [])


def test_a_gradient_of_zeros_is_not_none(backend):
    _, ours, compiled = twins(TwoLayers(lambda self, x: self.a(x).sign() + self.b(x)), backend)
    compiled(torch.randn(3, 4)).sum().backward()
    assert_same(ours.a.weight.grad, torch.zeros(4, 4))


def test_a_sparse_embedding_gets_a_sparse_gradient(backend):
    theirs, ours, compiled = twins(nn.Sequential(nn.Embedding(5, 4, sparse=True), nn.Tanh()), backend)
    for model in (theirs, compiled):
        model(torch.tensor([1, 2, 2])).sum().backward()
    assert ours[0].weight.grad.is_sparse
    assert_same(ours[0].weight.grad.to_dense(), theirs[0].weight.grad.to_dense())


def test_a_compiled_function_that_calls_backward(backend):
    theirs = mlp("cpu")
    ours, x = copy.deepcopy(theirs), torch.randn(4, 6)

    def step(model):
        model(x).square().sum().backward()

    x.requires_grad_()
    step(theirs)
    expected, x.grad = x.grad, None
    backend(step)(ours)
    assert_same_model(ours, theirs)
    assert_same(x.grad, expected)
    assert (backend.runs, backend.warnings) == (0, [])


def test_forward_mode_tangents_are_not_dropped(backend):
    forward_ad = torch.autograd.forward_ad
    theirs, _, compiled = twins(mlp("cpu").requires_grad_(False), backend)
    with forward_ad.dual_level():
        x = forward_ad.make_dual(*torch.randn(2, 4, 6))
        assert_same(forward_ad.unpack_dual(compiled(x)).tangent, forward_ad.unpack_dual(theirs(x)).tangent)


@pytest.mark.parametrize("with_gradients", [True, False])
def test_dropout_of_whole_channels(backend, with_gradients):
    x = torch.ones(20, 50, 3, requires_grad=True)
    with torch.set_grad_enabled(with_gradients):
        y = backend(nn.Dropout1d(0.75))(x)
    assert set(map(tuple, y.flatten(0, 1).tolist())) == {(0, 0, 0), (4, 4, 4)}
    assert 0.7 < (y == 0).float().mean() < 0.8
    assert (len(backend.plans), backend.warnings) == (1, [])


@pytest.mark.parametrize("with_gradients", [True, False])
def test_convolutions_with_biases_under_autocast_stay_in_one_plan(backend, device, with_gradients):
    layers = [nn.Conv2d(2, 4, 2), nn.ReLU(), nn.Conv2d(4, 4, 2), nn.ConvTranspose2d(4, 2, 2)]
    theirs, _, compiled = twins(nn.Sequential(*layers).to(device), backend)
    x = torch.randn(2, 2, 5, 5, device=device)
    with torch.autocast(device, torch.bfloat16), torch.set_grad_enabled(with_gradients):
        assert_same(compiled(x).detach(), theirs(x).detach(), "bf16")
    assert (len(backend.plans), backend.warnings) == (1, [])


def test_a_node_with_mixed_widths_is_taken_where_autocast_does_not_reach():
    """A GPU's nodes are tried on another device, and so outside of its autocast."""
    from mpc._importer import refusal

    nodes = []

    def keep(graph, _):
        nodes.extend(graph.graph.nodes)
        return graph.forward

    with torch.autocast("cpu"):
        torch.compile(nn.Sequential(nn.Conv2d(2, 4, 2), nn.Conv2d(4, 4, 2)), backend=keep)(
            torch.randn(1, 2, 4, 4)
        )
    assert set(map(refusal, nodes)) == {None}


def test_a_first_call_inside_of_a_checkpoint(backend):
    theirs, ours, compiled = twins(mlp("cpu"), backend)
    for model in (compiled, theirs):
        checkpoint(lambda x, f=model: f(x).sin(), torch.ones(2, 6), use_reentrant=False).sum().backward()
    assert_same_model(ours, theirs)
    assert not backend.warnings


@pytest.mark.parametrize("is_made_there", [False, True])
def test_training_mode_inside_of_inference_mode(backend, is_made_there):
    with torch.inference_mode(is_made_there):
        theirs, ours, compiled = twins(nn.Sequential(nn.Linear(6, 3), nn.BatchNorm1d(3)), backend)
    with torch.inference_mode():
        for x in torch.randn(2, 4, 6):
            assert_same(compiled(x), theirs(x))
        assert_same_model(ours, theirs)
    assert backend.plans
    assert not backend.warnings


@pytest.mark.slow_on_host
def test_a_nan_spreads_no_further_than_in_pytorch(device):
    model = nn.Sequential(nn.Conv2d(3, 64, 7, 2, 3), nn.ReLU(), nn.Conv2d(64, 32, 1))
    x = torch.randn(2, 3, 64, 64)
    x[0, 0, 20, 20] = x[1, 1, 33, 33] = torch.nan
    expected = model(x).isnan()
    y = torch.compile(model.to(device), backend="mpc", options={"tune": "off"})(x.to(device))
    assert y.grad_fn.name() == "MpcFunctionBackward"
    assert torch.equal(y.isnan().cpu(), expected)


@pytest.mark.slow_on_host
def test_a_mask_that_belies_the_first_batch_gives_no_gradients(device):
    layer = nn.TransformerEncoderLayer(128, 2, 256, dropout=0, batch_first=True).to(device)
    compiled = torch.compile(layer, backend="mpc", options={"tune": "off"})
    x, mask = torch.randn(4, 64, 128, device=device), torch.zeros(4, 64, device=device)
    mask[1, 9:] = -torch.inf
    compiled(x, src_key_padding_mask=mask).sum().backward()
    layer.zero_grad()
    mask[1] = -1e7
    with pytest.raises(RuntimeError, match="covers a whole row"):
        compiled(x, src_key_padding_mask=mask).sum().backward()
    assert layer.linear1.weight.grad is None
