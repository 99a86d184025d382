"""What the tests of bench, explain and their reports share."""

import csv
import io

MODEL = """\
param batch = 4, width = 16
input x: f32[batch, 8]
hidden = x |> first: linear(width) |> tanh |> softmax  # a <b>comment</b> & more
output logits = hidden |> second: linear(8)
train {
  loss = mse(logits)
  optimizer = sgd(lr = 0.1)
}
"""
BRIEFLY = ["--seconds", "0.002", "--tune", "off"]


def bench(mpc, *arguments, status=0):
    return mpc("bench", *arguments, *BRIEFLY, status=status).stdout


def rows_of(text):
    return list(csv.DictReader(io.StringIO(text)))
