"""Recurrent layers."""

from collections.abc import Sequence
from typing import Any

from .._recurrences import recurrent, require
from .._rules import Call, aten, rule
from .._syntax import Expression, Value, net
from .layers import settings

_KINDS = {
    aten.lstm.input: "lstm",
    aten.gru.input: "gru",
    aten.rnn_tanh.input: "tanh",
    aten.rnn_relu.input: "relu",
}


@rule(recurrent)
def _recurrent(
    call: Call,
    kind: str,
    x: Value,
    lengths: Value | None,
    starts: Sequence[Value],
    weights: Sequence[Value],
    *options: Any,
) -> list[Expression]:
    biased, n_layers, dropout, training, bidirectional, *batch_first = options
    dropout = dropout if training and n_layers > 1 else 0
    if dropout:
        call.require_training()
    is_projected = len(weights) // (n_layers * (1 + bidirectional)) % 2
    keywords = settings(
        num_layers=(n_layers, 1),
        nonlinearity=(kind == "relu" and kind, False),
        bias=(biased, True),
        batch_first=(any(batch_first), False),
        dropout=(dropout, 0),
        bidirectional=(bidirectional, False),
        proj_size=(starts[0].shape[2] if is_projected else 0, 0),
    )
    keywords |= dict(zip(("h0", "c0"), starts, strict=False)) | (
        {} if lengths is None else {"lengths": lengths}
    )
    block = getattr(net, kind if kind in ("lstm", "gru") else "rnn")
    results = block(x, starts[-1].shape[2], **keywords, weights=weights)
    return [results[i] for i in range(1 + len(starts))]


@rule(*_KINDS)
def _layer(call: Call, x: Value, starts: Any, *rest: Any) -> list[Expression]:
    """As a program that was exported already has them."""
    return _recurrent(
        call, _KINDS[call.operator], x, None, [starts] if isinstance(starts, Value) else starts, *rest
    )


@rule(require)
def _require(call: Call, x: Value, condition: Value, message: str) -> Expression:
    return net.require(x, condition, message)
