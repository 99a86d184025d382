"""Shapes that depend on the data: masks, nonzero and non-maximum suppression."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torchvision.ops import batched_nms, box_iou, nms, roi_align

import mpc
from detectors import ENDINGS, Detector
from torch_checks import Function, assert_same

pytestmark = pytest.mark.usefixtures("package", "training")


def assert_all_close(actual, expected):
    for number, (own, wanted) in enumerate(zip(actual, expected, strict=True)):
        torch.testing.assert_close(
            own, wanted, rtol=1e-4, atol=1e-4, equal_nan=True, msg=lambda text, n=number: f"{n}: {text}"
        )


def selections(x):
    rows, first = x[x[:, 0] > 0], torch.where(x > 1)
    doubled, fixed = x.clone(), x.new_zeros(4, 5)
    doubled[x < 0] *= 2
    front = rows[:4]
    fixed.narrow(0, 0, front.shape[0]).copy_(front)
    return (
        *(rows, x.nonzero(), x.masked_select(x > 0), x[:, x[0] > 0], x[first], doubled, fixed),
        *(rows.sum(0), rows.mean(0), rows.var(0), rows.log_softmax(0), rows.cumsum(0), rows.t() @ rows),
        *(rows[1:], rows[-2:], rows[:-1], rows[::2], rows[:1], rows.flatten(), rows[rows[:, 1] > 0]),
        *(torch.cat([rows, x[:2], rows]), *rows[:, 2].sort(descending=True), (rows > 1).any(0)),
        *(
            torch.arange(rows.shape[0], device=x.device),
            rows.new_ones(rows.shape[0], 2),
            rows * rows.shape[0],
        ),
        x.new_zeros(9).index_add(0, first[0], x[first]),
        x[0].masked_select(x > 0),
        torch.nonzero_static(x > 1, size=6),
    )


@pytest.mark.filterwarnings("ignore:var")
def test_selections_of_some_none_and_all(device):
    x = torch.randn(9, 5, device=device)
    plan = mpc.compile(Function(selections), x, precision="fp32", tune="off")
    for given in (x, -x.abs(), x.abs() + 1):
        assert_all_close(plan(given), selections(given))


def masks_spelled_twice(x):
    labels = (x[:, 0] > 0).long() + (x[:, 1] > 0)
    loss = functional.cross_entropy(x[labels != 0], labels[labels != 0])
    gaps = x[~x[:, 2].gt(0), 0] - x[~x[:, 2].gt(0), 1]
    # A write to a mask, or to what it was made from, makes it another mask.
    y = x.clone()
    first, second = y > 0, y > 0
    first[0] = False
    y.neg_()
    return loss, gaps, x[first], x[second], x[y > 0]


def test_masks_that_are_spelled_twice_have_one_count():
    x = torch.randn(9, 3)
    plan = mpc.compile(Function(masks_spelled_twice), x, precision="fp32", tune="off")
    assert_all_close(plan(x), masks_spelled_twice(x))


def suppressions(x):
    boxes, scores = torch.cat([x[:, :2], x[:, :2] + x[:, 2:4] / 4], 1), x[:, 4]
    kept = nms(boxes, scores, 0.3)
    few = boxes[kept[:5]]
    pooled = roi_align(x[:64, :3].t().reshape(1, 3, 8, 8), [few], 2, 8, 2)
    return kept, batched_nms(boxes, scores, (x[:, 5] * 3).long(), 0.1), box_iou(few, few), pooled


def test_suppression_over_several_chunks(device):
    x = torch.rand(900, 6, device=device)
    plan = mpc.compile(Function(suppressions), x, precision="fp32", tune="off")
    expected = suppressions(x)
    assert len(expected[0]) > 256
    assert_all_close(plan(x), expected)


class Experts(nn.Module):
    """Each expert takes the tokens that chose it, with a loss on the rows that have a label."""

    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(6, 3), nn.ModuleList(nn.Linear(6, 6) for _ in range(3))

    def forward(self, x, labels):
        shares, chosen = self.router(x).softmax(-1).topk(2)
        y = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            token, rank = torch.where(chosen == number)
            y.index_add_(0, token, expert(x[token]).tanh() * shares[token, rank, None])
        known = labels >= 0
        return functional.cross_entropy(y[known], labels[known]) + y[y > 0.5].log().mean()


def test_gradients_pass_through_selections(device):
    model = Experts().to(device)
    batch = torch.randn(12, 6).to(device), torch.arange(12, device=device) % 5 - 1
    optimizer = torch.optim.SGD(model.parameters(), 1)
    plan = mpc.compile(model, batch, optimizer=optimizer, precision="fp32", tune="off")
    loss = model(*batch)
    assert plan.step(*batch) == pytest.approx(loss.item(), 1e-5)
    loss.backward()
    optimizer.step()
    for name, value in plan.state_dict().items():
        assert_same(torch.from_numpy(value), model.state_dict()[name].cpu())


def test_several_batch_sizes():
    def function(x):
        return x[x[:, 0] > 0] * 2

    plan = mpc.compile(Function(function), torch.randn(4, 3), set={"batch": [4, 8]}, tune="off")
    for x in (torch.randn(4, 3), torch.randn(8, 3)):
        assert_all_close([plan(x)], [function(x)])


def test_a_run_fails_where_a_checked_capacity_is_too_small():
    def few(x):
        places = (x > 0).nonzero()
        torch._check(places.shape[0] <= 3)
        return places

    x = torch.tensor([1.0, -1, 2, -2, -3, 3])
    plan = mpc.compile(Function(few), x, tune="off")
    assert plan.outputs[0].shape == (3, 1)
    assert plan(x).flatten().tolist() == [0, 2, 5]
    with pytest.raises(mpc.Error, match="more entries than the capacity of 3"):
        plan(x.abs())


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[x > 0].median(),
        lambda x: x[x > 0].flip(0),
        lambda x: x[:, x[0] > 0].flatten(),
        lambda x: x.unique(),
    ],
)
def test_what_cannot_follow_a_count_is_refused(function):
    with pytest.raises(mpc.Error, match=r"depends on the data.*fixed size"):
        mpc.compile(Function(function), torch.randn(3, 4))


@pytest.mark.large
@pytest.mark.parametrize(
    "ending", [pytest.param(x, marks=[] if x == "filtered" else pytest.mark.slow_on_host) for x in ENDINGS]
)
def test_a_detector_gives_its_final_boxes(ending, device, pytestconfig):
    model, x = Detector(ending), torch.randn(1, 3, 128, 128)
    with torch.no_grad():
        expected = model(x)
    assert expected[5, 4] > 0
    plan = mpc.compile(model.to(device), x.to(device), tune=pytestconfig.getoption("tune"))
    assert_same(plan(x.to(device)).cpu(), expected, "auto")
