"""What a module does beside its graph is in the plan, or is an error."""

import itertools
import random
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.checkpoint import checkpoint

import mpc
from mpc._importer import translate
from steps import train_twin
from torch_checks import Function, assert_same

pytestmark = pytest.mark.usefixtures("package")


def compile_step(model, **options):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    return mpc.compile(model, torch.randn(2, 3), optimizer=optimizer, loss=torch.mean, **options)


class Merging(nn.Linear):
    """In eval mode its adapter is part of its weight."""

    def __init__(self):
        super().__init__(3, 3)
        self.adapter, self.switches = nn.Parameter(torch.randn(3, 3)), 0

    def train(self, mode=True):
        if mode != self.training:
            self.weight.data += -self.adapter.data if mode else self.adapter.data
            self.switches += 1
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + (x @ self.adapter.T if self.training else 0)


@pytest.mark.parametrize("training", [True, False])
def test_weights_that_eval_mode_merges(training):
    model, x = Merging().train(training), torch.randn(2, 3)
    expected = model(x).detach()
    plan = mpc.compile(model, x, precision="fp32", tune="off")
    assert_same(plan(x), expected)
    assert_same(model(x).detach(), expected)
    assert (model.training, model.switches) == (training, 2 if training else 1)


def test_merged_weights_cannot_be_evaluated_live():
    with pytest.raises(mpc.Error, match=r"eval\(\) changes 'weight'"):
        compile_step(Merging(), evaluate=True)


class Acting(nn.Linear):
    def __init__(self, act):
        super().__init__(3, 3)
        self.act, self.average = act, nn.Parameter(torch.zeros(3), requires_grad=False)

    def forward(self, x):
        y = super().forward(x)
        self.act(self, y)
        return y


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda _, y: y.register_hook(torch.neg), "hook on a gradient"),
        (lambda model, _: model.bias.register_post_accumulate_grad_hook(print), "hook on a gradient"),
        (lambda _, y: y.grad_fn.register_hook(print), "hook on the grad_fn AddmmBackward0"),
        (lambda _, y: y.grad_fn.next_functions[0][0].register_prehook(print), "hook on the grad_fn"),
        (lambda model, _: model.requires_grad_(False), "requires_grad inside"),
        (lambda model, _: setattr(model.average, "requires_grad", True), "requires_grad inside"),
        (lambda model, y: torch.autograd.grad(y.sum(), model.bias), "takes gradients inside"),
        (lambda model, _: model.weight.data.clamp_(-0.1, 0.1), "changes the parameter 'weight'"),
        (lambda model, y: model.average.data.lerp_(y[0].detach(), 0.1), "changes the parameter 'average'"),
        (lambda model, _: setattr(model, "steps", getattr(model, "steps", 0) + 1), "the number 'steps'"),
        (lambda _, y: y.mul_(random.random()), "drew numbers"),
        (lambda _, y: y.mul_(np.random.rand()), "drew numbers"),
    ],
)
def test_a_step_refuses_what_it_would_leave_out(act, message):
    with pytest.raises(mpc.Error, match=message):
        compile_step(Acting(act))


@pytest.mark.parametrize("register", ["register_backward_hook", "register_full_backward_pre_hook"])
def test_a_step_refuses_a_modules_backward_hook(register):
    model = nn.Sequential(nn.Linear(3, 3), nn.Tanh())
    getattr(model[1], register)(lambda *_: None)
    with pytest.raises(mpc.Error, match="'1' has a backward hook"):
        compile_step(model)


def test_a_step_refuses_a_hook_on_a_parameters_accumulator():
    model = nn.Linear(3, 3)
    accumulator = torch.autograd.graph.get_gradient_edge(model.bias).node
    accumulator.register_hook(print)
    with pytest.raises(mpc.Error, match="'bias' has a hook"):
        compile_step(model)


def test_hooks_that_the_first_call_installs_are_not_left_twice():
    """So transformers collects hidden states."""

    class Installing(nn.Sequential):
        def forward(self, x):
            if not hasattr(self, "installed"):
                self.installed = self[0].register_forward_hook(lambda _, __, y: y * 2)
            return super().forward(x)

    model, x = Installing(nn.Identity()), torch.ones(2)
    assert mpc.compile(model, x, tune="off", set={"batch": [2, 4]})(x).tolist() == [2, 2]
    assert model(x).tolist() == [2, 2]


KEPT = {}


class Keeping(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.state, self.rows = step, types.SimpleNamespace(latest=None), [[0]]
        self.total = nn.Buffer(torch.zeros(2))

    def forward(self, x):
        return self.step(self, x)


def kept_in_an_object(self, x):
    (before,), self.state.latest = self.state.latest or (0,), (x,)
    return x + before


def kept_in_a_nested_list(self, x):
    self.rows[0][0] = x + self.rows[0][0]
    return self.rows[0][0]


def kept_in_a_global(self, x):
    KEPT["sum"] = x + KEPT.get("sum", 0)
    return KEPT["sum"]


def kept_beside_a_buffer(self, x):
    y = self.total + getattr(self, "latest", 0)
    self.latest = x * 2
    self.total.copy_(self.latest)
    return y


def drawn_once(self, x):
    if not hasattr(self, "noise"):
        self.noise = torch.randn(2)
    return x + self.noise


def made_in_the_first_call(self, x):
    if not hasattr(self, "layer"):
        self.layer = nn.Linear(2, 2)
    return self.layer(x)


@pytest.mark.parametrize(
    ("step", "name"),
    [
        (kept_in_an_object, "'state.latest'"),
        (kept_in_a_nested_list, "'rows"),
        (kept_in_a_global, "KEPT"),
        (kept_beside_a_buffer, "'latest'"),
        (drawn_once, "'noise'"),
        (made_in_the_first_call, "'layer'"),
    ],
)
def test_a_tensor_that_is_kept_for_the_next_call_is_refused(step, name):
    model = Keeping(step)
    with pytest.raises(mpc.Error, match=f"assigns .*{name}"):
        mpc.compile(model, torch.ones(2))
    assert (model.state.latest, model.rows, KEPT, list(model.children())) == (None, [[0]], {}, [])


def test_a_hook_keeps_nothing_of_the_trace_and_may_not_remember():
    model, seen = nn.Identity(), []
    model.register_forward_hook(lambda _, __, y: seen.append(y))
    translate(model, torch.ones(2))
    model.register_forward_hook(lambda _, __, y: y + seen[0])
    with pytest.raises(mpc.Error, match="seen"):
        translate(model, torch.ones(2))
    assert seen == []


def test_a_cache_or_a_record_compiles_and_keeps_nothing_of_the_trace():
    def step(self, x):
        self.state.latest = x * KEPT.setdefault("table", torch.arange(2.0))
        self.rows[0].append(x)
        return self.state.latest

    model = Keeping(step)
    assert mpc.compile(model, torch.ones(2), tune="off")(torch.ones(2)).tolist() == [0, 1]
    assert (model.state.latest, model.rows, KEPT) == (None, [[0]], {})


class Checkpointed(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(3, 3), nn.utils.spectral_norm(nn.Linear(3, 3))
        self.third = nn.Linear(3, 3)

    def forward(self, x):
        x = checkpoint(self.first, x, use_reentrant=True)  # its argument needs no gradient, so it gets none
        return checkpoint(self.third, self.second(x).tanh(), use_reentrant=True)


@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_a_step_through_reentrant_checkpoints_and_a_weight_that_a_hook_assigns():
    model, x = Checkpointed(), torch.randn(2, 3)
    plan = compile_step(model, precision="fp32", tune="off")
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    expected = train_twin(model, lambda _: model(x).mean(), optimizer, 3)
    assert [plan.step(x) for _ in range(3)] == pytest.approx(expected.losses, abs=1e-5)
    for name, value in plan.state_dict().items():
        np.testing.assert_allclose(value, expected.weights[name], atol=1e-5)


def test_parameters_that_the_loss_holds_itself_are_trained():
    model, x = nn.Linear(3, 3), torch.randn(2, 3)
    decayed, optimizer = list(model.parameters()), torch.optim.SGD(model.parameters(), 0.1)

    def loss(y):
        return y.mean() + decayed[0].t().square().sum() + torch.cat([decayed[1]]).square().sum()

    plan = mpc.compile(model, x, optimizer=optimizer, loss=loss, precision="fp32", tune="off")
    expected = train_twin(model, lambda _: loss(model(x)), optimizer, 2)
    assert [plan.step(x) for _ in range(2)] == pytest.approx(expected.losses, abs=1e-5)


class Centring(nn.Module):
    def __init__(self):
        super().__init__()
        self.centre, self.steps = nn.Buffer(torch.zeros(3)), 0

    def forward(self, y):
        self.centre = self.centre.lerp(y.detach().mean(0), 0.1)
        return (y - self.centre).square().mean()

    def warming_up(self, y):
        self.steps += 1
        return y.mean() if self.steps < 100 else y.sum()


@pytest.mark.parametrize(
    ("form", "name"),
    [(lambda x: x, "loss.centre"), (lambda x: lambda y: x(y), "centre"), (lambda x: x.warming_up, "steps")],
)
def test_a_loss_with_state_is_refused(form, name):
    model, criterion = nn.Linear(3, 3), Centring()
    with pytest.raises(mpc.Error, match=name):
        mpc.compile(model, torch.ones(2, 3), optimizer="sgd(lr=0.1)", loss=form(criterion))
    assert (criterion.centre.tolist(), criterion.steps) == ([0, 0, 0], 0)


def test_a_second_view_of_a_changing_tensor_is_refused():
    model = Acting(lambda model, y: y.add_(model.column))
    model.column = model.weight.detach()[:, 0]
    with pytest.raises(mpc.Error, match="'weight' shares its memory with another tensor"):
        compile_step(model)
    with pytest.raises(mpc.Error, match="'weight' shares its memory"):
        mpc.compile(model, torch.ones(2, 3), refit=True)
    both = torch.ones(3, 4)
    model.weight.data, model.column = both[:, :3], both[:, 3]
    translate(model, torch.ones(2, 3), training=True)

    model = Keeping(lambda self, x: x + self.total.add_(1) + self.first)
    model.first = nn.Buffer(model.total[:1])
    with pytest.raises(mpc.Error, match="'total' shares its memory with 'first'"):
        mpc.compile(model, torch.ones(2))


def test_a_replaced_step_is_refused():
    model = nn.Linear(3, 3)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    optimizer.step = print
    with pytest.raises(mpc.Error, match="step has been replaced"):
        mpc.compile(model, torch.ones(2, 3), optimizer=optimizer, loss=torch.mean)


def test_a_batch_that_the_model_fixes_is_named():
    with pytest.raises(mpc.Error, match=r"len\(x\)"):
        mpc.compile(Acting(lambda _, y: y.div_(len(y))), torch.randn(2, 3), set={"batch": [2, 4]})


CALLS = 0


class Counting(nn.Module):
    total = 0

    def __init__(self, count):
        super().__init__()
        self.count, self.calls, self.seen, self.table = count, 0, [], {"calls": 0}
        self.ticks, self.state = itertools.count(), types.SimpleNamespace(calls=0)

    def forward(self, x):
        return x * 2 if self.count(self) else x + 1


def in_an_attribute(self):
    self.calls += 1
    return self.calls > 5


def in_a_new_attribute(self):
    self.fresh = getattr(self, "fresh", 0) + 1
    return [0, 0, 0, 0, 1][self.fresh]


def in_a_list(self):
    self.seen.append(None)
    return len(self.seen) == 5


def in_a_dict(self):
    self.table["calls"] += 1
    return self.table["calls"] % 5 == 0


def in_an_object(self):
    self.state.calls += 1
    return self.state.calls == 5


def in_the_class(self):
    Counting.total += 1
    return Counting.total > 50


def in_a_global(self):
    global CALLS
    CALLS += 1
    return CALLS > 50


@pytest.mark.parametrize(
    ("count", "name"),
    [
        (in_an_attribute, "'calls'"),
        (in_a_new_attribute, "'fresh'"),
        (in_a_list, "'seen'"),
        (in_a_dict, "table"),
        (in_an_object, "'state.calls'"),
        (in_the_class, "'Counting.total'"),
        (in_a_global, "'CALLS'"),
        (lambda self: next(self.ticks) > 50, "'ticks'"),
    ],
)
def test_a_counter_that_acts_later_is_refused(count, name):
    model = Counting(count)
    with pytest.raises(mpc.Error, match=f"{name}.* at every call and reads it"):
        mpc.compile(model, torch.ones(2))
    assert (model.calls, model.seen, model.table, model.state.calls) == (0, [], {"calls": 0}, 0)
    assert (Counting.total, CALLS) == (0, 0)


def test_a_counter_that_is_only_kept_compiles():
    def keep(self):
        self.calls += 1
        self.state.calls += 2
        self.seen.append(self.calls)

    assert mpc.compile(Counting(keep), torch.ones(2), tune="off")(torch.ones(2)).tolist() == [2, 2]


@pytest.mark.parametrize(
    ("mask_check", "dtype"), [(True, torch.bool), (True, torch.float32), (False, torch.bool)]
)
@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_an_encoder_leaves_at_its_padding_what_pytorchs_does(mask_check, dtype):
    layer, norm = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), nn.LayerNorm(8)
    nn.init.normal_(norm.bias)
    model, x = nn.TransformerEncoder(layer, 2, norm, mask_check=mask_check).eval(), torch.randn(2, 3, 8)
    masks = torch.tensor([[[0, 0, 0], [0, 1, 1]], [[0, 0, 1], [0, 0, 1]], [[0, 0, 0], [0, 1, 0]]]).to(dtype)
    plan = mpc.compile(model, {"src": x, "src_key_padding_mask": masks[0]}, precision="fp32", tune="off")
    with torch.no_grad():
        for mask in masks if dtype == torch.bool else masks[:2]:
            assert_same(plan(x, mask), model(x, src_key_padding_mask=mask))


@pytest.mark.parametrize(
    "draw", [lambda: random.uniform(0, 1), lambda: np.random.rand(), lambda: random.gauss(0, 1)]
)
def test_a_python_draw_that_acts_at_inference_is_refused(draw):
    with pytest.raises(mpc.Error, match="drew numbers"):
        mpc.compile(Counting(lambda _: draw() > 100), torch.ones(2))


def test_a_python_draw_that_only_training_looks_at_compiles():
    def layer_drop(self):
        chance = random.uniform(0, 1)
        return self.training and chance < 0.5

    assert mpc.compile(Counting(layer_drop), torch.ones(2), tune="off")(torch.ones(2)).tolist() == [2, 2]


@pytest.mark.parametrize("generator", [random.Random(0), np.random.default_rng(0), np.random.RandomState(0)])
def test_a_draw_from_the_models_own_generator_is_refused(generator):
    with pytest.raises(mpc.Error, match="'generator' at every call"):
        mpc.compile(Counting(lambda _: generator.random() > 100), torch.ones(2))


@pytest.mark.parametrize("make", [random.Random, np.random.default_rng])
def test_a_draw_from_a_new_generator_is_a_constant_only_with_a_seed(make):
    with pytest.raises(mpc.Error, match="drew numbers"):
        translate(Function(lambda x: x + make().random()), torch.ones(2))
    assert (
        str(make(0).random())[:6] in translate(Function(lambda x: x + make(0).random()), torch.ones(2)).text
    )


def test_a_seeded_draw_is_refused():
    def forked(_, y):
        with torch.random.fork_rng():
            y.add_(torch.rand_like(y))

    for act in (forked, lambda _, y: (torch.manual_seed(0), y.add_(torch.rand_like(y)))):
        with pytest.raises(mpc.Error, match="seeds or restores"):
            compile_step(Acting(act))
    translate(nn.Sequential(Acting(lambda *_: torch.manual_seed(0)), nn.Dropout()), torch.ones(2, 3))


def test_hooks_on_saved_tensors_are_refused_unless_they_are_pytorchs():
    def within(hooks):
        def act(_, y):
            with hooks:
                y.mul_(y.clone())

        return Acting(act)

    with pytest.raises(mpc.Error, match="hooks on its saved tensors"):
        compile_step(within(torch.autograd.graph.saved_tensors_hooks(torch.Tensor.half, torch.Tensor.float)))
    compile_step(within(torch.autograd.graph.save_on_cpu()))


def test_a_hook_on_every_optimizer_is_refused():
    module = nn.Linear(3, 1)
    with register_optimizer_step_post_hook(print), pytest.raises(mpc.Error, match="step hooks"):
        mpc.compile(module, torch.ones(2, 3), optimizer=torch.optim.SGD(module.parameters()), loss=torch.sum)


def test_a_distribution_is_traced_without_its_validation(monkeypatch):
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)
    model, x = Function(lambda x: torch.distributions.Beta(x, x * 2).log_prob(x / 4)), torch.tensor([0.5, 3])
    assert_same(mpc.compile(model, x, precision="fp32", tune="off")(x), model(x))
    assert torch.distributions.Distribution._validate_args
