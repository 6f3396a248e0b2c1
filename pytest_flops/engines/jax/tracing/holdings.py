"""The arrays that exist before a call: weights, an optimizer's state and inputs."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Hashable

from jax.core import Tracer
from jax.sharding import Sharding

from pytest_flops.engines.jax.analysis.layouts import layout_of
from pytest_flops.engines.jax.analysis.program import Inliner, Program, Value
from pytest_flops.engines.jax.analysis.storage import ValueBlocks
from pytest_flops.engines.jax.arrays import Array, is_inexact
from pytest_flops.engines.jax.tracing.forward import TracedCall
from pytest_flops.engines.jax.tracing.protocol import Role, Weight
from pytest_flops.model.peak import MemoryKind
from pytest_flops.model.spec import Spec, describe
from pytest_flops.model.trace import Block, Trace


class ExistingArrays:
    """Gives each existing array a block of memory, and afterwards gives the weights to modules."""

    def __init__(self, traced: TracedCall, trace: Trace, storage: ValueBlocks) -> None:
        self._traced = traced
        self._trace = trace
        self._storage = storage
        self._blocks: dict[Hashable, Block] = {}  # These are the weights' blocks, by identity.

    def place(self, program: Program, inliner: Inliner) -> None:
        blocks = self._storage.blocks
        for item, value in zip(self._traced.inputs, program.inputs, strict=True):
            nbytes = bytes_on_device(value, inliner.placed.get(value) or sharding_of(item.given))
            if item.weight is None:
                blocks[value] = self._trace.existing(nbytes, MemoryKind.INPUTS)
            else:
                blocks[value] = self._block_of(item.weight, nbytes)
            blocks[value].is_on_host |= value.layout.is_on_host
        for weight in self._traced.weights:
            nbytes = _shard_bytes(describe(weight.array), sharding_of(weight.array))
            block = self._block_of(weight, nbytes)
            if (constant := inliner.constant(weight.array)) is not None:
                blocks[constant] = block

    def _block_of(self, weight: Weight, nbytes: int) -> Block:
        if weight.key not in self._blocks:
            is_state = weight.role is Role.OPTIMIZER_STATE
            kind = MemoryKind.OPTIMIZER_STATE if is_state else MemoryKind.WEIGHTS
            self._blocks[weight.key] = self._trace.existing(nbytes, kind)
        return self._blocks[weight.key]

    def hold_weights(self, trained: Collection[Hashable] | None) -> None:
        """Give each weight to its module.

        `trained` has the weights that the model itself differentiates, or is None if it does not.
        """
        nodes = self._trace.tree.nodes
        for weight in self._traced.weights:
            if weight.role is Role.OPTIMIZER_STATE:
                continue
            identity = weight.key
            is_trainable = weight.role is Role.TRAINABLE and is_inexact(weight.array)
            nodes[weight.owner_among(nodes)].hold(
                identity,
                0 if weight.role is Role.BUFFER else math.prod(weight.array.shape),
                self._blocks[identity].nbytes,
                is_trainable if trained is None else identity in trained,
            )


def donors_of(program: Program, donated: Collection[Value]) -> dict[Value, Value]:
    """Return the donated argument whose buffer each output takes.

    XLA pairs them by size and in order. An argument that no output fits stays alive.
    """
    donors = {value: value for value in program.outputs if value in donated and not value.producer}
    waiting = defaultdict(list)
    for value in reversed(program.inputs):
        if value in donated and value not in donors:
            waiting[value.layout.spec.nbytes, value.layout.is_on_host].append(value)
    for value in program.outputs:
        if value not in donors and (
            fitting := waiting[value.layout.spec.nbytes, value.layout.is_on_host]
        ):
            donors[value] = fitting.pop()
    return donors


def sharding_of(array: Array | None) -> Sharding | None:
    """Return the sharding that the user gave an array. A traced type shows only explicit axes."""
    sharding = None if isinstance(array, Tracer) else getattr(array, "sharding", None)
    return sharding if isinstance(sharding, Sharding) else None


def bytes_on_device(value: Value, sharding: Sharding | None) -> int:
    layout = layout_of(value.aval)
    return min(_shard_bytes(layout.spec, sharding), layout.nbytes)


def _shard_bytes(whole: Spec, sharding: Sharding | None) -> int:
    if sharding is None or sharding.num_devices == 1:
        return whole.nbytes
    return whole.nbytes * math.prod(sharding.shard_shape(whole.shape)) // max(whole.size, 1)
