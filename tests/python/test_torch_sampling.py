"""Large scatters, sampling, Fourier transforms and experts, in values and gradients."""

import itertools

import pytest
import torch
from torch import fft, nn
from torch.nn import functional
from torchvision.ops import roi_align

import mpc
from torch_checks import Function, assert_same

pytestmark = pytest.mark.usefixtures("package", "training")


class OfParameters(nn.Module):
    def __init__(self, function, values):
        super().__init__()
        self.function, self.values = function, nn.ParameterList(values)

    def forward(self, *given):
        return self.function(*self.values, *given)


def assert_right_with_gradients(device, function, values, given):
    """`function` takes the values, which have gradients, and then what is given. PyTorch runs in float64."""
    twin = OfParameters(function, [x.double() for x in values])
    expected = twin(*(x.double() if x.is_floating_point() else x for x in given))
    model, given = OfParameters(function, values).to(device), tuple(x.to(device) for x in given)
    options = {"precision": "fp32", "tune": "off"}
    for actual, wanted in zip(mpc.compile(model, given, **options)(*given), expected, strict=True):
        assert_same(actual.cpu(), wanted.detach().to(actual.dtype))

    def loss(results):
        slopes = (torch.arange(y.numel(), device=y.device).view(y.shape) % 7 - 3 for y in results)
        return sum((y * slope).sum() for y, slope in zip(results, slopes, strict=True))

    plan = mpc.compile(model, given, loss=loss, optimizer=torch.optim.SGD(model.parameters(), 1), **options)
    plan.step(*given)
    loss(expected).backward()
    for new, old in zip(plan.state_dict().values(), twin.values, strict=True):
        assert_same((old - torch.from_numpy(new)).detach().float(), old.grad.float())


def scatters(table, updates, index, scattered):
    spread = index[:, None].expand(updates.shape)
    factors = updates / 64 + 1
    return (
        table.index_add(0, index, updates),
        table[index],
        table.t().scatter_add(1, scattered.t(), updates.t()),
        table.scatter_reduce(0, scattered, updates, "amax", include_self=False),
        table.scatter_reduce(0, spread, updates, "mean"),
        table.scatter_reduce(0, spread, factors, "prod"),
    )


def test_scatters_that_sort_their_indices(device):
    """One row takes a third of the updates, and some take none."""
    index, scattered = torch.randint(-300, 600, (9000,)).relu(), torch.randint(-300, 600, (9000, 2)).relu()
    assert_right_with_gradients(
        device, scatters, [torch.randn(700, 2), torch.randn(9000, 2)], [index, scattered]
    )


def test_a_scatter_with_more_pairs_than_a_tensor_can_hold(device):
    def function(index):
        ones, places = torch.ones_like(index), torch.arange(len(index), device=index.device)
        values = torch.where(places == 0, torch.nan, 1.0)
        counts = ones.new_zeros(70_000).scatter_add(0, index, ones)
        return counts, places.index_put([index], places), values.index_add(0, index, values)

    index = torch.randint(0, 70_000, (70_000,))
    counts, last, sums = (
        y.cpu() for y in mpc.compile(Function(function), index.to(device), tune="off")(index.to(device))
    )
    expected = function(index)
    assert torch.equal(counts, expected[0])
    places = torch.arange(70_000)
    assert torch.equal(last, places.scatter_reduce(0, index, places, "amax", include_self=False))
    torch.testing.assert_close(sums, expected[2], rtol=0, atol=0, equal_nan=True)


def samplings(x, grid, theta, boxes):
    ways = itertools.product(["bilinear", "bicubic", "nearest"], ["zeros", "border", "reflection"])
    patches = functional.unfold(x, (3, 2), (1, 2), 1, (2, 1))
    return (
        *(
            functional.grid_sample(x, grid, mode, padding, i % 2 == 0)
            for i, (mode, padding) in enumerate(ways)
        ),
        functional.grid_sample(x, functional.affine_grid(theta, [2, 3, 4, 5], False), align_corners=False),
        *(roi_align(x, boxes, (2, 3), 0.5, ratio, aligned) for ratio in (2, -1) for aligned in (False, True)),
        patches,
        functional.fold(patches * patches, x.shape[2:], (3, 2), (1, 2), 1, (2, 1)),
    )


@pytest.mark.slow_on_host
def test_sampling(device):
    boxes = torch.tensor(
        [[0, 1.2, 2.1, 9.3, 11], [1, -9, -5.1, 40, 30.3], [1, 3, 3, 3.4, 3.1], [0, 8, 8, 5, 5]]
    )
    values = [torch.randn(2, 3, 7, 9), torch.randn(2, 4, 5, 2), torch.randn(2, 2, 3)]
    assert_right_with_gradients(device, samplings, values, [boxes])


def test_roi_align_keeps_nan_and_infinities_to_their_bins(device):
    x = torch.randn(2, 3, 9, 11)
    x[0, 0, 1, 1], x[1, 1, 4, 5], x[1, 1, 4, 8], x[1, 2, 8, 10] = torch.nan, torch.inf, -torch.inf, torch.nan
    boxes = torch.tensor(
        [[0, 0.2, 0.1, 7.3, 6], [1, 0.2, 0.1, 10.6, 8.8], [1, 3.1, 2.2, 30.3, 7.1], [0, 20, 20, 25, 25]]
    )
    model, given = (
        OfParameters(lambda x, boxes: roi_align(x, boxes, (2, 3)), []),
        (x.to(device), boxes.to(device)),
    )
    actual = mpc.compile(model, given, precision="fp32", tune="off")(*given)
    torch.testing.assert_close(actual.cpu(), model(x, boxes), equal_nan=True)


@pytest.mark.slow_on_host
def test_roi_align_has_pytorch_s_gradients_beside_an_infinite_pixel(device):
    def pooled(x, boxes):
        x = x + torch.where(x == 7, torch.inf, 0)
        return [roi_align(x, boxes, size).clamp(max=5) for size in (2, 3)]

    x = torch.randn(1, 2, 9, 11)
    x[0, 0, 4, 5] = 7
    assert_right_with_gradients(device, pooled, [x], [torch.tensor([[0, 0.2, 0.1, 9.6, 7.8]])])


def transforms(x, window):
    like = {"dtype": x.dtype, "device": x.device}
    spectra = torch.stft(x, 64, 16, 48, window, normalized=True, return_complex=True)
    return (
        spectra.abs() ** 2,
        torch.istft(spectra * spectra.abs().sigmoid(), 64, 16, 48, window, length=1000),
        torch.view_as_real(fft.rfft(x)),  # 1042 is twice a prime
        fft.irfft(fft.rfft(x, 1024, norm="ortho") * fft.rfft(window, 1024)),
        torch.istft(
            spectra.abs() * torch.exp(1j * spectra.real), 64, 16, window=torch.hamming_window(64, **like)
        ),
        x[:, :9] * fft.fftfreq(9, 0.5, **like) * torch.blackman_window(9, False, **like),
        fft.fft2(x[:, :40]).real,
        torch.view_as_real(fft.ifftn(x[:, :9], norm="forward")),
    )


@pytest.mark.slow_on_host
def test_fourier_transforms(device):
    assert_right_with_gradients(device, transforms, [torch.randn(2, 1042)], [torch.hann_window(48)])


@pytest.mark.parametrize(("rows", "groups"), [(3, 20), (700, 4)])
def test_groups_of_any_sizes(mpc, target, rows, groups):
    x, weights = torch.randn(rows, 256), torch.randn(groups, 256, 256) / 16
    text = f"input x: f32[{rows}, 256]; input w: f32[{groups}, 256, 256]; input ends: i64[{groups}]"
    plan = mpc.compile(f"{text}; output y = grouped_mm(x, w, ends)", target=target, precision="fp32")
    for owners in (torch.randint(groups, (rows,)).sort()[0], torch.full((rows,), groups - 2)):
        ends = owners.bincount(minlength=groups).cumsum(0)
        y = mpc.run(plan, {"x": x, "w": weights, "ends": ends})["y"]
        assert_same(torch.from_numpy(y), (x @ weights)[owners, torch.arange(rows)])
