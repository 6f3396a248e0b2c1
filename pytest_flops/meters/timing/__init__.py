"""The pass that estimates the time of a step. docs/estimates.md describes its model."""

from __future__ import annotations

import functools

from pytest_flops.devices import Device
from pytest_flops.meters.timing.kernels import terms_of
from pytest_flops.meters.timing.schedule import Owners, Schedule
from pytest_flops.meters.timing.terms import Price, price_of
from pytest_flops.model.operation import Operation
from pytest_flops.model.trace import OpCall, Trace


def add_seconds(trace: Trace, device: Device) -> None:
    """Add `seconds` and `slowdowns`, with their parts, to each module's own figures."""
    tree, calibration = trace.tree, device.calibration
    if calibration is None:
        reason = f"There are no public measurements of the {device.label} to fit an estimate to."
        tree.unknown |= dict.fromkeys(("seconds", "slowdowns"), reason)
        return

    @functools.cache
    def price(operation: Operation, is_backward: bool, is_compiled: bool) -> Price:
        return price_of(terms_of(operation, device, is_backward, is_compiled), calibration)

    calls = [event for event in trace.events if type(event) is OpCall]
    schedule = Schedule(price, calibration, is_xla=tree.framework == "jax").run(calls)
    amounts, unmeasured = schedule.waits, schedule.unmeasured
    for (owners, each), repeats in schedule.kernels.items():
        unmeasured += each.unmeasured * each.total * repeats
        for figure, nanoseconds in each.figures:
            amounts[owners, figure] += nanoseconds * repeats
    for (owners, figure), nanoseconds in amounts.items():
        if nanoseconds:
            _charge(owners, figure, nanoseconds)
    tree.unmeasured_share = unmeasured / schedule.now if schedule.now else 0.0


def _charge(owners: Owners, figure: str, nanoseconds: int) -> None:
    nodes = (owners[0], *owners[1])
    each, left = divmod(nanoseconds, len(nodes))
    for index, node in enumerate(nodes):
        for name in (figure, figure.partition(".")[0]):
            node.own[name] = node.own.get(name, 0) + each + (index < left)
