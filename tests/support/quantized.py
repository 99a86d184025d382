"""Random operands for quantised models, and ONNX's own answer for the types that ONNX Runtime lacks."""

import numpy as np
import pytest

ml_dtypes = pytest.importorskip("ml_dtypes")


def generator(*key):
    """Values depend on their shape and type, not on which tests have run."""
    return np.random.default_rng([*key, len(key)])


def normal(*shape):
    return generator(*shape).standard_normal(shape, np.float32)


def scales(*shape):
    return np.float32(generator(1, *shape).uniform(0.01, 0.03, shape))


def codes(dtype, *shape):
    if np.dtype(dtype).name.startswith("float"):
        return (8 * normal(*shape)).astype(dtype)
    limits = ml_dtypes.iinfo(dtype)
    return np.asarray(generator(2, limits.max, *shape).integers(limits.min, limits.max + 1, shape)).astype(
        dtype
    )


def onnx_reference(path, inputs):
    from onnx.reference import ReferenceEvaluator

    evaluator = ReferenceEvaluator(str(path))
    return dict(zip(evaluator.output_names, evaluator.run(None, inputs), strict=True))
