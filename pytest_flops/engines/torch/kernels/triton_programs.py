"""Running single programs of a Triton kernel in Triton's interpreter, and counting their work.

No tensor's memory is needed. Each argument gets a made-up address, stores are dropped, and a load
gives an unknown value unless it reads integers that the count knows, such as sequence offsets.
Whatever is computed from an unknown value is unknown too, so a branch on one is noticed.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

from pytest_flops.engines.shared.patching import Patches
from pytest_flops.engines.torch.kernels import compat

# The bound on a sample's time is in steps, so that no figure depends on the machine's speed.
# A step is one operation on a small block, and this many take a few seconds.
MOST_STEPS = 150_000
_ELEMENTS_IN_A_STEP = 1 << 14
_ADDRESS_BITS = 44  # Each argument has this much address space to itself.
OTHER = "other"  # This is the key of the FLOPs outside products, whose keys are their dtypes.

_ARITHMETIC = """
    fadd fsub fmul fdiv frem fneg precise_divf approx_divf minimumf minnumf maximumf maxnumf clampf
    fabs cos sin exp exp2 log log2 sqrt precise_sqrt rsqrt erf floor ceil
"""
_FLOPS_FOR_EACH = {f"create_{name}": 1 for name in _ARITHMETIC.split()} | {"create_fma": 2}


@dataclasses.dataclass(frozen=True)
class Pointer:
    """A tensor argument, of which Triton asks only the address and the dtype."""

    position: int
    dtype: object

    def data_ptr(self) -> int:
        return (self.position + 1) << _ADDRESS_BITS


class TooLong(Exception):
    """The programs have taken more than MOST_STEPS."""


class Programs:
    """Runs programs of one launch, until `patches` closes."""

    def __init__(self, patches: Patches, known: Mapping[int, Any], skips_loops: bool) -> None:
        """`known` has the flat NumPy array of each integer argument with values, by position."""
        extremes = {one.__name__: functools.partial(self._extreme, one) for one in (min, max)}
        builtins = {"range": self._range, **extremes}
        self.interpreter = compat.Interpreter(patches, builtins, self._library_call)
        self.steps = 0
        self.stored: set[int] = set()  # These are the positions of the arguments written so far.
        self.has_guessed = False  # A branch or a loop has depended on an unknown value.
        self.has_skipped = False
        self._known = known
        self._skips_loops = skips_loops
        self._flops: collections.Counter[str] = collections.Counter()
        self._unknown: set[int] = set()  # A value is identified by the step that made it.
        self._decisions = 0
        self._install(patches)

    def _install(self, patches: Patches) -> None:
        module, tl = self.interpreter.module, self.interpreter.language
        builder = self.interpreter.builder
        replacements: dict[str, Callable[..., object]] = {
            "create_masked_load": self._load,
            "create_masked_store": self._store,
            "create_atomic_cas": self._atomic,
            "create_atomic_rmw": lambda kind, pointers, *rest: self._atomic(pointers),
            "create_dot": self._dot,
            "create_dot_scaled": self._scaled_dot,
            **dict.fromkeys(("create_assert", "create_assume", "create_print"), lambda *args: None),
        }
        for name in dir(builder):
            if name.startswith("create_"):
                run = replacements.get(name) or getattr(builder, name)
                each = _FLOPS_FOR_EACH.get(name, 0)
                patches.set(builder, name, functools.partial(self._operate, run, each))
        for name in ("cast_impl", "create_fp_to_fp"):
            patches.wrap(builder, name, self._cast)
        patches.wrap(module.ReduceOps, "apply_impl", functools.partial(self._combine, True))
        patches.wrap(module.ScanOps, "apply_impl", functools.partial(self._combine, False))
        patches.set(tl.tensor, "__bool__", lambda value: self._truth(value, sys._getframe(1)))
        patches.set(tl.tensor, "__index__", lambda value: int(self._decide(value).item()))
        patches.set(
            builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False)
        )
        patches.set(tl, "range", self._range)
        patches.enter_context(module.np.errstate(all="ignore"))

    def run(
        self, kernel: Any, arguments: dict[str, object], grid: Sequence[int], index: int
    ) -> collections.Counter[str]:
        """Returns the FLOPs of the program at `index` of the flattened grid."""
        self._flops = collections.Counter()
        rest, x = divmod(index, grid[0])
        self.interpreter.builder.set_grid_dim(*grid)
        self.interpreter.builder.set_grid_idx(x, rest % grid[1], rest // grid[1])
        kernel(**arguments)
        return self._flops

    def _operate(self, run: Callable[..., Any], each: int, /, *args: Any, **kwargs: Any) -> Any:
        result = run(*args, **kwargs)
        is_unknown = any(map(self._is_unknown, args))
        for value in result if isinstance(result, tuple) else (result,):
            if isinstance(value, self.interpreter.module.TensorHandle):
                self._flops[OTHER] += each * value.data.size
                self._made(value, is_unknown or self._is_unknown(value))
        return result

    def _made(self, value: Any, is_unknown: bool = True) -> Any:
        self._spend(1 + value.data.size // _ELEMENTS_IN_A_STEP)
        value.step = self.steps
        if is_unknown:
            self._unknown.add(self.steps)
        return value

    def _spend(self, steps: int) -> None:
        self.steps += steps
        if self.steps > MOST_STEPS:
            raise TooLong

    def _is_unknown(self, value: object) -> bool:
        is_handle = isinstance(value, self.interpreter.module.TensorHandle)
        return is_handle and getattr(value, "step", None) in self._unknown

    def _truth(self, value: Any, caller: FrameType) -> bool:
        """Triton's own functions test a value only to see whether they were given one."""
        is_tritons = caller.f_globals["__name__"].startswith("triton.language")
        if value.shape or (is_tritons and caller.f_code.co_filename != compat.KERNEL_FILE):
            return True
        return bool(self._decide(value).all())

    def _decide(self, value: Any) -> Any:
        self._spend(1)
        self._decisions += 1
        self.has_guessed |= self._is_unknown(value.handle)
        return value.handle.data

    def _range(
        self, arg1: Any, arg2: Any = None, step: Any = None, *hints: object, **options: object
    ) -> Iterator[Any]:
        """A trip that takes no decision does the same work as every other, so only one is run."""
        start, stop = (0, arg1) if arg2 is None else (arg1, arg2)
        trips = range(start, stop, 1 if step is None else step)
        for position, trip in enumerate(trips):
            flops, decisions, first = self._flops.copy(), self._decisions, self.steps + 1
            self._spend(1)
            yield self.interpreter.language.core.to_tensor(trip)
            left = len(trips) - position - 1
            if left and self._skips_loops and decisions == self._decisions:
                self._flops.update({key: n * left for key, n in (self._flops - flops).items()})
                self._unknown.update(range(first, self.steps + 1))  # Later trips would change them.
                self.has_skipped = True
                return

    def _extreme(self, builtin: Any, *values: object) -> Any:
        """The compiler turns Python's `min` and `max` of tensors into operations, not branches."""
        tl = self.interpreter.language
        if not any(isinstance(value, tl.tensor) for value in values):
            return builtin(*values)
        return functools.reduce(tl.minimum if builtin is min else tl.maximum, values)

    def _argument_at(self, pointers: Any) -> int:
        """A masked-out address may lie a little before its tensor, so this rounds."""
        return round(int(pointers.data.flat[0]) / (1 << _ADDRESS_BITS)) - 1

    def _load(self, pointers: Any, mask: Any, other: Any, *hints: object, **more: object) -> Any:
        result = self.interpreter.zeros(pointers.data.shape, pointers.get_element_ty())
        position = self._argument_at(pointers)
        values = None if position in self.stored else self._known.get(position)
        if values is None or values.itemsize != result.data.itemsize:
            return self._made(result)
        offsets = (pointers.data - Pointer(position, None).data_ptr()) // values.itemsize
        is_read = mask.data.astype(bool)
        if (is_read & (offsets >= len(values))).any():
            return self._made(result)
        result.data[...] = 0 if other is None else other.data
        result.data[is_read] = values[offsets[is_read]]
        return result

    def _store(self, pointers: Any, *values: object) -> None:
        self.stored.add(self._argument_at(pointers))

    def _atomic(self, pointers: Any, *values: object) -> Any:
        self._store(pointers)
        dtype = pointers.get_element_ty()
        self._flops[OTHER] += pointers.data.size * dtype.is_floating()
        return self._made(self.interpreter.zeros(pointers.data.shape, dtype))

    def _dot(self, left: Any, right: Any, total: Any, precision: Any, *hints: object) -> Any:
        dtype = left.dtype.scalar.name
        dtype = "tf32" if (dtype, precision.name) == ("fp32", "TF32") else dtype
        return self._product(dtype, left.data.shape[-1], total)

    def _scaled_dot(self, left: Any, scale: object, layout: Any, *rest: Any) -> Any:
        is_packed = layout.name == "E2M1" and rest[-3]  # Two values share a byte along K.
        return self._product(layout.name, left.data.shape[-1] * (1 + is_packed), rest[-1])

    def _product(self, dtype: str, contracted: int, total: Any) -> Any:
        self._flops[dtype] += 2 * total.data.size * contracted
        return self._made(self.interpreter.zeros(total.data.shape, total.dtype.scalar))

    def _cast(self, original: Callable[..., Any], value: Any, target: Any, *mode: object) -> Any:
        """The interpreter converts to and from narrow floats bit by bit, which is slow."""
        if self._is_unknown(value):
            return self._made(self.interpreter.zeros(value.data.shape, target.scalar))
        return original(value, target, *mode)

    def _combine(
        self, reduces: bool, original: Callable[..., Any], operation: Any, inputs: Sequence[Any]
    ) -> Any:
        """The interpreter applies a user's function element by element, which only indices need."""
        tl, first = self.interpreter.language, inputs[0]
        is_float = first.dtype.is_floating()
        is_unknown = is_float or any(self._is_unknown(value.handle) for value in inputs)
        self._flops[OTHER] += first.handle.data.size * is_float
        if not is_unknown:
            results = original(operation, inputs)
        else:
            made = [operation.sum(one) if reduces else operation.cumsum(one)[0] for one in inputs]
            results = tuple(made) if made[1:] else made[0]
        for result in [results] if isinstance(results, tl.tensor) else results:
            self._made(result.handle, is_unknown)
        return results

    def _library_call(self, first: Any, *rest: object, **options: object) -> Any:
        """The interpreter lacks libdevice, whose functions are elementwise, such as tanh."""
        tl = self.interpreter.language
        blocks = [tl.core.to_tensor(value) for value in (first, *rest)]
        like = max(blocks, key=lambda block: block.handle.data.size)
        self._flops[OTHER] += like.handle.data.size * like.dtype.is_floating()
        result = self.interpreter.zeros(like.handle.data.shape, like.dtype)
        return tl.tensor(self._made(result), like.type)
