"""A module, its loss and its optimizer as one .net model of a whole training step."""

from collections.abc import Mapping
from typing import Any

from ._importer import Translation, identifier, translate
from ._losses import Loss
from ._native import Error
from ._optimizers import Optimizer

_OPTIMIZER_BLOCK = "torch_optimizer"


def translate_step(
    module: Any, inputs: Any, given: Mapping[str, Any], shapes: Mapping[str, Any]
) -> tuple[Translation, dict[str, Any], Optimizer | None]:
    """`given` are the options of mpc.compile, and `shapes` the importer's that make sizes params.

    Also returns the options that are left for the compiler, and the optimizer.
    """
    options: dict[str, Any] = {**given, "train": True}
    if options.get("optimizer") is None:
        raise Error("training a module needs optimizer=: a torch.optim one, or text such as 'sgd(lr=0.1)'")
    loss, frozen = Loss(module, inputs, options.get("loss")), None
    parameters = dict(module.named_parameters())
    if not isinstance(options["optimizer"], str):
        trained = Optimizer.parameters_of(options["optimizer"], module)
        frozen = [name for name, parameter in parameters.items() if parameter not in trained]

    recipe, optimizer, evaluates = [], None, bool(options.get("evaluate"))
    how: dict[str, Any] = {"training": True, "evaluation": evaluates, "frozen": frozen, **shapes}
    how["dynamic_shapes"] = loss.dynamic_shapes(shapes["dynamic_shapes"])
    if isinstance(options.get("loss"), str):
        step = translate(module, loss.module_inputs, **how)
        step.inputs |= {} if loss.target is None else {"target": loss.target}
    else:
        step = translate(
            module, loss.inputs, **how, call=loss.as_call(evaluates or bool(options.get("outputs")))
        )
        recipe.append(f"loss = {identifier(next(iter(step.outputs)))}")
        options["loss"] = None
    if frozen is not None:
        optimizer = Optimizer(
            options.pop("optimizer"), {weight: name for name, weight in step.weights.items()}
        )
        step.text += "\n" + optimizer.text(_OPTIMIZER_BLOCK)
        step.weights |= optimizer.first_states()
        recipe.append(f"optimizer = {_OPTIMIZER_BLOCK}()")
    step.text += "".join(["\ntrain {\n", *(f"  {line}\n" for line in recipe), "}\n"])
    return step, options, optimizer
