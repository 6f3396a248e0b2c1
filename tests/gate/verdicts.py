"""The gate's verdict on counts, without a test run around it."""

import json

from pytest_flops.baseline import codec, schema
from pytest_flops.baseline.entry import Entry, Key
from pytest_flops.baseline.figures import UNCOUNTED
from pytest_flops.baseline.released import in_current_terms
from pytest_flops.gate import ceilings, comparison
from pytest_flops.gate.budget import Budget, parse_marker

KEY = Key("test_m", "model")


class Verdict:
    def __init__(self, findings):
        self.findings = findings
        self.fails = any(finding.fails(strict=False) for finding in findings)
        self.fails_when_strict = any(finding.fails(strict=True) for finding in findings)
        self.lines = [" ".join(line.split()) for finding in findings for line in finding.lines()]
        self.text = "\n".join(self.lines)

    def __repr__(self):
        return self.text


def budget_of(**marker):
    return Budget.of(parse_marker((), marker)[1])


def recorded(tree, **marker):
    """Its entry, as it comes back from a file."""
    budget = budget_of(**marker)
    entry = Entry.of(tree, budget.track, budget.depth)
    return codec.decode(codec.encode({KEY: entry})).entries[KEY]


def recorded_in_format_1(tree, **marker):
    entry = recorded(tree, track=[], **marker)
    data = schema.entry_data(entry.narrowed(entry.known - UNCOUNTED), fold=False)
    data = {key: value for key, value in data.items() if key not in ("input_dtypes", "routing")}
    content = json.dumps({"format": 1, "tests": {KEY.test: {KEY.name: data}}})
    return codec.decode(content.encode()).entries[KEY]


def compared(before, tree, **marker):
    """`before` is an entry, or a tree to record."""
    budget = budget_of(**marker)
    entry = before if isinstance(before, Entry) else recorded(before)
    after = Entry.of(tree, budget.track, budget.depth)
    return Verdict(comparison.compare(in_current_terms(entry, tree), after, budget, tree))


def limited(tree, **marker):
    return Verdict(ceilings.check(tree, budget_of(**marker), order=None))
