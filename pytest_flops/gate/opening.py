"""The estimates of time and memory that open every message about a named device."""

from __future__ import annotations

from pytest_flops.baseline.entry import Entry
from pytest_flops.common.text import rounded_bytes
from pytest_flops.gate.amounts import spelt, spelt_pair
from pytest_flops.model.tree import Tree


def opening(tree: Tree, before: Entry | None = None, after: Entry | None = None) -> str:
    """Return text like `412 ms -> 468 ms on an H100; 71.0 of 80 GiB (estimates)`."""
    if tree.device is None:
        return ""
    was = (
        before.figure("seconds") if before and after and before.estimate == after.estimate else None
    )
    now = tree.figure(tree.root, "seconds")
    if now is None:
        time = "no estimate of the time"
    elif was is None or spelt("seconds", was) == spelt("seconds", now):
        time = spelt("seconds", now)
    else:
        time = " -> ".join(spelt_pair("seconds", was, now))
    kind = "an estimate" if now is None else "estimates"
    return f"{time} on {with_article(tree.device.label)}; {memory_use(tree)} ({kind})"


def with_article(label: str) -> str:
    """A device's label is read letter by letter, as in "an H100" and "a B200"."""
    return f"{'an' if label[0] in 'AEFHILMNORSX' else 'a'} {label}"


def memory_use(tree: Tree) -> str:
    """Return text like `71.0 of 80 GiB`, with what the allocator reserves where that is known."""
    assert tree.device is not None, "only a named device has a capacity"
    used = tree.figure(tree.root, "reserved_bytes") or tree.figure(tree.root, "peak_bytes")
    capacity = f"{tree.device.memory / 2**30:.4g} GiB"
    if used is None:
        return f"an unknown part of {capacity}"
    return f"{rounded_bytes(used).removesuffix(' GiB')} of {capacity}"
