"""Compares a model with ranges against the same model at fixed sizes, which knows nothing of masks."""

import numpy as np

from harness import assert_close


def assert_same_outputs(actual, expected, precision, where):
    __tracebackhide__ = True
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        what = f"{name} at {where}"
        assert actual[name].shape == value.shape, what
        if actual[name].dtype.kind == "f":
            finite = np.isfinite(value)
            np.testing.assert_array_equal(actual[name][~finite], value[~finite], err_msg=what)
            assert_close(actual[name][finite], value[finite], precision, what)
        else:
            assert_close(actual[name], value, precision, what)


def compare_sizes(mpc, model, ranges, points, make_inputs, *, target=None, precision="fp32", **options):
    """`points` are the sizes to try, in the order of `ranges`. Without a target, only the masks are tested.

    The ranges get one bucket unless the model cuts them, so that there is as much padding as can be.
    """
    __tracebackhide__ = True
    model = mpc.write(model) if isinstance(model, str) else model
    ranged = {"set": ranges, "buckets": 1, **options}
    plan = mpc.compile(model, target=target, precision=precision, **ranged) if target else None
    for point in points:
        sizes = dict(zip(ranges, point, strict=True))
        inputs = make_inputs(*point)
        expected = mpc.reference(model, inputs, set=sizes, **options)
        actual = mpc.run(plan, inputs) if plan else mpc.reference(model, inputs, **ranged)
        assert_same_outputs(actual, expected, precision, sizes)
