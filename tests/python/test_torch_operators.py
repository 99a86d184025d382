"""PyTorch's own samples of its operators, in values and gradients, and the page that says which compile."""

import collections
import random
import re

import pytest

from manual import page
from mpc._importer._rules import DECOMPOSITIONS, RULES
from operator_checks import check
from operator_samples import cases_of, operators
from steps import way_options

pytestmark = pytest.mark.large

PAGE = page("reference/pytorch-operators.md")
# The samples take seconds to load, so the tests are numbered, and not named after the operators.
PARTS = 64


def listed_under(heading):
    """Patterns of OpInfo's names, in which * is any text."""
    section = PAGE.read_text().partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    cells = re.findall(r"^\| ([^|]*) \|", section, re.M)
    return [re.escape(name).replace(r"\*", ".*") for cell in cells for name in re.findall(r"`(.*?)`", cell)]


def all_but(*headings):
    listed = re.compile("|".join(pattern for heading in headings for pattern in listed_under(heading)))
    return [name for name in operators() if not listed.fullmatch(name)]


def claimed():
    return all_but("Refused", "Limits", "Not compared")


def says_why(refusal):
    return getattr(refusal, "operators", None) or "PyTorch cannot export" in str(refusal)


def assert_right_or_refused(mpc, names, most, way):
    problems, whole = [], claimed()
    for name in names:
        outcome = check(mpc, cases_of(name, most), way_options(way))
        unexpected = [each for each in outcome.refusals if name in whole or not says_why(each)]
        problems += [f"{name}: {each}" for each in outcome.faults[:3] + unexpected[:3]]
        if most is None and not (outcome.passed if name in whole else outcome.refusals):
            problems.append(f"{name} is in the wrong part of {PAGE.name}")
    assert not problems, "\n".join(problems)


@pytest.mark.parametrize(("way", "count"), [("reference", 10), ("host", 3)])
def test_a_seeded_share_of_the_samples(mpc, way, count):
    assert len(claimed()) >= 400
    assert_right_or_refused(mpc, random.Random(way).sample(claimed(), count), 4, way)


@pytest.mark.slow
@pytest.mark.parametrize("part", range(PARTS))
def test_every_sample_on_the_reference(mpc, part):
    assert_right_or_refused(mpc, all_but("Not compared")[part::PARTS], None, "reference")


@pytest.mark.slow
@pytest.mark.parametrize("way", ["host", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("part", range(PARTS))
def test_some_samples_of_every_operator_when_compiled(mpc, part, way):
    assert_right_or_refused(mpc, claimed()[part::PARTS], 3, way)


def test_the_page_lists_the_operators_in_the_tables(pytestconfig):
    families = collections.defaultdict(set)
    for operator, function in [*RULES.items(), *DECOMPOSITIONS.items()]:
        if getattr(operator, "namespace", None) == "aten":
            family = getattr(function, "func", function).__module__.rpartition(".")[2]
            families[family].add(operator.overloadpacket.__name__)
    rows = [f"| {family} | `{'`, `'.join(sorted(names))}` |\n" for family, names in sorted(families.items())]
    table, text = "| Family | ATen operators |\n| --- | --- |\n", PAGE.read_text()
    if pytestconfig.getoption("renew"):
        PAGE.write_text(text := text.partition(table)[0] + table + "".join(rows))
    assert text.partition(table)[2] == "".join(rows), "run this test with --renew"
