"""A module's plan for ranges of sizes gives PyTorch's results at each of them."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.export import Dim

import mpc
from torch_checks import assert_same

pytestmark = [pytest.mark.large, pytest.mark.usefixtures("package", "training")]

STRICT = {"precision": "fp32", "tune": "off"}
BATCH, SEQ = Dim("batch", min=1, max=5), Dim("seq", min=1, max=20)
SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}


class Pooled(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places, self.head = nn.Embedding(9, 4), nn.Embedding(20, 4), nn.Linear(4, 3)

    def forward(self, ids):
        x = self.words(ids) + self.places(torch.arange(ids.shape[1], device=ids.device))
        return self.head(x.softmax(1)[:, -1] + x.mean(1))


def test_one_plan_takes_its_ranges_and_no_more(device):
    model, ids = Pooled().to(device), torch.randint(9, (5, 21), device=device)
    plan = mpc.compile(model, ids[:1, :4], dynamic_shapes={"ids": (BATCH, SEQ)}, **STRICT)
    for batch, seq in [(1, 1), (5, 20), (2, 7), (1, 13), (4, 1)]:
        assert_same(plan(ids[:batch, :seq]), model(ids[:batch, :seq]).detach())
    with pytest.raises(mpc.Error, match="20"):
        plan(ids)


def test_a_file_takes_no_dynamic_shapes():
    with pytest.raises(TypeError, match="set="):
        mpc.compile("model.net", dynamic_shapes=[[SEQ]])


@pytest.mark.slow
def test_set_chooses_among_the_sizes():
    model, ids = Pooled(), torch.randint(9, (2, 8))
    plan = mpc.compile(model, ids, dynamic_shapes=[{1: SEQ}], set={"seq": [3, 8]}, **STRICT)
    assert_same(plan(ids[:, :3]), model(ids[:, :3]).detach())
    with pytest.raises(mpc.Error, match="expected"):
        plan(ids[:, :4])


@pytest.mark.slow
@pytest.mark.parametrize("loss", [nn.functional.cross_entropy, "cross_entropy"])
def test_training_steps(device, loss):
    ours, ids = Pooled().to(device), torch.randint(9, (5, 20), device=device)
    theirs, labels = copy.deepcopy(ours), ids[:, 0] % 3
    optimizers = [torch.optim.SGD(each.parameters(), 0.5, momentum=0.5) for each in (ours, theirs)]
    how = {"dynamic_shapes": [(BATCH, SEQ)], "optimizer": optimizers[0], "loss": loss}
    plan = mpc.compile(ours, (ids[:2, :4], labels[:2]), **how, **STRICT)
    for batch, seq in [(3, 7), (5, 20), (1, 2), (2, 1)]:
        expected = nn.functional.cross_entropy(theirs(ids[:batch, :seq]), labels[:batch])
        optimizers[1].zero_grad()
        expected.backward()
        optimizers[1].step()
        assert plan.step(ids[:batch, :seq], labels[:batch]) == pytest.approx(expected.item(), 1e-4)
    for name, weight in plan.state_dict().items():
        assert_same(torch.from_numpy(weight), theirs.state_dict()[name].cpu())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Bert", "Llama", "GPT2"])
def test_transformers(device, name):
    import transformers

    config = getattr(transformers, f"{name}Config")(vocab_size=9, use_cache=False, **SIZES)
    model, draw = getattr(transformers, f"{name}Model")(config).eval().to(device), random.Random(0)

    def inputs(batch, seq):
        lengths = torch.randint(1, seq + 1, (batch, 1), device=device)
        mask = (torch.arange(seq, device=device) < lengths).long()
        return {"input_ids": torch.randint(9, (batch, seq), device=device), "attention_mask": mask}

    example = inputs(2, 6)
    plan = mpc.compile(model, example, dynamic_shapes=dict.fromkeys(example, (BATCH, SEQ)), **STRICT)
    for shape in [(1, 1), (5, 20), *((draw.randint(1, 5), draw.randint(1, 20)) for _ in range(6))]:
        given = inputs(*shape)
        outputs = plan(**given)
        assert_same(outputs[0] if name == "Bert" else outputs, model(**given).last_hidden_state.detach())


@pytest.mark.slow
def test_a_resnet_with_any_batch_and_image_size(device):
    from torchvision.models import resnet

    model = resnet.ResNet(resnet.BasicBlock, [1] * 4, num_classes=3).eval().to(device)
    shapes = [{0: Dim("batch", max=3), 2: Dim("height", min=32, max=48), 3: Dim("width", min=33, max=40)}]
    plan = mpc.compile(model, torch.randn(2, 3, 40, 36, device=device), dynamic_shapes=shapes, **STRICT)
    for batch, height, width in [(1, 32, 33), (3, 48, 40), (2, 37, 34)]:
        x = torch.randn(batch, 3, height, width, device=device)
        assert_same(plan(x), model(x).detach())


@pytest.mark.slow
def test_a_vision_transformer_with_any_batch(device):
    from timm.models import VisionTransformer

    model = VisionTransformer(16, 8, num_classes=3, embed_dim=16, depth=1, num_heads=2).eval().to(device)
    x = torch.randn(5, 3, 16, 16, device=device)
    plan = mpc.compile(model, x[:2], dynamic_shapes=[{0: BATCH}], **STRICT)
    for batch in (1, 3, 5):
        assert_same(plan(x[:batch]), model(x[:batch]).detach())
