"""The time of kernels that run on tensor cores: products, convolutions and attention."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

from pytest_flops.devices import Device
from pytest_flops.meters.timing.terms import INSTRUCTIONS, Term, cycles, extra_pass, traffic
from pytest_flops.model.operation import Operation
from pytest_flops.model.spec import Spec, dtype_bits

_ALIGNMENT = 128  # Fast kernels load this many bits at once, so each row must start at a multiple.
_DEPTH_STEP = 32  # A kernel takes this many steps along the contracted dim at a time.
_SPLIT_DEPTH = 2048  # A library divides a longer contraction among idle multiprocessors.
_QUERY_BLOCK, _KEY_BLOCK = 128, 64
# Kernels that were written for the A100 cannot use the wider instructions of later GPUs, so they
# stay at its FLOPs per cycle.
_A100_FLOPS_PER_CYCLE = 2048
_PRECISIONS = {"bfloat16": "half", "float16": "half"}


def peak_of(operation: Operation, device: Device) -> tuple[str, float]:
    """Return the class of a product's precision, and the device's peak rate for it."""
    # JAX reaches a higher precision with several passes of a narrower dtype. A TPU has only those.
    passes: Any = operation.details.get("passes", 1)
    dtype = operation.product_dtype.partition("_")[0].removeprefix("u")
    if device.platform == "tpu" and dtype in ("float32", "tf32"):
        dtype = "bfloat16"
    if dtype in device.flops:
        return _PRECISIONS.get(dtype, dtype), device.flops[dtype] / passes
    like = "bfloat16" if dtype_bits(dtype) <= 16 else "float32"
    return "other", device.flops.get(like, device.flops["bfloat16"] / 6)


def flops_of(operation: Operation) -> int:
    return (operation.device_work or operation.work).matmul


def product(operation: Operation, device: Device, is_compiled: bool) -> Iterator[Term]:
    flops = flops_of(operation)
    precision, peak = peak_of(operation, device)
    yield Term(f"product.{precision}", flops / peak, "arithmetic")
    yield traffic("product.traffic", operation.moved_bytes, device)
    if (found := _factors(operation)) is None:
        return
    factors, rows, columns, depth = found
    waste = _padding(rows, columns, depth, device) - 1
    yield Term(f"product.{precision}", waste * flops / peak, "arithmetic", cause="alignment")
    if device.platform == "tpu":
        return
    # The tensor cores idle while a tile's results are written, which matters for a short depth.
    yield Term("product.results", flops / (2 * depth) / (16 * cycles(device)), "arithmetic")
    # The last tiles keep only a few multiprocessors busy, for about the time that one tile takes.
    tile = 2 * min(rows, 64) * min(columns, 64) * min(depth, _SPLIT_DEPTH)
    yield Term("product.tail", tile * device.multiprocessors / peak, "launches", True)
    bits = _alignment(operation, factors)
    if precision == "float32" or min(rows, columns) == 1 or bits == _ALIGNMENT:
        return
    if is_compiled:  # Inductor and XLA copy the arrays into padded ones.
        yield extra_pass("product.padding", operation.moved_bytes, device, "alignment")
    else:
        # The narrower the loads are, the more instructions they take.
        seconds = (1 + waste) * flops * (16 / max(bits, 16)) ** 1.5 / (1024 * cycles(device))
        yield Term("product.unaligned", seconds, "arithmetic", cause="alignment")
        narrow = operation.moved_bytes * 16 / max(bits, 16)
        yield traffic("product.unaligned.traffic", narrow, device, "alignment")


def _factors(operation: Operation) -> tuple[tuple[int, int], int, int, int] | None:
    """Find the positions of a product's two factors, and its rows, columns and depth.

    Each of the three arrays lacks just one of the three dims, so that dim is the number of
    multiplications divided by the array's size. This holds for any contraction of two arrays.
    """
    multiplications = operation.work.matmul // 2
    sizes = [spec.size for spec in operation.operands]
    if not (multiplications and operation.results) or "triton" in operation.details:
        return None
    result = operation.results[0].size
    by_size = sorted(range(len(sizes)), key=lambda index: -sizes[index])
    for left, right in itertools.combinations(by_size[:4], 2):
        arrays = sizes[right], sizes[left], result
        if all(size and multiplications % size == 0 for size in arrays):
            rows, columns, depth = (multiplications // size for size in arrays)
            if multiplications % (rows * columns * depth) == 0:
                if operation.results[0].shape[-1:] == (rows,):
                    rows, columns = columns, rows
                return (left, right), rows, columns, depth
    return None


def _rounded_up(size: int, step: int) -> float:
    """Return the factor by which a size grows when it is padded to a multiple of `step`."""
    return -(-size // step) * step / size


def _padding(rows: int, columns: int, depth: int, device: Device) -> float:
    """Return the factor by which whole tiles enlarge a product."""
    tile = device.tile
    if device.platform == "tpu":
        # One factor is held in the square matrix unit, and the other streams through it.
        return _rounded_up(rows, 8) * _rounded_up(columns, tile) * _rounded_up(depth, tile)
    across = (_rounded_up(size, tile if size > tile else tile // 2) for size in (rows, columns))
    return next(across) * next(across) * _rounded_up(depth, _DEPTH_STEP)


def _alignment(operation: Operation, factors: tuple[int, int]) -> int:
    """Return the most bits that a kernel can load at once from the rows of all three matrices."""
    specs, strides = (*operation.operands, *operation.results), operation.strides
    places = (*factors, len(operation.operands))
    rows = (_row_bits(specs[index], strides[index] if strides else ()) for index in places)
    return math.gcd(_ALIGNMENT, *rows)


def _row_bits(spec: Spec, strides: tuple[int, ...]) -> int:
    """Return the length in memory of a matrix's rows, or of its columns if it is transposed."""
    if spec.ndim < 2:
        return 0
    is_transposed = len(strides) > 1 and strides[-2] == 1 and strides[-1] != 1
    return int(spec.shape[-2 if is_transposed else -1]) * dtype_bits(spec.dtype)


def convolution(
    operation: Operation, device: Device, is_backward: bool, is_compiled: bool
) -> Iterator[Term]:
    details: Mapping[str, Any] = operation.details
    flops, nbytes = flops_of(operation), operation.moved_bytes
    groups, taps = details["groups"], details["taps"]
    inputs, outputs = (max(channels // groups, 1) for channels in details["channels"])
    precision, peak = peak_of(operation, device)
    # A compiler chooses the layout itself. Without tensor cores, cuDNN takes either as it is.
    is_last = is_compiled or details.get("is_channels_last", True)
    direction = "backward" if is_backward else "forward"
    if groups > 1 and inputs == 1:
        # cuDNN's fast channels-last kernels take windows of up to 7 x 7, and one output for each.
        layout = "first" if not is_last else "last" if taps <= 49 and outputs == 1 else "generic"
        name = f"depthwise.{layout}.{direction}"
        yield Term(name, flops / (32 * cycles(device)), INSTRUCTIONS)
        yield traffic(f"{name}.traffic", nbytes, device)
        return
    kind = "grouped" if groups > 1 else "stem" if inputs <= 4 else "dense" if taps > 1 else "1x1"
    name = f"convolution.{kind}.{direction}"
    depth = round(taps * inputs * _rounded_up(inputs, 4 if kind == "stem" else 8))
    padding = _padding(1 << 20, outputs, depth, device) * depth / (taps * inputs)
    yield Term(name, flops / peak, "arithmetic")
    yield Term(name, (padding - 1) * flops / peak, "arithmetic", cause="alignment")
    yield traffic(f"{name}.traffic", nbytes, device)
    if device.platform == "tpu" or precision == "float32":
        return
    if not is_last:
        yield extra_pass(f"{name}.transposition", nbytes, device, "layout")
        yield Term("kernel", 2e-6, "launches", True, "layout")
    step = 8 if precision == "half" else 4
    if kind != "stem" and any(channels % step for channels in details["channels"]):
        yield extra_pass("convolution.unaligned", nbytes, device, "alignment")


def attention(operation: Operation, device: Device, is_backward: bool) -> Iterator[Term]:
    details: Mapping[str, Any] = operation.details
    kernel, share = operation.attention or ("flash", 1.0)
    precision, peak = peak_of(operation, device)
    if kernel == "math":
        # The trace lists the kernels of unfused attention apart, with all but these products.
        yield Term(f"product.{precision}", flops_of(operation) / peak, "arithmetic")
        return
    if device.platform == "tpu":
        kernel = "pallas"
    elif details.get("is_generated"):
        kernel = "triton"
    elif details.get("version") == 3:
        kernel = "cudnn"  # Like cuDNN's kernel, FlashAttention 3 is written for the H100.
    elif kernel != "cudnn":
        peak = min(peak, _A100_FLOPS_PER_CYCLE * cycles(device))
    if precision in ("float32", "tf32"):
        kernel, peak = "float32", device.flops["tf32"] / 3  # Three TF32 products make one exact.
    name = f"attention.{kernel}.{'backward' if is_backward else 'forward'}"
    flops, width = flops_of(operation) * share, details.get("head_dim") or 128
    queries, keys = details.get("queries") or 1024, details.get("keys") or 1024
    padding = _rounded_up(width, 32) * _rounded_up(keys, _KEY_BLOCK)
    padding *= _rounded_up(queries, _QUERY_BLOCK if queries > _KEY_BLOCK else 16)
    yield Term(name, flops * padding / peak, "arithmetic", cause="attention")
    # The softmax costs the same for each pair, however narrow the heads are.
    pairs = flops * padding / (width * (8 if is_backward else 4))
    softmax = "attention.mask" if details.get("has_mask") else "attention.softmax"
    yield Term(softmax, pairs / (32 * cycles(device)), "arithmetic", cause="attention")
    yield traffic("attention.traffic", operation.moved_bytes, device, "attention")
    # One multiprocessor takes a block of queries past all keys, and the last blocks run alone.
    block = 4 * min(queries, _QUERY_BLOCK) * min(keys * share, _SPLIT_DEPTH) * width
    tail = (1 + is_backward) * block * device.multiprocessors / peak
    yield Term("attention.tail", tail, "launches", True)
