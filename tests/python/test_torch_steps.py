"""mpc.compile of a module with an optimizer: whole steps against PyTorch's."""

import copy
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.nn import functional as F  # noqa: N812
from torch.optim import lr_scheduler

import mpc
from steps import Trained, assert_same_training, snapshot, train

pytestmark = pytest.mark.usefixtures("package")

STEPS = 4


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.norm, self.head = nn.Linear(3, 4, bias=False), nn.BatchNorm1d(4), nn.Linear(4, 2)
        self.idle = nn.Parameter(torch.ones(2))
        self.register_buffer("table", torch.linspace(0, 1, 40), persistent=False)

    def forward(self, x, labels=None):
        logits = self.head(self.norm(self.body(x).tanh()) + self.table[:4])
        logits = logits if self.training else logits + 1
        return logits if labels is None else {"loss": F.cross_entropy(logits, labels), "logits": logits}


class Twins:
    """A module for mpc and a copy for PyTorch. `make` gives each its optimizer and a scheduler."""

    def __init__(self, make, module=None):
        torch.manual_seed(0)
        self.module = module or Net()
        self.twin = copy.deepcopy(self.module)
        self.optimizer, self.scheduler = make(self.module)
        self.twin_optimizer, self.twin_scheduler = make(self.twin)
        self.batches = [(torch.randn(6, 3), torch.randint(2, (6,))) for _ in range(STEPS)]

    def compile(self, inputs=None, **options):
        self.start = snapshot(self.module)
        options = {
            "optimizer": self.optimizer,
            "precision": "fp32",
            "tune": "off",
            "target": "host",
        } | options
        return mpc.compile(self.module, inputs or self.batches[0], **options)

    def step_twin(self, x, labels):
        return pytorch_step(self.twin, self.twin_optimizer, self.twin_scheduler, x, labels)

    def assert_same(self, losses, weights):
        expected = Trained([self.step_twin(*batch) for batch in self.batches], snapshot(self.twin))
        assert_same_training(Trained(losses, weights), expected, self.start, 1e-4)

    def compare(self, plan):
        losses = []
        for batch in self.batches:
            losses.append(plan.step(*batch))
            if self.scheduler:
                with warnings.catch_warnings():
                    warnings.simplefilter("error")
                    self.scheduler.step()
        self.assert_same(losses, plan.state_dict())


def pytorch_step(module, optimizer, scheduler, x, labels):
    optimizer.zero_grad()
    loss = F.cross_entropy(module(x), labels)
    loss.backward()
    optimizer.step()
    if scheduler:
        scheduler.step()
    return loss.item()


def plain(module):
    return optim.SGD(module.parameters(), 0.1), None


def groups(module, **head):
    return [{"params": [module.body.weight, module.idle]}, {"params": module.head.parameters(), **head}]


def one_cycle_adamw(module):
    optimizer = optim.AdamW(groups(module, weight_decay=0.5, betas=(0.8, 0.9), amsgrad=True, eps=1e-3))
    return optimizer, lr_scheduler.OneCycleLR(optimizer, [0.1, 0.3], total_steps=STEPS + 3)


def cyclic_sgd(module):
    optimizer = optim.SGD(groups(module, nesterov=True, weight_decay=0.1), momentum=0.9)
    return optimizer, lr_scheduler.CyclicLR(optimizer, 0.01, [0.2, 0.5], step_size_up=2)


def warming_adam(module):
    optimizer = optim.Adam(groups(module, lr=0.2, maximize=True), 0.05, weight_decay=0.1)
    return optimizer, lr_scheduler.LambdaLR(optimizer, [lambda step: step // 2, lambda step: step / 4])


@pytest.mark.parametrize("make", [one_cycle_adamw, cyclic_sgd, warming_adam])
def test_groups_follow_their_scheduler_and_the_rest_is_frozen(make, target):
    twins = Twins(make)
    twins.compare(twins.compile(target="host" if target == "host" else None))
    assert not twins.optimizer.state
    assert snapshot(twins.module)["head.weight"].tolist() == twins.start["head.weight"].tolist()


@pytest.mark.parametrize("kind", [optim.Adam, optim.SGD])
def test_a_used_optimizers_state_is_in_the_plans_file(mpc, kind):
    settings = {"momentum": 0.9, "dampening": 0.5} if kind is optim.SGD else {}
    twins = Twins(lambda module: (kind(groups(module, lr=0.2), 0.05, **settings), None))
    for module, optimizer in ((twins.module, twins.optimizer), (twins.twin, twins.twin_optimizer)):
        module.head.bias.requires_grad_(False)  # so it has missed two updates
        for batch in twins.batches[:2]:
            pytorch_step(module, optimizer, None, *batch)
        module.head.bias.requires_grad_()
    twins.compile(output=(path := mpc.path(".plan")))
    x, labels = (torch.cat(each).numpy() for each in zip(*twins.batches, strict=True))
    trained = train(mpc, path, {"x": x, "labels": labels}, STEPS)
    twins.assert_same(trained.losses, trained.weights)


@pytest.mark.parametrize(
    "options",
    [{"loss": nn.CrossEntropyLoss()}, {"loss": "cross_entropy", "optimizer": "sgd(lr=0.1)"}],
    ids=["function", "text"],
)
def test_a_loss_takes_the_last_input_as_its_target(options):
    twins = Twins(plain, nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4).eval(), nn.Linear(4, 2)))
    plan = twins.compile(**options)
    assert [info.name for info in plan.inputs] == ["input", "target"]
    twins.compare(plan)


def test_other_outputs_evaluation_and_a_smaller_batch():
    twins = Twins(plain)
    plan = twins.compile(outputs=["logits"], evaluate=True, set={"batch": [6, 4]})
    x, labels = twins.batches[0]
    twins.optimizer.param_groups[0]["lr"] = twins.twin_optimizer.param_groups[0]["lr"] = 0.5
    for rows in (6, 4):
        expected = copy.deepcopy(twins.twin)(x[:rows], labels[:rows])
        torch.testing.assert_close(plan.entries["step"](x[:rows], labels[:rows]), tuple(expected.values()))
        twins.step_twin(x[:rows], labels[:rows])
    torch.testing.assert_close(plan.evaluate(x, labels), tuple(twins.twin.eval()(x, labels).values()))


def test_the_optimizer_has_the_rate_and_other_changes_are_refused():
    twins = Twins(lambda module: (optim.AdamW(groups(module, lr=0.5), 0.25), None))
    plan, (first, second) = twins.compile(), twins.optimizer.param_groups
    saved = plan.state_dict(optimizer=True)
    plan.lr = 0
    plan.lr = 0.125
    assert (plan.lr, first["lr"], second["lr"]) == (0.125, 0.125, 0.25)
    plan.load_state_dict(saved)
    assert (plan.lr, first["lr"], second["lr"]) == (0.25, 0.25, 0.5)
    second["weight_decay"] = 0.5
    with pytest.raises(mpc.Error, match=r"weight_decay of parameter group 1 has changed from 0.01 to 0.5"):
        plan.step(*twins.batches[0])
    second["weight_decay"] = 0.01
    second["params"][0].requires_grad_(False)
    with pytest.raises(mpc.Error, match=r"requires_grad of '.*' has changed"):
        plan.step(*twins.batches[0])
    second["params"][0].requires_grad_(True)
    twins.step_twin(*twins.batches[0])
    twins.optimizer.load_state_dict(twins.twin_optimizer.state_dict())
    with pytest.raises(mpc.Error, match="has loaded a state since compiling"):
        plan.step(*twins.batches[0])
    twins.optimizer.add_param_group({"params": twins.module.norm.parameters()})
    with pytest.raises(mpc.Error, match="parameter groups have changed"):
        plan.step(*twins.batches[0])
    np.testing.assert_array_equal(plan.state_dict()["head.weight"], saved["head.weight"])


def hooked(module):
    optimizer = optim.SGD(module.parameters())
    optimizer.register_step_pre_hook(print)
    return {"optimizer": optimizer}


class Mine(optim.Adam):
    pass


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            lambda m: {"optimizer": optim.RMSprop(m.parameters())},
            "cannot step as torch.optim.rmsprop.RMSprop",
        ),
        (lambda m: {"optimizer": Mine(m.parameters())}, "cannot step as .*Mine"),
        (lambda m: {"optimizer": optim.SGD}, "must be text or a torch.optim optimizer"),
        (lambda m: {"optimizer": optim.SGD(m.parameters(), differentiable=True)}, "differentiable"),
        (lambda m: {"optimizer": optim.SGD(Net().parameters())}, "6 of the optimizer's 6 parameters are not"),
        (hooked, "step hooks"),
        (lambda m: m.idle.register_hook(print) and {"optimizer": "sgd"}, "'idle' has a hook"),
        (lambda m: {"optimizer": "sgd", "loss": 3}, "loss must be text or a function"),
        (lambda m: {"train": True}, "needs optimizer="),
        (lambda m: {"optimizer": "sgd"}, r"must be one float, not torch.float32 of shape \[6, 2\]"),
        (lambda m: {"optimizer": "sgd", "loss": lambda y: SimpleNamespace()}, "not SimpleNamespace"),
        (lambda m: {"optimizer": "sgd", "loss": F.mse_loss}, "the loss takes a target"),
    ],
)
def test_what_a_plan_cannot_do_is_refused(options, message):
    module = Net()
    with pytest.raises((mpc.Error, TypeError), match=message):
        mpc.compile(module, torch.ones(6, 3), target="host", **options(module))


def test_resuming_restores_the_groups_rates():
    def make(module):
        groups = [{"params": module.body.parameters()}, {"params": module.head.parameters(), "lr": 0.3}]
        optimizer = optim.SGD(groups, 0.1, momentum=0.9)
        return optimizer, lr_scheduler.ExponentialLR(optimizer, 0.5)

    twins, losses = Twins(make), []
    plan = twins.compile(loss=F.cross_entropy)
    for index, batch in enumerate(twins.batches):
        if index == 2:
            state, schedule = plan.state_dict(optimizer=True), twins.scheduler.state_dict()
            for group in twins.optimizer.param_groups:  # as in a new process
                group["lr"], group["momentum"] = group["initial_lr"], 0.5
            plan.load_state_dict(state)
            twins.scheduler.load_state_dict(schedule)
        losses.append(plan.step(*batch))
        twins.scheduler.step()
    expected = [twins.step_twin(*batch) for batch in twins.batches]
    assert losses == pytest.approx(expected, rel=1e-5)


def test_a_parameter_whose_gradient_is_zero_decays():
    """One that gets no gradient does not."""
    functions = [torch.round, torch.floor, torch.ceil, torch.trunc, torch.sign, torch.angle, torch.detach]
    functions += [lambda p: p.div(2, rounding_mode="trunc"), lambda p: p**0, lambda p: p.clone().fill_(2)]
    functions += [lambda p: p.clone().zero_(), lambda p: p.round(decimals=1), lambda p: p > 0]

    class Flat(nn.Module):
        def __init__(self):
            super().__init__()
            self.head = nn.Linear(3, 2)
            self.shifts = nn.ParameterList(torch.tensor([1.33, -2.62]) for _ in functions)

        def forward(self, x, labels):
            shift = sum(function(p) for function, p in zip(functions, self.shifts, strict=True))
            return F.cross_entropy(self.head(x) + shift / 8, labels)

    twins = Twins(lambda module: (optim.AdamW(module.parameters(), 0.01, weight_decay=0.5), None), Flat())
    plan = twins.compile()
    for batch in twins.batches:
        plan.step(*batch)
        twins.twin_optimizer.zero_grad()
        twins.twin(*batch).backward()
        twins.twin_optimizer.step()
    for name, expected in twins.twin.state_dict().items():
        np.testing.assert_allclose(plan.state_dict()[name], expected, rtol=1e-4, err_msg=name)
