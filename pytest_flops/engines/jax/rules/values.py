"""The values in a jaxpr that follow from its constants, worked out on demand with NumPy.

They decide a kernel's branches and the pairs that a mask leaves. A value broadcasts to its
variable's shape, so a mask that a batch shares is held once. None stands for an unknown value.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var
from numpy.typing import NDArray

from pytest_flops.engines.jax import compat
from pytest_flops.engines.jax.devices.weightless import is_weightless
from pytest_flops.engines.jax.rules.calls import body_of
from pytest_flops.engines.jax.rules.compat import is_library_primitive
from pytest_flops.engines.jax.rules.registry import array_of, result

Value = NDArray[np.generic]
# A jaxpr's input gets its value from one of these: the value itself, a variable of another frame,
# or a function that is called when the value is needed.
Source = Value | tuple["Frame", Var | Literal] | Callable[[], Value | None] | None

MAX_ELEMENTS = 2**27
_MAX_DEPTH = 100  # A mask or an index takes few steps, while an activation can take thousands.
_SMALL = 64  # A value up to this size is quicker to compute again than to look up.


def _quotient(left: Value, right: Value) -> Value:
    """Divide as XLA does, which rounds integers towards zero."""
    if np.issubdtype(left.dtype, np.integer):
        return np.asarray(np.floor_divide(np.subtract(left, np.fmod(left, right)), right))
    return np.asarray(np.divide(left, right))


_ELEMENTWISE: dict[str, Callable[..., object]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _quotient,
    "rem": np.fmod,
    "neg": np.negative,
    "abs": np.abs,
    "sign": np.sign,
    "max": np.maximum,
    "min": np.minimum,
    "clamp": lambda low, value, high: np.clip(value, low, high),
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shift_left": np.left_shift,
    "shift_right_arithmetic": np.right_shift,
    "select_n": lambda which, *cases: np.choose(which, cases),
    **dict.fromkeys(
        """
        convert_element_type copy stop_gradient name multiple_of pvary reshard sharding_constraint
        """.split(),  # noqa: SIM905
        lambda value: value,
    ),
}
# These primitives are left to JAX, which needs whole arrays for them.
_WHOLE = frozenset(
    """
    reshape slice dynamic_slice dynamic_update_slice gather scatter concatenate stack split unstack
    tile pad rev cumsum cummax cummin reduce_sum reduce_max reduce_min reduce_and reduce_or argmax
    argmin floor ceil log exp pow integer_pow
    """.split()  # noqa: SIM905
)


class Evaluation:
    """What the frames of one jaxpr share."""

    def __init__(self) -> None:
        self.depth = 0
        self.met_limit = False  # This is set if a value was unknown only because of its size.
        # Equal steps give one array, so that layers which each build the same mask share it.
        self.results: dict[Hashable, tuple[Sequence[Value], Sequence[Value]]] = {}
        self._producers: dict[Jaxpr, dict[Var, JaxprEqn]] = {}

    def producers(self, jaxpr: Jaxpr) -> dict[Var, JaxprEqn]:
        if jaxpr not in self._producers:
            self._producers[jaxpr] = {var: eqn for eqn in jaxpr.eqns for var in eqn.outvars}
        return self._producers[jaxpr]


class Frame:
    """One run of a jaxpr, or many runs side by side if the values of its scalars are arrays."""

    def __init__(
        self,
        jaxpr: Jaxpr | ClosedJaxpr,
        inputs: Sequence[Source],
        evaluation: Evaluation,
        indices: Mapping[object, Value] | None = None,
    ) -> None:
        """`indices` are those of a kernel's grid, by the number or name of each axis."""
        self.jaxpr: Jaxpr = compat.opened(jaxpr)
        self.evaluation = evaluation
        self.indices = indices or {}
        self._sources = dict(zip(self.jaxpr.invars, inputs, strict=False))
        self.bind_constants(getattr(jaxpr, "consts", ()))

    def bind_constants(self, consts: Sequence[object]) -> None:
        for var, const in zip(self.jaxpr.constvars, consts, strict=False):
            self._sources[var] = functools.partial(concrete, const)

    def sources(self, atoms: Sequence[Var | Literal]) -> list[Source]:
        return [(self, atom) for atom in atoms]

    def inner(self, jaxpr: Jaxpr | ClosedJaxpr, inputs: Sequence[Source]) -> Frame:
        return Frame(jaxpr, inputs, self.evaluation, self.indices)

    def called(self, eqn: JaxprEqn) -> Frame | None:
        """Return the frame of a call's body. Any input beyond the call's operands is unknown."""
        body = body_of(eqn)
        if body is None:
            return None
        closed = (item for item in eqn.params.values() if isinstance(item, ClosedJaxpr))
        with_consts = next((item for item in closed if compat.opened(item) is body), body)
        if len(body.invars) == len(eqn.invars) and eqn.primitive.name != "run_scoped":
            return self.inner(with_consts, self.sources(eqn.invars))
        return self.closure(with_consts, eqn.invars)

    def closure(self, body: Jaxpr | ClosedJaxpr, operands: Sequence[Var | Literal]) -> Frame:
        """Return the frame of a body that takes the operands as constants, as a
        kernel's scopes do.
        """
        frame = self.inner(body, [])
        if len(frame.jaxpr.constvars) == len(operands):
            frame._sources.update(zip(frame.jaxpr.constvars, self.sources(operands), strict=True))
        return frame

    def steps(self, eqn: JaxprEqn) -> Iterator[Frame]:
        """Yield a frame for each step of a scan. For a while loop, the frames never end."""
        operands = self.sources(eqn.invars)
        if eqn.primitive.name == "scan":
            body, length = eqn.params["jaxpr"], eqn.params["length"]
            consts, carried = compat.scan_layout(eqn)
        else:
            body, length = eqn.params["body_jaxpr"], math.inf
            operands = operands[eqn.params["cond_nconsts"] :]
            consts = eqn.params["body_nconsts"]
            carried = len(operands) - consts
        carry, step = operands[consts : consts + carried], 0
        stacked = eqn.invars[len(eqn.invars) - len(operands) + consts + carried :]
        while step < length:
            row = length - 1 - step if eqn.params.get("reverse") else step
            rows = [functools.partial(self._row, atom, row) for atom in stacked]
            frame = self.inner(body, [*operands[:consts], *carry, *rows])
            yield frame
            carry, step = frame.sources(frame.jaxpr.outvars[:carried]), step + 1

    def runs(self, eqn: JaxprEqn) -> Iterator[Frame]:
        """Yield a frame for each run of an equation's bodies that can be told from the others."""
        name, operands = eqn.primitive.name, self.sources(eqn.invars)
        if called := self.called(eqn):
            yield called
        elif name == "scan":
            yield from self.steps(eqn)
        elif name == "cond":
            yield from (self.inner(branch, operands[1:]) for branch in eqn.params["branches"])
        elif name == "shard_map":
            yield from self._shards(eqn)
        # The carried values change an unknown number of times, so they stay unknown.
        elif name == "while":
            consts = operands[eqn.params["cond_nconsts"] :][: eqn.params["body_nconsts"]]
            yield self.inner(eqn.params["body_jaxpr"], consts)
        else:
            yield from (self.inner(body, []) for body in compat.jaxprs_of(eqn))

    def _shards(self, eqn: JaxprEqn) -> Iterator[Frame]:
        """Yield a frame for each position along the mesh axes that split a known operand."""
        mesh, values = eqn.params["mesh"].shape, list(map(self.value, eqn.invars))
        splits = [
            [axes if isinstance(axes, tuple) else (axes,) if axes else () for axes in spec]
            for spec in eqn.params["in_specs"]
        ]
        names = sorted(
            {
                name
                for value, split in zip(values, splits, strict=True)
                for length, axes in zip(np.shape(value), split, strict=False)  # type: ignore[arg-type]
                for name in (axes if length > 1 else ())
            }
        )

        def shard(value: Value, split: Sequence[Sequence[str]], at: Mapping[str, int]) -> Value:
            for axis, axes in enumerate(split):
                if axes and value.shape[axis] > 1:
                    sizes = [mesh[name] for name in axes]
                    number = np.ravel_multi_index([at[name] for name in axes], sizes)
                    value = np.split(value, math.prod(sizes), axis)[number]
            return value

        for position in itertools.product(*(range(mesh[name]) for name in names)):
            at = dict(zip(names, position, strict=True))
            inputs = [
                None if value is None else shard(value, split, at)
                for value, split in zip(values, splits, strict=True)
            ]
            yield self.inner(eqn.params["jaxpr"], inputs)

    def _row(self, atom: Var | Literal, row: int) -> Value | None:
        value = self.value(atom)
        return None if value is None else np.asarray(value[row if len(value) > 1 else 0])

    def value(self, atom: Var | Literal) -> Value | None:
        if isinstance(atom, Literal):
            return concrete(atom.val)
        if self.evaluation.depth > _MAX_DEPTH:
            return None
        self.evaluation.depth += 1
        try:
            if atom not in self._sources:
                self._produce(atom)
            source = self._sources.get(atom)
            if isinstance(source, tuple):
                source = source[0].value(source[1])
            elif callable(source):
                source = source()
        finally:
            self.evaluation.depth -= 1
        self._sources[atom] = source
        return source

    def _produce(self, var: Var) -> None:
        eqn = self.evaluation.producers(self.jaxpr).get(var)
        if eqn is not None and is_library_primitive(eqn.primitive):
            self._sources.update(zip(eqn.outvars, self._results(eqn), strict=False))

    def _results(self, eqn: JaxprEqn) -> Sequence[Source]:
        name = eqn.primitive.name
        if name in ("program_id", "axis_index"):
            return [self.indices.get(eqn.params.get("axis", eqn.params.get("axis_name")))]
        if name == "num_programs":
            return [self.indices.get(("length", eqn.params["axis"]))]
        if name in ("optimization_barrier", "device_put"):
            return self.sources(eqn.invars)
        if frame := self.called(eqn):
            return frame.sources(frame.jaxpr.outvars)
        if name == "cond":
            return [functools.partial(self._chosen, eqn, at) for at in range(len(eqn.outvars))]
        if name not in _ELEMENTWISE and name not in _WHOLE and name not in _REARRANGED:
            return []
        operands = []
        for atom in eqn.invars:
            if (value := self.value(atom)) is None:
                return []
            operands.append(value)
        return self._applied(eqn, operands)

    def _chosen(self, eqn: JaxprEqn, position: int) -> Value | None:
        which = self.value(eqn.invars[0])
        if which is None or which.size > 1:
            return None
        frame = self.inner(eqn.params["branches"][which.item()], self.sources(eqn.invars[1:]))
        return frame.value(frame.jaxpr.outvars[position])

    def _applied(self, eqn: JaxprEqn, operands: Sequence[Value]) -> Sequence[Value]:
        shapes = [array_of(atom).shape for atom in (*eqn.invars, *eqn.outvars)]
        if eqn.primitive.name in _ELEMENTWISE:
            shapes = [np.broadcast_shapes(*(value.shape for value in operands))]
        # When runs are side by side, a scalar's value has axes that only elementwise steps can
        # ignore.
        elif self.indices:
            return []
        elements = max(map(math.prod, shapes))
        if elements > MAX_ELEMENTS and eqn.primitive.name not in _REARRANGED:
            self.evaluation.met_limit = True
            return []
        if elements <= _SMALL:
            return _apply(eqn, operands)
        key = eqn.primitive, str(eqn.params), str(result(eqn)), *map(identity, operands)
        if key not in self.evaluation.results:
            # The operands are kept, so that their ids in the key stay valid.
            self.evaluation.results[key] = _apply(eqn, operands), operands
        return self.evaluation.results[key][0]


def identity(value: Value) -> Hashable:
    return (value.shape, value.dtype, value.tobytes()) if value.size <= _SMALL else id(value)


def concrete(array: object) -> Value | None:
    """Return the value of a real array of numbers, or None for anything else."""
    if isinstance(array, jax.core.Tracer) or is_weightless(array):
        return None
    dtype = getattr(array, "dtype", None)
    if dtype is not None and jax.numpy.issubdtype(dtype, jax.dtypes.extended):
        return None
    value = np.asarray(array)
    return None if value.dtype == object else value


def _apply(eqn: JaxprEqn, operands: Sequence[Value]) -> Sequence[Value]:
    name = eqn.primitive.name
    if name in _ELEMENTWISE:
        with np.errstate(all="ignore"):
            return [np.asarray(_ELEMENTWISE[name](*operands)).astype(result(eqn).dtype, copy=False)]
    if name in _REARRANGED:
        return [_REARRANGED[name](eqn, *operands)]
    whole = (
        np.broadcast_to(value, array_of(atom).shape).astype(array_of(atom).dtype, copy=False)
        for value, atom in zip(operands, eqn.invars, strict=True)
    )
    params = {key: None if key.endswith("sharding") else item for key, item in eqn.params.items()}
    with jax.ensure_compile_time_eval(), jax.sharding.use_abstract_mesh(_NO_MESH):
        return [np.asarray(out) for out in jax.tree.leaves(eqn.primitive.bind(*whole, **params))]


_NO_MESH = jax.sharding.AbstractMesh((), ())


def _along(eqn: JaxprEqn, axes: Sequence[int], value: Value) -> Value:
    sizes = dict(zip(axes, value.shape, strict=True))
    return value.reshape([sizes.get(axis, 1) for axis in range(len(result(eqn).shape))])


def _iota(eqn: JaxprEqn) -> Value:
    axis, array = eqn.params["dimension"], result(eqn)
    return _along(eqn, [axis], np.arange(array.shape[axis]).astype(array.dtype))


# These primitives need no memory for the axes along which a value repeats.
_REARRANGED: dict[str, Callable[..., Value]] = {
    "iota": _iota,
    "broadcast_in_dim": lambda eqn, value: _along(eqn, eqn.params["broadcast_dimensions"], value),
    "squeeze": lambda eqn, value: value.squeeze(tuple(eqn.params["dimensions"])),
    "transpose": lambda eqn, value: value.transpose(eqn.params["permutation"]),
}
