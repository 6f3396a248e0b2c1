"""The pass that joins the operations which a compiler would run as one kernel."""

from __future__ import annotations

from pytest_flops.model.trace import Trace


def fuse(trace: Trace) -> Trace:
    return trace
