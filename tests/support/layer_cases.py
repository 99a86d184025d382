"""Cases of every block of the prelude, each with its meaning in PyTorch."""

import math

import torch
from torch import nn
from torch.nn import functional as F  # noqa: N812

DTYPES = {torch.float32: "f32", torch.int64: "i64", torch.int32: "i32", torch.uint8: "u8", torch.bool: "bool"}


def make_inputs():
    torch.manual_seed(0)
    mask = torch.rand(2, 1, 5, 7) > 0.4
    mask[0, 0, 2] = False
    return {
        "x": 2 * torch.randn(2, 6, 9, 11),
        "line": torch.randn(2, 6, 13),
        "cube": torch.randn(1, 2, 5, 6, 7),
        "a": 3 * torch.randn(4, 6),
        "b": torch.randn(6),
        "n": torch.randint(-9, 10, (4, 6)),
        "small": torch.randint(0, 256, (6,), dtype=torch.uint8),
        "ids": torch.randint(0, 4, (2, 5)),
        "q": torch.randn(2, 4, 5, 8),
        "k": torch.randn(2, 4, 7, 8),
        "v": torch.randn(2, 4, 7, 16),
        "mask": mask,
        "tokens": torch.randn(2, 5, 16),
        "memory": torch.randn(2, 7, 16),
    }


class Attend(nn.MultiheadAttention):
    """Takes its arguments from a function of the inputs."""

    def __init__(self, arguments, **options):
        super().__init__(16, 4, batch_first=True, **options)
        self.arguments = arguments

    def forward(self, inputs):
        return super().forward(**self.arguments(inputs), need_weights=False)[0]


def same(*calls):
    """Cases whose text is also valid PyTorch, with the names of torch and torch.nn.functional."""
    return [(call, call.replace("true", "True").replace("false", "False")) for call in calls]


# A case is (an expression, its meaning): Python text, or a module, which is applied to the first name.
FAMILIES = {
    "convolutions": [
        ("x |> conv2d(4, 3)", nn.Conv2d(6, 4, 3)),
        (
            "x |> conv2d(4, [3, 2], [2, 3], [1, 2], bias = false)",
            nn.Conv2d(6, 4, (3, 2), (2, 3), (1, 2), bias=False),
        ),
        ("x |> conv2d(9, 3, padding = 2, dilation = 2, groups = 3)", nn.Conv2d(6, 9, 3, 1, 2, 2, 3)),
        ("x |> conv2d(12, 5, padding = 2, groups = 6)", nn.Conv2d(6, 12, 5, padding=2, groups=6)),
        ("x |> conv2d(4, [4, 2], padding = 'same')", nn.Conv2d(6, 4, (4, 2), padding="same")),
        ("x |> conv2d(4, 1, padding = 'valid')", nn.Conv2d(6, 4, 1, padding="valid")),
        *[
            (
                f"x |> conv2d(4, 3, 2, [1, 2], padding_mode = '{mode}')",
                nn.Conv2d(6, 4, 3, 2, (1, 2), padding_mode=mode),
            )
            for mode in ["reflect", "replicate", "circular"]
        ],
        ("line |> conv1d(4, 3, 2, 1, 2, groups = 2)", nn.Conv1d(6, 4, 3, 2, 1, 2, 2)),
        ("line |> conv1d(5, 4, padding = 'same')", nn.Conv1d(6, 5, 4, padding="same")),
        ("x |> conv_transpose2d(4, 3, 2, 1, 1)", nn.ConvTranspose2d(6, 4, 3, 2, 1, 1)),
        (
            "x |> conv_transpose2d(4, [2, 4], [3, 2], groups = 2)",
            nn.ConvTranspose2d(6, 4, (2, 4), (3, 2), groups=2),
        ),
        (
            "x |> conv_transpose2d(2, 3, 1, 1, 2, dilation = 3)",
            nn.ConvTranspose2d(6, 2, 3, 1, 1, 2, dilation=3),
        ),
        ("line |> conv_transpose1d(3, 4, 2, 1)", nn.ConvTranspose1d(6, 3, 4, 2, 1)),
        (
            "cube |> conv3d(4, [3, 2, 3], [2, 1, 2], 1, groups = 2)",
            nn.Conv3d(2, 4, (3, 2, 3), (2, 1, 2), 1, groups=2),
        ),
        (
            "cube |> conv3d(3, 2, padding = 'same', dilation = 3)",
            nn.Conv3d(2, 3, 2, padding="same", dilation=3),
        ),
        ("cube |> conv_transpose3d(4, 3, 2, 1, 1, 2)", nn.ConvTranspose3d(2, 4, 3, 2, 1, 1, 2)),
        ("x |> conv2d(2, [9, 2], weight = x[..., :2], bias = b[:2])", "conv2d(x, x[..., :2], b[:2])"),
    ],
    "linear": [
        ("x |> linear(5)", nn.Linear(11, 5)),
        ("b |> linear(3, bias = false)", nn.Linear(6, 3, bias=False)),
        ("ids |> embedding(4, 3, padding_idx = 1)", nn.Embedding(4, 3, padding_idx=1)),
        ("b |> linear(4, false, weight = a)", "linear(b, a)"),
        *same(
            "outer(b, a[0])",
            "one_hot(ids, 5)",
            "einsum('bhqd,bhkd->bqkh', q, k)",
            "einsum('ij,j,kj', a, b, a)",
        ),
        *same("einsum('...ii->...i', x[..., :9])"),
        *same("a @ b", "q @ transpose(k, -1, -2)", "matmul(q[0, 0], transpose(k, 2, 3))"),
    ],
    "losses": [
        ("huber(a, a * b, 'none', 1.5)", "huber_loss(a, a * b, 'none', 1.5)"),
        ("smooth_l1(a, a * b, beta = 2)", "smooth_l1_loss(a, a * b, beta=2)"),
        *same("kl_div(a, softmax(a * b, 1), reduction = 'batchmean')"),
        *same("kl_div(a, a * b / 9, reduction = 'none', log_target = true)"),
        ("kl_div(a, cast(n > 0, f32), 'sum')", "kl_div(a, (n > 0) * 1.0, reduction='sum')"),
        ("nll(q[..., 0], ids, dim = 1, ignore_index = 2)", "nll_loss(q[..., 0], ids, ignore_index=2)"),
        (
            "nll(tokens, ids, range(16), reduction = 'none')",
            "nll_loss(tokens.mT, ids, arange(16.0), reduction='none')",
        ),
        (
            "cross_entropy(q[..., 0], ids, [1, 2, 3, 4], label_smoothing = 0.1, dim = 1)",
            "cross_entropy(q[..., 0], ids, arange(1.0, 5), label_smoothing=0.1)",
        ),
        ("cross_entropy(x, softmax(x * x, 1), dim = 1)", "cross_entropy(x, softmax(x * x, 1))"),
    ],
    "norms": [
        ("x |> batch_norm", nn.BatchNorm2d(6)),
        ("a |> batch_norm(eps = 0.1, affine = false)", nn.BatchNorm1d(6, 0.1, affine=False)),
        ("line |> batch_norm(track_running_stats = false)", nn.BatchNorm1d(6, track_running_stats=False)),
        ("x |> instance_norm", nn.InstanceNorm2d(6)),
        ("line |> instance_norm(affine = true)", nn.InstanceNorm1d(6, affine=True)),
        ("x |> instance_norm(track_running_stats = true)", nn.InstanceNorm2d(6, track_running_stats=True)),
        ("x |> group_norm(3)", nn.GroupNorm(3, 6)),
        ("a |> group_norm(2, affine = false)", nn.GroupNorm(2, 6, affine=False)),
        ("x |> layer_norm", nn.LayerNorm(11)),
        ("x |> layer_norm([9, 11], 1e-3, bias = false)", nn.LayerNorm([9, 11], 1e-3, bias=False)),
        ("x |> layer_norm(11, elementwise_affine = false)", nn.LayerNorm(11, elementwise_affine=False)),
        ("x |> rms_norm", nn.RMSNorm(11, eps=torch.finfo(torch.float32).eps)),
        *same("normalize(x)", "normalize(a, p = 1, dim = 0)", "normalize(a, p = inf)"),
    ],
    "pooling": same(
        "max_pool2d(x, 2)",
        "max_pool2d(x, 3, 2, 1)",
        "max_pool2d(x, 2, 2, 1, ceil_mode = true)",
        "max_pool2d(x, [2, 3], [3, 2], dilation = 2, ceil_mode = true)",
        "max_pool2d(x, [10, 3], 3, ceil_mode = true)",
        "max_pool2d(line, 2)",
        "max_pool1d(line, 4, 3, 1, ceil_mode = true)",
        "max_pool3d(cube, 2)",
        "max_pool2d(x, 3, 2, 1, [1, 2], return_indices = true)[1]",
        "avg_pool2d(x, 2)",
        "avg_pool2d(x, 2, ceil_mode = true)",
        "avg_pool2d(x, 3, 2, 1)",
        "avg_pool2d(x, 3, 1, 1, count_include_pad = false)",
        "avg_pool2d(x, 4, 3, 1, ceil_mode = true)",
        "avg_pool2d(x, 4, 3, 1, ceil_mode = true, count_include_pad = false)",
        "avg_pool2d(x, 3, divisor_override = 2)",
        "avg_pool1d(line, 4, 2, 2, ceil_mode = true)",
        "avg_pool3d(cube, 3, 2, 1, count_include_pad = false)",
        "adaptive_avg_pool2d(x, 1)",
        "adaptive_avg_pool2d(x, [3, 1])",
        "adaptive_avg_pool2d(x, [4, 7])",
        "adaptive_avg_pool2d(x, [3, 16])",
        "adaptive_avg_pool1d(line, 5)",
        "adaptive_avg_pool3d(cube, 3)",
        "adaptive_max_pool2d(x, 1)",
        "adaptive_max_pool2d(x, [3, 4])",
        "adaptive_max_pool1d(line, 20)",
        "adaptive_max_pool3d(cube, 2)",
    ),
    "resampling": [
        *same(
            "pad(x, [1, 2])",
            "pad(x, [2, -1, 0, 3, 1, 0], value = -1.5)",
            "pad(x, [3, 1, 0, 2], 'reflect')",
            "pad(x, [3, -1, 1, 12], 'replicate')",
            "pad(line, [13, 2], 'circular')",
            "interpolate(x, scale_factor = 2)",
            "interpolate(x, [4, 15])",
            "interpolate(x, scale_factor = 1.7)",
            "interpolate(x, [4, 13], mode = 'nearest-exact')",
            "interpolate(x, scale_factor = 2, mode = 'bilinear')",
            "interpolate(x, scale_factor = [0.6, 1.3], mode = 'bilinear')",
            "interpolate(x, scale_factor = 1.05, mode = 'bilinear')",
            "interpolate(x, [1, 20], mode = 'bilinear', align_corners = true)",
            "interpolate(line, 5, mode = 'linear')",
            "interpolate(cube, 8, mode = 'trilinear')",
            "interpolate(x, 4, mode = 'area')",
            "interpolate(x, [5, 20], mode = 'bicubic')",
            "interpolate(x, [9, 4], mode = 'bicubic', align_corners = true)",
            "interpolate(x, scale_factor = [0.4, 1.5], mode = 'bicubic', antialias = true)",
            "interpolate(x, [4, 3], mode = 'bilinear', align_corners = true, antialias = true)",
            "pixel_shuffle(x[:, :4], 2)",
            "pixel_unshuffle(x[..., :9], 3)",
            "channel_shuffle(x, 2)",
        ),
        (
            "resize(tensor([[[0.0, 12]]]), 4, mode = 'linear', coordinates = 'asymmetric')",
            "tensor([[[0.0, 6, 12, 12]]])",
        ),
    ],
    "activations": [
        *same(
            *[
                f"{name}(a)"
                for name in [
                    "relu",
                    "relu6",
                    "sigmoid",
                    "tanh",
                    "gelu",
                    "silu",
                    "mish",
                    "elu",
                    "selu",
                    "softsign",
                    "glu",
                ]
            ],
            *[f"{name}(a)" for name in ["hardtanh", "hardsigmoid", "hardswish", "logsigmoid", "leaky_relu"]],
            "gelu(a, approximate = 'tanh')",
            "leaky_relu(a, 0.2)",
            "celu(a, 0.5)",
            "softplus(30 * a)",
            "softplus(a, 2, 3)",
            "softmax(x, 1)",
            "log_softmax(x, -1)",
        ),
        ("x |> prelu", nn.PReLU()),
        ("x |> prelu(6)", nn.PReLU(6)),
        ("a |> dropout(0.3) |> identity", "a"),
    ],
    "arithmetic": [
        *same(
            *[
                f"{name}(a)"
                for name in [
                    "abs",
                    "sign",
                    "floor",
                    "ceil",
                    "round",
                    "exp",
                    "expm1",
                    "sin",
                    "cos",
                    "erf",
                    "neg",
                    "square",
                ]
            ],
            *[f"{name}(abs(a))" for name in ["sqrt", "rsqrt", "log", "log1p", "reciprocal"]],
            *[
                f"a {operator} b"
                for operator in ["+", "-", "*", "/", "//", "%", "<", "<=", ">", ">=", "==", "!="]
            ],
            *[f"n {operator} -4" for operator in ["+", "*", "/", "//", "%", "<", ">=", "=="]],
            *[
                f"{name}(a, b)"
                for name in [
                    "add",
                    "sub",
                    "mul",
                    "div",
                    "maximum",
                    "minimum",
                    "fmod",
                    "remainder",
                    "floor_divide",
                ]
            ],
            *[f"bitwise_{name}(n, 6)" for name in ["and", "or", "xor"]],
            *[
                "1 - a",
                "7 // (2 * n + 1)",
                "a ** 2",
                "a ** 3",
                "n ** 5",
                "2 ** a",
                "pow(abs(a), 0.3)",
                "n * 0.5",
            ],
            *["n + a", "small + 100", "small / 255", "(a > 0) * b", "-n", "exp(n)"],
            *["clamp(a, -1, 2)", "clamp(n, max = 3)", "where(a > 0, a, b)", "where(n > 0, 1.5, 0)"],
            *["masked_fill(a, n > 0, -inf)", "isnan(log(a))", "isinf(1 / n)", "tril(a)", "triu(n, 2)"],
        ),
        ("a > 0 and not n > 0 or b > 1", "(a > 0) & ~(n > 0) | (b > 1)"),
        ("cast(a, i32)", "a.int()"),
        ("cast(n, bool)", "n.bool()"),
        ("a |> cast(bf16) |> cast(f32)", "a.bfloat16().double()"),
        ("small < 300", "small.long() < 300"),
    ],
    "reductions": [
        *same(
            *["sum(a)", "sum(x, [0, -1])", "sum(small)", "sum(a > 0, 1)", "prod(a, 0)", "mean(x, 2, true)"],
            *["amax(x, [1, 2])", "amin(n, 0, keepdim = true)", "any(n > 7, 1)", "all(n > -8, 0)"],
            *["var(x, 1)", "std(a, 0, correction = 0)", "logsumexp(100 * a, 1)", "cumsum(a, 1)"],
            *["cumsum(n > 0, 0)", "argmax(x, 1)", "argmin(n, -1, true)", "argmax(log(a), 0)"],
        ),
    ],
    "functions": same(
        *[f"{name}(a)" for name in ["tan", "atan", "sinh", "cosh", "asinh", "erfc"]],
        *["asin(a / 20)", "acos(a / 20)", "atanh(a / 20)", "acosh(2 + abs(a))", "signbit(a * 0)"],
        *["atan2(a, b)", "copysign(a, b)", "logaddexp(100 * a, b)", "floor_divide(a, b * 0) > 0"],
    ),
    "indexing": [
        *same(
            *[
                "gather(a, 1, ids)",
                "gather(a, -2, ids)",
                "scatter(a, 0, ids[:1], a[3:, 1:])",
                "scatter(n, 0, ids[:1], -n)",
            ],
            *[f"scatter_reduce(a, 1, ids, a[2:, 1:], '{reduce}')" for reduce in ["sum", "prod", "amax"]],
            *[
                f"scatter_reduce(a, 0, ids, a[2:, 1:], '{reduce}', include_self = false)"
                for reduce in ["mean", "amin"]
            ],
            *["scatter_reduce(n, 1, ids, n, 'mean')", "index_put(a, [ids, ids[0] - 4], b[1:], true)"],
            *["sort(a, 0)[0]", "topk(a, 2)[0]", "topk(reshape(x, [2, -1]), 3, 1, false)[0]"],
            *["topk(reshape(x, [-1]), 4)[1]", "cummax(a, 1)[0]", "cummin(n, 0)[1]", "cumprod(a, 1)"],
            "logcumsumexp(30 * a, 1)",
        ),
        ("sort(n, 1, true)[1]", "n.sort(dim=1, descending=True, stable=True)[1]"),
        ("sort(log(a))[1]", "a.log().sort(stable=True)[1]"),
        ("topk(log(reshape(x, -1)), 3)[1]", "x.log().flatten().sort(descending=True, stable=True)[1][:3]"),
        ("index(x, [none, ids, -ids])", "x[:, ids, -ids]"),
        ("index(x, [none, ids, none, ids[0]])", "x[:, ids, :, ids[0]]"),
        (
            "index_put(x, [none, tensor([4, -1]), none, tensor([0, 7])], x[:, :2, :, 5])",
            "ops.aten.index_put(x, [None, tensor([4, -1]), None, tensor([0, 7])], x[:, :2, :, 5])",
        ),
    ],
    "shapes": [
        *same(
            *["reshape(x, [3, -1])", "permute(x, [0, 2, -1, 1])", "transpose(x, 1, 3)", "flatten(x, 1, 2)"],
            *["unflatten(x, 1, [2, -1])", "unsqueeze(a, -1)", "squeeze(cube)", "squeeze(cube, 1)"],
            *["flip(x, [1, 3])", "roll(x, [2, -3], [2, 3])", "narrow(x, 2, -4, 3)", "cat([a, n, a], 1)"],
            *["stack([a, a * a], -1)", "split(x, 4, 1)[1]", "split(x, [2, 7], 2)[1]", "chunk(x, 4, 3)[3]"],
            *["unbind(a, 1)[2]", "repeat_interleave(a, 3, 0)", "index_select(a, 1, ids[0])"],
            *["x[1, 2:5, ..., ::3]", "x[-1, -100:100, -3:]", "a[ids]", "a[:, ids]", "a[1, 2]"],
            *["a[:9223372036854775807]", "tensor([[1, 2], [3, 4]])", "tensor([true, false])"],
            *["arange(2, 11, 3)", "arange(0, 1, 0.25)", "full([2, 3], 7)", "zeros([2]) + ones([3, 1])"],
        ),
        ("x |> flatten", "x.flatten(1)"),
        ("a[::-2, none, 4:0:-1]", "a.flip(0)[::2, None, 1:5].flip(2)"),
        ("b |> expand(2, 3, -1)", "b.expand(2, 3, -1)"),
        ("a |> repeat(2, 1, 3)", "a.repeat(2, 1, 3)"),
    ],
    "attention": [
        *same(
            "scaled_dot_product_attention(q, k, v)",
            "scaled_dot_product_attention(q, k, v, is_causal = true, scale = 0.5)",
            "scaled_dot_product_attention(q, k, v, mask)",
            "scaled_dot_product_attention(q, k, v, mask[:, :, :1])",
            "scaled_dot_product_attention(q, k, v, x[0, 0, :5, :7])",
            "scaled_dot_product_attention(q[0], k[0], v[0])",
            "scaled_dot_product_attention(q, k[:, :2], v[:, :2], enable_gqa = true)",
            "scaled_dot_product_attention(q, k[:1, :1], v[:1, :1])",
        ),
        ("attention(q, k, v, mask, is_causal = true)", "scaled_dot_product_attention(q, k, v, tril(mask))"),
        ("tokens |> split_heads(2)", "tokens.view(2, 5, 2, 8).transpose(1, 2)"),
        ("q |> merge_heads", "q.transpose(1, 2).flatten(2)"),
        (
            "multihead_attention(tokens, 4)",
            Attend(lambda inputs: dict.fromkeys(["query", "key", "value"], inputs["tokens"])),
        ),
        (
            "multihead_attention(tokens, 4, memory, key_padding_mask = mask[:, 0, 0], bias = false)",
            Attend(
                lambda inputs: {
                    "query": inputs["tokens"],
                    "key": inputs["memory"],
                    "value": inputs["memory"],
                    "key_padding_mask": inputs["mask"][:, 0, 0],
                },
                bias=False,
            ),
        ),
    ],
}


def randomize(module):
    for key, value in module.state_dict().items():
        if key == "running_var":
            value.uniform_(0.5, 2)
        elif value.is_floating_point():
            value.copy_(0.3 * torch.randn(value.shape))


def expected_value(expression, meaning, inputs):
    if isinstance(meaning, nn.Module):
        return meaning.double().eval()(
            inputs if isinstance(meaning, Attend) else inputs[expression.split()[0]]
        )
    torch.set_default_dtype(torch.float64)
    try:
        return eval(meaning, vars(torch) | vars(F) | {"inf": math.inf}, inputs)
    finally:
        torch.set_default_dtype(torch.float32)
