"""PyTorch's side of a training workload."""

import copy
from collections.abc import Callable
from typing import Any

import torch
import torch._functorch.config
from torch import nn

from peer import losses, twins, workloads

DROPOUT_DRAWS = 8


def make_optimizer(model: str, module: nn.Module, **options: bool) -> torch.optim.Optimizer:
    """As the train block of models/MODEL.net, and AdamW for any other module."""
    parameters = module.parameters()
    if model in ("vit_base", "autoencoder"):
        return torch.optim.Adam(parameters, **options)
    if model == "xlmr_base" or model not in workloads.BUNDLED:
        return torch.optim.AdamW(parameters, **options)
    options.pop("capturable", None)  # SGD has no step count to keep on the device
    if model in twins.REGRESSIONS:
        return torch.optim.SGD(parameters, lr=1e-3, **options)
    return torch.optim.SGD(parameters, lr=1e-3, momentum=0.9, weight_decay=1e-5, **options)


def expected_losses(model: str, twin: twins.Twin, device: str) -> torch.Tensor:
    """The first steps in FP32, for each draw of the dropout masks. The twin's weights stay as they are."""
    twin.module.to(device)
    inputs = twins.converted(twin.inputs, device, torch.float32)
    has_dropout = any(isinstance(layer, nn.Dropout) and layer.p > 0 for layer in twin.module.modules())
    draws = torch.zeros(DROPOUT_DRAWS if has_dropout else 1, losses.STEPS, dtype=torch.float64)
    for draw in draws:
        module = copy.deepcopy(twin.module).train().requires_grad_()
        optimizer = make_optimizer(model, module)
        for step in range(losses.STEPS):
            optimizer.zero_grad()
            loss = twins.loss(module, inputs)
            loss.backward()
            optimizer.step()
            draw[step] = loss.item()
    return draws


def training_step(model: str, twin: twins.Twin, device: str, backend: Any) -> Callable[[], torch.Tensor]:
    # Otherwise the backward pass compiles at its first run, which is this process's turn on the GPU.
    torch._functorch.config.force_non_lazy_backward_lowering = True
    module = twins.place(twin.module, device, torch.float32).train().requires_grad_()
    inputs = twins.channels_last(twins.converted(twin.inputs, device, torch.float32))
    optimizer = make_optimizer(model, module, fused=True, capturable=device == "cuda")
    compiled = torch.compile(twins.loss, backend=backend, dynamic=False)
    if device == "cuda":
        # Autograd may remember the stream of the first step, and a capture cannot include the default one.
        torch.cuda.synchronize()
        torch.cuda.set_stream(torch.cuda.Stream())

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16, cache_enabled=False):
            loss = compiled(module, inputs)
        # On the calling thread, so that each attempt draws cuDNN's backward choices again too.
        with torch.autograd.set_multithreading_enabled(False):
            loss.backward()
        optimizer.step()
        return loss.detach()

    return step
