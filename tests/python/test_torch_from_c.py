"""A C program trains the plan of a module's step."""

import copy
import re
import subprocess

import numpy as np
import pytest
import torch
from torch import nn

import mpc
from harness import BINARY, ROOT, assert_close

pytestmark = [pytest.mark.large, pytest.mark.usefixtures("package", "training")]

ROWS, FEATURES, CLASSES, STEPS = 32, 16, 4, 300  # as in examples/train.c


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(FEATURES, 8), nn.Linear(8, CLASSES)

    def forward(self, x):
        return self.head(self.body(x).tanh())


def batches():
    state, values = 1, []
    for _ in range(STEPS * ROWS * FEATURES):
        state = (state * 1664525 + 1013904223) % 2**32
        values.append((state >> 16) / 32768 - 1)
    return [(x, x[:, :CLASSES].argmax(1)) for x in torch.tensor(values).view(STEPS, ROWS, FEATURES)]


def test_the_example_trains_a_module_as_pytorch_does(tmp_path):
    library, program, plan = (
        BINARY.parent / "python/libmpchost.so",
        tmp_path / "train",
        tmp_path / "step.plan",
    )
    source = [ROOT / "examples/train.c", f"-I{ROOT / 'runtime/include'}"]
    subprocess.run(["cc", *source, library, f"-Wl,-rpath,{library.parent}", "-o", program], check=True)
    model, data = Classifier(), batches()
    ours = copy.deepcopy(model)
    options = {"loss": nn.CrossEntropyLoss(), "target": "host", "precision": "fp32", "output": plan}
    mpc.compile(ours, data[0], optimizer=torch.optim.SGD(ours.parameters(), 0.02, momentum=0.9), **options)
    printed = subprocess.check_output([program, plan], text=True)

    optimizer = torch.optim.SGD(model.parameters(), 0.02, momentum=0.9)
    for step, (x, target) in enumerate(data):
        optimizer.param_groups[0]["lr"] = 0.02 * (STEPS - step) / STEPS
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), target).backward()
        optimizer.step()
    bias = np.array(re.findall(r"head\.bias (.*)", printed)[0].split(), np.float32)
    assert_close(bias, model.head.bias.detach().numpy(), "fp32")
