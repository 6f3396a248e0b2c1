"""The terms of an operation's time, by the class of its kernel."""

from __future__ import annotations

import math
from collections.abc import Iterator

from pytest_flops.devices import Device
from pytest_flops.meters.timing import products
from pytest_flops.meters.timing.terms import INSTRUCTIONS, Term, cycles, extra_pass, traffic
from pytest_flops.model.operation import Collective, Kernel, Operation
from pytest_flops.model.spec import Spec, dtype_bits

_MICROSECOND = 1e-6
_FAMILIES = {Kernel.NORM: "layer_norm", Kernel.POOLING: "average_pool"}
_REDUCING = (Kernel.REDUCTION, Kernel.NORM, Kernel.POOLING)


def terms_of(
    operation: Operation, device: Device, is_backward: bool, is_compiled: bool
) -> list[Term]:
    if operation.collective is not None:
        return list(_collective(operation.collective, device))
    if operation.transfer_bytes:
        seconds = operation.transfer_bytes / device.host_link
        return [Term("host_link", seconds, "communication", True)]
    is_empty = not (operation.launches or operation.moved_bytes or any(operation.work))
    if is_empty or operation.kernel is Kernel.NONE:
        return []
    is_backward |= operation.name.endswith("_backward")  # A step need not say that it is one.
    terms = [Term("kernel", operation.launches * _MICROSECOND, "launches", True)]
    if not products.flops_of(operation):
        terms += _without_products(operation, device, is_compiled)
    elif operation.kernel is Kernel.ATTENTION or (
        operation.attention and operation.attention.name != "math"
    ):
        terms += products.attention(operation, device, is_backward)
    elif operation.kernel is Kernel.CONVOLUTION and "groups" in operation.details:
        terms += products.convolution(operation, device, is_backward, is_compiled)
        # cuDNN leaves the bias to a kernel of its own, which a compiler fuses with the next one.
        if not is_compiled and isinstance(nbytes := operation.details.get("bias_bytes"), int):
            terms.append(extra_pass("convolution.bias", nbytes / (1 + is_backward), device))
    elif operation.kernel is Kernel.PRODUCT:
        terms += products.product(operation, device, is_compiled)
    else:
        _, peak = products.peak_of(operation, device)
        terms.append(Term("other.products", products.flops_of(operation) / peak, "arithmetic"))
        terms.append(traffic("other", operation.moved_bytes, device))
    return [term for term in terms if term.seconds]


def _without_products(operation: Operation, device: Device, is_compiled: bool) -> Iterator[Term]:
    """Such a kernel is bound by its bytes, or by the instructions that it spends on each value."""
    kernel, details, nbytes = operation.kernel, operation.details, operation.moved_bytes
    if kernel is Kernel.OTHER or "triton" in details:
        family = "other"
    elif is_compiled:
        family = "fused.reduction" if kernel in _REDUCING else "fused"
    elif kernel in (Kernel.PRODUCT, Kernel.CONVOLUTION, Kernel.ATTENTION, Kernel.COLLECTIVE):
        family = "pointwise"  # The product is empty, or the call is a part of one that is charged.
    else:
        family = str(details.get("family") or _FAMILIES.get(kernel, kernel))
    specs = (*operation.operands, *operation.results)
    values = 8 * nbytes / dtype_bits(specs[0].dtype if specs else "float32")
    if kernel is Kernel.SCATTER:  # Only the updates are costly, and the rest is copied or zeroed.
        values = min(values, sum(spec.size for spec in specs if spec.shape != specs[-1].shape))
    instructions = (values + (operation.device_work or operation.work).other) / 64
    if family in ("batch_norm.training.first", "batch_norm.backward.first"):
        # One multiprocessor takes a whole channel, so a few channels leave the others idle.
        instructions *= max(device.multiprocessors / specs[0].shape[1], 1)
    yield traffic(family, nbytes, device)
    yield Term(f"{family}.values", instructions / cycles(device), INSTRUCTIONS)
    if is_compiled:
        return
    if isinstance(rows := details.get("rows"), int):
        yield Term("rows", 32 * rows / cycles(device), INSTRUCTIONS)
    if isinstance(loops := details.get("loops"), int):
        yield Term("loops", loops * _MICROSECOND, INSTRUCTIONS)
    if family == "pointwise" and operation.strides:
        arrays = [pair for pair in zip(specs, operation.strides, strict=False) if pair[0].size > 1]
        if len({_innermost(*pair) for pair in arrays} - {None}) > 1:
            yield traffic("transposition", nbytes, device, "layout")
        if not _is_vectorized(arrays):
            yield Term("strided.values", instructions / cycles(device), INSTRUCTIONS)


def _innermost(spec: Spec, strides: tuple[int, ...]) -> int | None:
    """Return the dim that is densest in memory, counted from the end, unless it is broadcast."""
    dims = zip(reversed(spec.shape), reversed(strides), strict=False)
    steps = [(step, dim) for dim, (size, step) in enumerate(dims) if size > 1]
    return min(steps)[1] if len(steps) > 1 and min(steps)[0] else None


def _is_vectorized(arrays: list[tuple[Spec, tuple[int, ...]]]) -> bool:
    """PyTorch loads several values at once only if all arrays lie alike and without gaps."""
    layouts = set()
    for spec, strides in arrays:
        dims = [pair for pair in zip(spec.shape, strides, strict=False) if pair[0] > 1]
        if sum((size - 1) * step for size, step in dims) + 1 != spec.size:
            return False
        layouts.add(tuple(dims))
    return len(layouts) < 2


def _collective(collective: Collective, device: Device) -> Iterator[Term]:
    """A collective runs on a ring, whose slowest link sets the rate."""
    kind, ranks = collective.kind, collective.group_size
    if ranks < 2:
        return
    neighbours = min(ranks, max(device.node_size // max(collective.stride, 1), 1))
    nodes = math.ceil(ranks / neighbours)
    rounds = 2 if kind == "all_reduce" else 1
    nbytes = max(collective.operand_bytes, collective.result_bytes)
    sent = nbytes if kind in ("broadcast", "permute") else rounds * nbytes * (ranks - 1) / ranks
    within = sent / device.link if neighbours > 1 else 0
    if nodes == 1:
        between = 0.0
    elif kind == "all_to_all":
        between = nbytes * (ranks - neighbours) / ranks / device.network
    else:
        # The ranks of a node each have a network card, and a ring's traffic is spread over them.
        between = sent / (device.network * (1 if kind == "permute" else neighbours))
    yield Term(
        "network" if between > within else "link", max(between, within), "communication", True
    )
    # A transfer reaches its full rate only slowly with its size.
    yield Term("link.ramp", math.sqrt(within * 10 * _MICROSECOND), "communication", True)
    yield Term("link.latency", 10 * _MICROSECOND, "communication", True)
    # The data passes through each rank in turn, except in a tree or a direct exchange.
    hops = 1 if kind in ("permute", "all_to_all") else rounds * (neighbours - 1)
    yield Term("link.hop", hops * _MICROSECOND, "communication", True)
    if nodes > 1:
        hops = nodes - 1 if kind in ("all_gather", "reduce_scatter") else nodes.bit_length()
        yield Term("network.hop", rounds * hops * 10 * _MICROSECOND, "communication", True)
