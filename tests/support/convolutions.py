"""Models of many convolutions whose operands are small whole numbers, so that every precision gives the exact
result and one misplaced product shows."""

from dataclasses import dataclass

import numpy as np

from steps import KEEP_GRADIENTS, run_training


@dataclass
class Conv:
    shape: list  # of the input
    filters: int
    kernel: list
    groups: int
    options: str = ""
    transposed: bool = False

    @property
    def weight_shape(self):
        if self.transposed:
            return [self.shape[1], self.filters // self.groups, *self.kernel]
        return [self.filters, self.shape[1] // self.groups, *self.kernel]

    def call(self, x, weight):
        name = f"conv{'_transpose' * self.transposed}{len(self.kernel)}d"
        options = f"groups = {self.groups}, bias = false, weight = {weight}" + (
            self.options and f", {self.options}"
        )
        return f"{name}({x}, {self.filters}, {self.kernel}, {options})"


def whole_numbers(rng, shape):
    return rng.integers(-1, 2, shape).astype(np.float32)


def forward_model(convs, rng, outputs=("{y}",)):
    """The text, inputs and weights. `outputs` are expressions of the result {y} and the input {x}."""
    lines, inputs, weights = [], {}, {}
    for i, conv in enumerate(convs):
        inputs[f"x{i}"], weights[f"w{i}"] = (
            whole_numbers(rng, conv.shape),
            whole_numbers(rng, conv.weight_shape),
        )
        call = conv.call(f"x{i}", f"weight('w{i}', {conv.weight_shape})")
        lines += [f"input x{i}: f32{conv.shape}", f"c{i} = {call}"]
        lines += [f"output y{i}_{j} = {each.format(y=f'c{i}', x=f'x{i}')}" for j, each in enumerate(outputs)]
    return "\n".join(lines), inputs, weights


def assert_exact_forward(mpc, convs, rng, **options):
    model, inputs, weights = forward_model(convs, rng)
    actual, expected = (
        mpc.run(model, inputs, weights=weights, **options),
        mpc.reference(model, inputs, weights=weights),
    )
    for i, conv in enumerate(convs):
        np.testing.assert_array_equal(actual[f"y{i}_0"], expected[f"y{i}_0"], err_msg=str(conv))


def gradient_model(convs, rng):
    """The text and weights of a step that leaves the gradients in place of each input and filter."""
    lines, weights = ["input one: f32[1]", "total = 0"], {}
    for i, conv in enumerate(convs):
        weights[f"x{i}"], weights[f"w{i}"] = (
            whole_numbers(rng, conv.shape),
            whole_numbers(rng, conv.weight_shape),
        )
        call = conv.call(f"weight('x{i}', {conv.shape})", f"weight('w{i}', {conv.weight_shape})")
        lines += [
            f"y = {call}",
            "slope = reshape(arange(reshape(y, -1).shape[0]) * 7919 % 10007 % 3 - 1, y.shape)",
        ]
        lines.append("total = total + sum(y * slope)")
    return "\n".join([*lines, "output loss = total * sum(one)", KEEP_GRADIENTS]), weights


def assert_exact_gradients(mpc, convs, rng, **options):
    model, weights = gradient_model(convs, rng)
    actual, expected = (
        run_training(mpc, model, {"one": np.ones(1, np.float32)}, weights=weights, steps=1, **each).weights
        for each in (options, {"reference": True})
    )
    assert any(gradient.any() for gradient in expected.values())
    for name, gradient in expected.items():
        np.testing.assert_array_equal(actual[name], gradient, err_msg=f"{name} of {convs[int(name[1:])]}")
