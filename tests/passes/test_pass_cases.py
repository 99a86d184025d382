"""Each pass alone, on the small graphs in cases/PASS/.

`mpc opt NAME.ir --pass PASS` must print NAME.expected. A file named keeps_*.ir is a near miss, which the pass
must leave as it is. A line `# options: ...` adds flags. After changing a pass on purpose, write the expected
files again, and read the difference:

    tools/test tests/passes/test_pass_cases.py --renew && git diff tests/passes/cases
"""

import re
from pathlib import Path

import pytest

from harness import ROOT

CASES = Path(__file__).parent / "cases"
INPUTS = sorted(CASES.glob("*/*.ir"))


def is_near_miss(path):
    return path.name.startswith("keeps_")


def opt(mpc, path, *flags):
    options = " ".join(re.findall(r"^# options: (.*)", path.read_text(), re.M)).split()
    return mpc("opt", path, "--target", "host", *options, *flags).stdout


def with_and_without(mpc, path):
    """What is printed with the case's pass, and without it."""
    name = path.parent.name
    result = opt(mpc, path, "--pass", name)
    prints_launches = "# launch 0" in result
    return result, opt(mpc, path, *(["--pass", name, "--disable", name] if prints_launches else []))


@pytest.mark.parametrize("path", INPUTS, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_case(mpc, path, pytestconfig):
    result, untouched = with_and_without(mpc, path)
    if is_near_miss(path):
        assert result == untouched
        return
    assert result != untouched
    expected = path.with_suffix(".expected")
    if pytestconfig.getoption("renew"):
        expected.write_text(result)
    assert result == expected.read_text()


def pass_names(mpc):
    return re.findall(r"^  [* ] (\S+)", mpc("opt", "--help").stdout.partition("Passes")[2], re.M)


def test_every_pass_has_a_case_and_a_near_miss(mpc):
    found = {(path.parent.name, is_near_miss(path)) for path in INPUTS}
    names = set(pass_names(mpc)) - {"unpad"}  # text has no form for ranges; see ranges/test_early_stops.py
    assert found == {(name, near_miss) for name in names for near_miss in (False, True)}


def test_passes_run_in_the_order_of_the_table(mpc):
    path = CASES / "raise/rms_norm.ir"
    raised = mpc.write(opt(mpc, path, "--pass", "raise"), "raised.ir")
    assert opt(mpc, path, "--pass", "decompose,raise") == opt(mpc, raised, "--pass", "decompose")


@pytest.mark.parametrize(("name", "hint"), [("fuze", "did you mean 'fuse'?"), ("all", "--pass takes:")])
def test_an_unknown_pass_is_wrong_usage(mpc, name, hint):
    message = mpc.error("opt", INPUTS[0], "--pass", name, status=2)
    assert f"unknown pass '{name}'" in message
    assert hint in message


@pytest.mark.slow
@pytest.mark.parametrize("model", ["plan/model.net", "training_plan/model.net", "loop_plan/model.net"])
def test_a_pass_whose_requirements_are_not_met_does_not_crash(mpc, model):
    """It may refuse the graph. A crash would be another exit status."""
    path, training = ROOT / "tests/compatibility" / model, "training" in model
    source = mpc.write(mpc(*mpc.arguments(path, train=training, dump_after="source")).stdout, "source.ir")
    for name in pass_names(mpc):
        arguments = ["opt", source, "--pass", name, "--target", "host", "--precision", "fp16"]
        mpc(*arguments, under=["sh", "-c", '"$@" || [ $? = 1 ]', "sh"])
