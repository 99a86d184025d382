"""--kv-cache: an ONNX model's past and present as state."""

import numpy as np
import onnx
import onnxruntime
import pytest

import mpc as package_api
from harness import assert_close
from pretrained import folder_of

pytestmark = pytest.mark.usefixtures("package")

# Attention with positions, a mask that is looked up as transformers does it, and a sum of fixed size.
DECODER = """
<ir_version: 8, opset_import: ["": 17]>
decoder (float[batch, seq, 4] x, int64[batch, total] mask, float[batch, past, 4] "past.k",
         float[batch, 1, 4] past_sum)
    => (float[batch, seq, 4] y, float[batch, total, 4] "present.k", float[batch, 1, 4] present_sum)
    <int64[1] axis = {1}, int64 one = {1}, int64 zero = {0}, float hidden = {-1e9}, int64[1] last = {-1},
     int64[2, 1] row_numbers = {0, 1}> {
  past_shape = Shape("past.k")
  start = Gather(past_shape, one)
  shape = Shape(x)
  count = Gather(shape, one)
  end = Add(start, count)
  positions = Range(start, end, one)
  column = Unsqueeze(positions, last)
  angles = Cast<to = 1>(column)
  waves = Sin(angles)
  k = Add(x, waves)
  "present.k" = Concat<axis = 1>("past.k", k)
  keys = Transpose<perm = [0, 2, 1]>("present.k")
  scores = MatMul(x, keys)
  slots = Range(zero, end, one)
  causal = LessOrEqual(slots, column)
  bits = Cast<to = 9>(mask)
  flat = Flatten<axis = 2>(bits)
  mask_shape = Shape(mask)
  columns = Gather(mask_shape, one)
  firsts = Mul(row_numbers, columns)
  places = Add(firsts, slots)
  found = Gather(flat, places)
  line = Reshape(found, last)
  places_shape = Shape(places)
  kept = Reshape(line, places_shape)
  rows = Unsqueeze(kept, axis)
  seen = And(causal, rows)
  masked = Where(seen, scores, hidden)
  chances = Softmax(masked)
  mixed = MatMul(chances, "present.k")
  added = ReduceSum(x, axis)
  present_sum = Add(past_sum, added)
  y = Add(mixed, present_sum)
}"""


def test_past_and_present_become_state(mpc, target, rng):
    path = mpc.path(".onnx")
    onnx.save(onnx.parser.parse_model(DECODER), path)
    plan = package_api.load(mpc.compile(path, kv_cache=8, set={"batch": 2, "seq": "1,3"}, target=target))
    assert [info.name for info in (*plan.inputs, *plan.outputs)] == ["x", "mask", "y"]
    session = onnxruntime.InferenceSession(path)
    keys, total, mask = (
        np.zeros((2, 0, 4), np.float32),
        np.zeros((2, 1, 4), np.float32),
        np.ones((2, 8), np.int64),
    )
    mask[1, 1] = 0
    for count in [3, 1, 3, 1]:
        x = rng.standard_normal((2, count, 4), np.float32)
        given = {"x": x, "mask": mask[:, : keys.shape[1] + count], "past.k": keys, "past_sum": total}
        y, keys, total = session.run(None, given)
        assert_close(plan(x, mask), y, "auto")
    with pytest.raises(package_api.Error, match="the cache is full: it holds 8 tokens"):
        plan(x, mask)
    assert_close(plan.read_state("past.k"), keys, "auto")
    assert_close(plan.read_state("past_sum"), total, "auto")
    assert plan.read_state("length") == 8
    given = {"batch": 2, "seq": 1, "past": 3, "total": 4}
    assert "leave the length of the past out" in mpc.error(
        "run", *mpc.arguments(path, kv_cache=8, set=given, target="host")
    )


@pytest.mark.slow_on_host
@pytest.mark.large
@pytest.mark.parametrize("precision", ["fp32", "auto"])
def test_whisper_decodes_with_its_cache(mpc, target, precision):
    import torch
    import transformers

    name = "onnx/decoder_model_merged.onnx"
    model = transformers.WhisperForConditionalGeneration.from_pretrained(folder_of("openai/whisper-tiny"))
    torch.manual_seed(0)
    with torch.no_grad():
        audio = model.model.encoder(0.5 * torch.randn(1, 80, 3000)).last_hidden_state
        ids = torch.tensor([[50258, 50259, 50359, 50363, 440, 1702, 6292, 21026, 16704, 670, 264, 14847]])
        expected = model(encoder_outputs=(audio,), decoder_input_ids=ids).logits.numpy()
    sizes = {"batch_size": 1, "decoder_sequence_length": 1}
    sizes |= {"encoder_sequence_length / 2": 1500, "encoder_sequence_length_out": 1500}
    arguments = mpc.arguments(
        folder_of("Xenova/whisper-tiny", [name]) / name,
        kv_cache=448,
        set=sizes,
        target=target,
        precision=precision,
    )
    path = mpc.path(".plan")
    mpc(*arguments, *mpc.inputs({"encoder_hidden_states": audio.numpy()}), "-o", path)
    plan = package_api.load(path)
    outputs = [plan.entries["prefill"](ids[:, :1].numpy(), audio.numpy())]
    outputs += [plan.entries["decode"](ids[:, at : at + 1].numpy()) for at in range(1, ids.shape[1])]
    for at, (each, *_) in enumerate(outputs):
        assert_close(each[:, 0], expected[:, at], precision, f"token {at}")
    assert plan.read_state("length") == ids.shape[1]
    assert plan.fallback_runs == 0
