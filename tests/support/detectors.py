"""Small detectors, most in the style of YOLO, with the steps that turn their heads into final boxes."""

import torch
from torch import nn
from torchvision.models import detection
from torchvision.ops import MultiScaleRoIAlign, batched_nms, nms

CLASSES, BINS = 6, 8


def unit(inputs, outputs, size=3, stride=1):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, size // 2), nn.BatchNorm2d(outputs), nn.SiLU()
    )


class Heads(nn.Module):
    """Gives [batch, boxes, 4 + CLASSES]: corners in pixels, and a score for each class."""

    def __init__(self, width):
        super().__init__()
        self.stem = nn.Sequential(
            unit(3, width, 3, 2), unit(width, width, 3, 2), unit(width, 2 * width, 3, 2)
        )
        self.down, self.join = unit(2 * width, 2 * width, 3, 2), unit(4 * width, 2 * width, 1)
        self.heads = nn.ModuleList(nn.Conv2d(2 * width, 4 * BINS + CLASSES, 1) for _ in range(2))
        for part in self.modules():
            if isinstance(part, nn.Conv2d):
                nn.init.normal_(part.weight, 0, 1.8 * part.weight[0].numel() ** -0.5)

    def forward(self, x):
        fine = self.stem(x)
        coarse = self.down(fine)
        fine = self.join(torch.cat([fine, nn.functional.interpolate(coarse, scale_factor=2.0)], 1))
        rows = []
        for head, features, stride in zip(self.heads, (fine, coarse), (8, 16), strict=True):
            sides, scores = head(features).flatten(2).transpose(1, 2).split([4 * BINS, CLASSES], -1)
            reach = sides.unflatten(-1, (4, BINS)).softmax(-1) @ torch.arange(BINS, device=x.device).float()
            down, across = (torch.arange(size, device=x.device) + 0.5 for size in features.shape[2:])
            centres = torch.stack(torch.meshgrid(across, down, indexing="xy"), -1).reshape(-1, 2)
            corners = torch.cat([centres - reach[..., :2], centres + reach[..., 2:]], -1) * stride
            rows.append(torch.cat([corners, (scores - 2).sigmoid()], -1))
        return torch.cat(rows, 1)


def filtered(rows):
    """The best class of each confident box, with the classes kept apart by an offset."""
    confidence, classes = rows[:, 4:].max(1)
    keep = confidence > 0.4
    boxes, confidence, classes = rows[:, :4][keep], confidence[keep], classes[keep].float()
    best = nms(boxes + classes[:, None] * 4096, confidence, 0.45)[:100]
    return torch.cat([boxes, confidence[:, None], classes[:, None]], 1)[best]


def padded(rows):
    """The same in a fixed shape."""
    found = filtered(rows)
    return nn.functional.pad(found, (0, 0, 0, 100 - found.shape[0]))


def every_class(rows):
    """A box may be found in several classes."""
    box, classes = torch.where(rows[:, 4:] > 0.4)
    boxes, scores = rows[box, :4], rows[box, 4 + classes]
    best = batched_nms(boxes, scores, classes, 0.5)[:50]
    return torch.cat([boxes[best].clamp(min=0), scores[best, None], classes[best, None].float()], 1)


ENDINGS = {"filtered": filtered, "padded": padded, "every_class": every_class}


class TwoStages(nn.Module):
    """torchvision's Faster R-CNN on a small pyramid. It gives the boxes."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        body = nn.Sequential(nn.Conv2d(3, 8, 3, 4, 1), nn.Conv2d(8, 8, 3, 2, 1))
        self.model = detection.FasterRCNN(
            detection.backbone_utils.BackboneWithFPN(body, {"0": "0", "1": "1"}, [8, 8], 8),
            num_classes=3,
            min_size=256,
            rpn_anchor_generator=detection.anchor_utils.AnchorGenerator(
                [(32,), (128,), (200,)], [(1.0,)] * 3
            ),
            box_roi_pool=MultiScaleRoIAlign(["0", "1"], 3, 2),
            rpn_pre_nms_top_n_test=40,
            rpn_post_nms_top_n_test=30,
            box_detections_per_img=10,
        )
        self.eval()

    def forward(self, x):
        return self.model([x[0]])[0]["boxes"]


class Detector(nn.Module):
    def __init__(self, ending, width=8):
        super().__init__()
        torch.manual_seed(0)
        self.heads, self.ending = Heads(width), ENDINGS[ending]
        self.eval()

    def forward(self, x):
        return self.ending(self.heads(x)[0])
