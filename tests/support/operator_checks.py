"""Runs the cases of one operator through the importer, as one model, and compares with PyTorch."""

import re
from dataclasses import dataclass, field

import numpy as np
import torch

from mpc import Error
from mpc._importer import identifier, translate
from operator_samples import Case
from peer.accuracy import TOLERANCE
from steps import KEEP_GRADIENTS, train


@dataclass
class Outcome:
    passed: int = 0
    refusals: list[Error] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)


def filled(tensors):
    return [x for x in tensors if x.numel()]


def translated(cases: list[Case]):
    def together(*tensors):
        inputs = iter(tensors)
        pairs = [pair for case in cases for pair in zip(case(inputs), case.results, strict=True)]
        return [tensors[-1] + 1, *(y for y, expected in pairs if expected.numel())]

    # The last input makes a model of cases that have none.
    inputs = (*(x.clone() for case in cases for x in case.inputs), torch.ones(1))
    return translate(together, inputs, training=True, writes=True)


def difference(actual, expected):
    """Element by element, since a special value or a small one is lost in a norm."""
    expected = (expected.double() if expected.is_floating_point() else expected).numpy(force=True)
    if actual.shape != expected.shape:
        return f"has the shape {actual.shape}, not {expected.shape}"
    if expected.dtype.kind != "f":
        wrong = actual != expected
    else:
        finite = np.abs(expected[np.isfinite(expected)])
        floor = 1e-5 * max(1, np.median(finite) if finite.size else 0)
        wrong = ~np.isclose(actual, expected, TOLERANCE["fp32"], floor, equal_nan=True)
    if not wrong.any():
        return None
    return f"is {actual[wrong][:4]}, not {expected[wrong][:4]}, at {np.flatnonzero(wrong)[:4]}"


def value_faults(mpc, cases, model, arrays, options):
    found, names = (
        mpc.run(model.text, arrays, weights=model.weights or None, **options),
        iter(list(model.outputs)[1:]),
    )
    for case in cases:
        for number, wanted in enumerate(case.results):
            if not wanted.numel():
                continue
            actual = found[next(names)]
            if actual.dtype.kind == "f" and wanted.is_floating_point():
                # NumPy lacks BF16, so mpc writes it as FP32.
                stored = torch.float32 if wanted.dtype == torch.bfloat16 else wanted.dtype
                same_type = "reference" in options or actual.dtype.itemsize == stored.itemsize
                actual = torch.from_numpy(actual).to(wanted.dtype).double().numpy()
            else:
                same_type = str(wanted.dtype) == f"torch.{actual.dtype}"
            if not same_type:
                yield f"{case}: result {number} is not {wanted.dtype}"
            elif (fault := difference(actual, wanted)) and difference(
                actual, case.in_float64.results[number]
            ):
                yield f"{case}: result {number} {fault}"


def gradient_faults(mpc, cases, model, arrays, options):
    """The inputs become weights, which one step replaces with their gradients."""
    inputs, outputs = iter(model.inputs), iter(list(model.outputs)[1:])
    text, weights, terms, expected = model.text, dict(model.weights), [], {}
    for case in cases:
        for number, x in enumerate(case.inputs):
            if x.numel() and (name := next(inputs)) and number in case.gradients:
                variable = identifier(name)
                declaration = f"{variable} = weight('{name}', {list(x.shape)})"
                text = re.sub(rf"^input {variable}:.*", declaration, text, count=1, flags=re.M)
                weights[name], expected[name] = x, (case, number)
                terms.append(f"0 * sum({variable})")  # or else one without a gradient would keep its value
        for number, y in enumerate(case.results):
            if y.numel() and (name := next(outputs)) and number in case.slopes:
                weights[f"slope.{name}"] = case.slopes[number]
                whole = f"uncounted({identifier(name)})[..., {', '.join(f':{size}' for size in y.shape)}]"
                terms.append(
                    f"sum({whole if y.dim() else identifier(name)} * buffer('slope.{name}', {list(y.shape)}))"
                )
    if not expected:
        return
    text += KEEP_GRADIENTS.replace("train {", f"train {{ loss = sum([{', '.join(terms)}]);")
    arrays = {name: array for name, array in arrays.items() if name not in expected}
    found = train(mpc, text, arrays, 1, weights=weights, **options).weights
    for name, (case, number) in expected.items():
        fault = difference(found[name], case.gradients[number])
        if fault and difference(found[name], case.in_float64.gradients.get(number, case.gradients[number])):
            yield f"{case}: the gradient of input {number} {fault}"


def check(mpc, cases: list[Case], options, outcome: Outcome | None = None) -> Outcome:
    """Cases that are refused, or on which mpc stops, are found by halving."""
    outcome = outcome or Outcome()
    if not cases:
        return outcome
    try:
        model = translated(cases)
        arrays = {name: x.contiguous().numpy() for name, x in zip(model.inputs, examples(cases), strict=True)}
        faults = [*value_faults(mpc, cases, model, arrays, options)]
        faults += gradient_faults(mpc, cases, model, arrays, options)
    except Exception as error:
        if len(cases) > 1:
            for half in (cases[: len(cases) // 2], cases[len(cases) // 2 :]):
                check(mpc, half, options, outcome)
        elif isinstance(error, Error):
            outcome.refusals.append(error)
        else:
            outcome.faults.append(f"{cases[0]}: {type(error).__name__}: {str(error)[-400:]}")
        return outcome
    outcome.faults += faults
    outcome.passed += len(cases)
    return outcome


def examples(cases):
    return [*filled(x for case in cases for x in case.inputs), torch.ones(1)]
