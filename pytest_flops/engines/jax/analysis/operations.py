"""The `Operation` records of a program's instructions."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Hashable, Sequence
from typing import Any, Protocol

from jax.extend.core import JaxprEqn

from pytest_flops.devices import Device
from pytest_flops.engines.jax import rules
from pytest_flops.engines.jax.analysis import collectives, compat, kernels
from pytest_flops.engines.jax.analysis.attention import FoundAttention, attention_of
from pytest_flops.engines.jax.analysis.explicit_sharding import Placement
from pytest_flops.engines.jax.analysis.layouts import Layout, layout_of
from pytest_flops.engines.jax.analysis.program import Instruction, Value
from pytest_flops.engines.jax.analysis.scopes import Declaration
from pytest_flops.engines.jax.arrays import is_inexact
from pytest_flops.model.operation import FREE, Collective, Kernel, Operation, Work
from pytest_flops.model.spec import Spec, widest

_QUANTIZED = "int4", "uint4", "int8", "uint8"


class Placer(Protocol):
    """A function that says how a mesh runs an equation."""

    def __call__(
        self, eqn: JaxprEqn, operands: Sequence[Layout], results: Sequence[Layout], /
    ) -> Placement: ...


@functools.lru_cache(maxsize=1 << 14)
def _interned(name: str, details: tuple[tuple[str, object], ...] = (), **fields: Any) -> Operation:
    return Operation(name, details=dict(details), **fields)


class Operations:
    """Makes the records of instructions. Equal calls share one record."""

    def __init__(self, placer: Placer, device: Device | None) -> None:
        self._placer = placer
        self._device = device
        self._known: dict[Hashable, tuple[Operation, ...]] = {}
        self._broadcasts: dict[Value, int] = {}  # Each has the bytes of its source.

    def of(self, instruction: Instruction) -> tuple[Operation, ...]:
        """Return the instruction's own operation, followed by the collectives that it needs."""
        eqn, here = instruction.eqn, instruction.position
        read = tuple(map(self._bytes_of, instruction.operands))
        written = tuple(value.layout.nbytes for value in instruction.results)
        # With a named device, the pass for fusion decides whether a broadcast is ever stored.
        if self._device is None and eqn.primitive.name in kernels.ABSORBED and read:
            for result in instruction.results:
                if read[0] < result.layout.nbytes:
                    self._broadcasts[result] = read[0]
        attention = attention_of(instruction) if self._device else None
        place = here.axes, here.shards, here.is_in_kernel
        key = eqn, read, written, instruction.work, place, attention
        if key not in self._known:
            self._known[key] = self._made(instruction, read, written, attention)
        return self._known[key]

    def declared(
        self, call: Declaration, work: Work, shards: int, gradient_bytes: int | None
    ) -> Operation:
        """Return the record of a declared call, or with `gradient_bytes` of its backward pass."""
        moved = sum(spec.nbytes for spec in (*call.operands, *call.results))
        whole = Operation(call.rule.op, call.operands, call.results, moved_bytes=moved)
        if gradient_bytes is not None:
            whole = whole.gradient(work, gradient_bytes)
        return _interned(
            whole.name,
            operands=whole.operands,
            results=whole.results,
            work=work.times(shards),
            device_work=Work(work.matmul // call.devices, work.other // call.devices),
            product_dtype=_product_dtype(call.operands, self._device),
            moved_bytes=whole.moved_bytes // call.devices,
        )

    def _bytes_of(self, value: Value) -> int:
        return 0 if value.is_literal else self._broadcasts.get(value, value.layout.nbytes)

    def _made(
        self,
        instruction: Instruction,
        read: Sequence[int],
        written: Sequence[int],
        attention: FoundAttention | None,
    ) -> tuple[Operation, ...]:
        eqn, here, work = instruction.eqn, instruction.position, instruction.work or FREE
        name = eqn.primitive.name
        operands = list(map(_layout_as_read, eqn.invars, instruction.operands))
        results = list(map(_layout_as_read, eqn.outvars, instruction.results))
        devices, implied = (
            Placement() if here.is_in_kernel else self._placer(eqn, operands, results)
        )
        named = list(collectives.named_collectives(eqn, dict(here.axes)))
        is_sync = rules.is_callback(eqn) and not here.is_in_kernel
        is_opaque = instruction.work is None and instruction.bodies is None
        fields = self._kernel(instruction, read, written)
        if work.matmul:
            fields |= self._of_product(eqn, fields.get("details", ()), attention)
        own = _interned(
            name,
            operands=tuple(array.spec for array in operands),
            results=tuple(array.spec for array in results),
            work=work.times(here.shards),
            device_work=Work(work.matmul // devices, work.other // devices),
            is_host_sync=is_sync,
            collective=named[0] if named else None,
            is_uncounted=is_opaque and rules.gap_of(eqn, "") is not None,
            source=compat.user_line(eqn) if is_sync or named else "",
            **fields,
        )
        return own, *(exchange(item, eqn) for item in (*named[1:], *implied))

    def _of_product(
        self, eqn: JaxprEqn, details: tuple[object, ...], attention: FoundAttention | None
    ) -> dict[str, Any]:
        """Return the fields of the record that only products and attention have."""
        dtype, passes, reason = rules.precision_of(eqn, self._device)
        details += (("passes", passes),) if passes > 1 else ()
        fields: dict[str, Any] = {"product_dtype": dtype, "reason": reason, "details": details}
        if attention is None:
            return fields
        if attention.kernel.name != "math":
            fields |= {"kernel": Kernel.ATTENTION, "details": details + attention.details}
        return fields | {"attention": attention.kernel, "reason": attention.reason or reason}

    def _kernel(
        self, instruction: Instruction, read: Sequence[int], written: Sequence[int]
    ) -> dict[str, Any]:
        """Return the fields of the record that describe the kernel."""
        eqn, name = instruction.eqn, instruction.eqn.primitive.name
        if instruction.position.is_in_kernel:  # The kernel around it launches and moves the bytes.
            is_product = instruction.work is not None and instruction.work.matmul > 0
            return {"kernel": Kernel.PRODUCT if is_product else Kernel.OTHER, "launches": 0}
        moved = kernels.moved_bytes(name, read, written)
        if self._device is None:
            return {"moved_bytes": 0 if name in kernels.ABSORBED else moved}
        kernel = Kernel.NONE if instruction.is_identity else kernels.class_of(instruction)
        if kernel is Kernel.NONE:
            return {"kernel": kernel, "launches": 0}
        arrays = *instruction.operands, *instruction.results
        if name == "device_put" and len({value.layout.is_on_host for value in arrays}) == 2:
            return {"moved_bytes": sum(written), "transfer_bytes": sum(written)}
        are_blocks = (not value.is_literal for value in instruction.operands)
        taken = itertools.compress(kernels.bytes_read(name, read, written), are_blocks)
        details: dict[str, object] = {"read_bytes": tuple(taken)}
        if kernel is Kernel.POINTWISE:
            details["is_cheap"] = name not in kernels.EXPENSIVE
        elif kernel is Kernel.CONVOLUTION:
            shapes = (value.layout.spec.shape for value in instruction.operands)
            details |= kernels.convolution_details(eqn, *shapes)
        return {"moved_bytes": moved, "kernel": kernel, "details": tuple(details.items())}


def _layout_as_read(atom: Any, value: Value) -> Layout:
    """Prefer the equation's own type, since an identity such as `pvary` changes a value's."""
    typed = layout_of(atom.aval)
    return value.layout if typed.has_auto_axes else typed


def exchange(collective: Collective, cause: JaxprEqn | None) -> Operation:
    """Return the record of a collective that the sharding of an equation makes necessary."""
    return _interned(
        collective.kind,
        results=tuple(layout_of(var.aval).spec for var in cause.outvars) if cause else (),
        collective=collective,
        kernel=Kernel.COLLECTIVE,
        source=compat.user_line(cause) if cause else "",
    )


def _product_dtype(operands: Sequence[Spec], device: Device | None) -> str:
    """Take a declared call's two largest matrices for its factors, and the rest for scales."""
    matrices = [
        spec
        for spec in operands
        if spec.ndim > 1 and (is_inexact(spec) or spec.dtype in _QUANTIZED)
    ]
    largest = sorted(matrices, key=lambda spec: spec.size)[-2:]
    factors = largest if len(largest) == 2 else filter(is_inexact, operands)
    dtype = widest(spec.dtype for spec in factors)
    if dtype != "float32" or device is None:
        return dtype
    return "bfloat16" if device.platform == "tpu" else "tf32"


def uncounted(name: str, operands: tuple[Spec, ...]) -> Operation:
    """Return a record that lets a baseline hold an uncounted call by its operands."""
    return _interned(name, operands=operands, kernel=Kernel.NONE, launches=0, is_uncounted=True)
