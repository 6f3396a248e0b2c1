"""What the `flops` fixture returns, and what it gathers for one test."""

from __future__ import annotations

from dataclasses import dataclass

from pytest_flops.api.counting import Counter
from pytest_flops.api.report import Report
from pytest_flops.common.errors import ArgumentError, FlopsError
from pytest_flops.gate import ceilings
from pytest_flops.gate.budget import Budget
from pytest_flops.gate.findings import Finding
from pytest_flops.model.tree import Tree
from pytest_flops.plugin.marker import Budgets
from pytest_flops.plugin.options import DeviceOption


@dataclass
class Measurement:
    """One count of a test, with the budget that applies to it."""

    tree: Tree
    budget: Budget
    findings: list[Finding]  # These are the findings that need no baseline.


class Attempt:
    """One run of one test."""

    def __init__(self, budgets: Budgets) -> None:
        self.budgets = budgets
        self.measurements: dict[str, Measurement] = {}
        self.is_over = False
        self.is_partial = False  # A subtest failed or was skipped.
        # This is the gate's message, once the gate has failed the test.
        self.failure: str | None = None


class GatedCounter(Counter):
    """`count`, with each result kept for the gate."""

    def __init__(self, attempt: Attempt, device: DeviceOption) -> None:
        super().__init__()
        self._attempt, self._device = attempt, device

    def _default_device(self) -> DeviceOption:
        return self._device

    def _before(self) -> None:
        __tracebackhide__ = True
        if self._attempt.is_over:
            raise FlopsError(
                "This flops fixture's test has ended, so nothing would check the count. Measure "
                "in the test's body, or use pytest_flops.count."
            )
        if self._options.name in self._attempt.measurements:
            raise ArgumentError(
                f"This test already has a measurement named {self._options.name!r}. Give each "
                "its own name: flops.using(name='decode')(model, ...)."
            )

    def _after(self, report: Report, tree: Tree) -> None:
        __tracebackhide__ = True
        # Another count in a `watch` block may have taken the name since the block began.
        self._before()

        def order(path: str, dim: str, which: str, matmul: bool, own: bool) -> float:
            figures = report[path].own if own else report[path]
            return (figures.matmul if matmul else figures).order(dim, which)

        # Ceilings are checked now, since max_order counts again and the test may go on to change
        # the model.
        budget = self._attempt.budgets.of(self._options.name)
        findings = ceilings.check(tree, budget, order)
        self._attempt.measurements[self._options.name] = Measurement(tree, budget, findings)
