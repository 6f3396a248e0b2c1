"""The private API of JAX that only the rules read, and where its versions differ."""

from __future__ import annotations

import functools
import importlib
import importlib.machinery
import sys
import types
from pathlib import Path
from typing import NamedTuple

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Primitive

from pytest_flops.engines.jax import compat

_JAX_FOLDER = Path(jax.__file__).parent
_library_primitives: set[Primitive] = set()


@functools.cache
def is_library_primitive(primitive: Primitive) -> bool:
    """Return whether JAX or Equinox defines a primitive. A user's own may have the same name."""
    if primitive not in _library_primitives:  # More modules may have been imported by now.
        for name, module in list(sys.modules.items()):
            if name.startswith(("jax.", "equinox.")) and module is not None:
                members = list(vars(module).values())
                _library_primitives.update(m for m in members if issubclass(type(m), Primitive))
    return primitive in _library_primitives


# Where code comes from


@functools.cache
def _within_jax(filename: str) -> str:
    path = Path(filename)
    return path.relative_to(_JAX_FOLDER).as_posix() if path.is_relative_to(_JAX_FOLDER) else ""


def file_in_jax(jaxpr: Jaxpr) -> str:
    """Return the file of the traced function within the `jax` package, or "" if it lies outside."""
    return _within_jax(jaxpr.debug_info.func_filename or "")


def qualified_name(jaxpr: Jaxpr) -> str:
    """Return the name that a traced function of JAX has in its source file.

    The name in the jaxpr would not do, since a kernel's `name=` replaces it.
    """
    info = jaxpr.debug_info
    return _functions_by_line(str(info.func_filename)).get(info.func_lineno or 0, "")


@functools.cache
def _functions_by_line(filename: str) -> dict[int, str]:
    found: dict[int, str] = {}
    pending = [importlib.machinery.SourceFileLoader("kernels", filename).get_code("kernels")]
    while pending:
        if code := pending.pop():
            found.setdefault(code.co_firstlineno, code.co_qualname.replace(".<locals>", ""))
            pending.extend(item for item in code.co_consts if isinstance(item, types.CodeType))
    return found


# Pallas


class Blocked(NamedTuple):
    """An operand of a `pallas_call`, as its kernel saw it before any `vmap`."""

    shape: tuple[int, ...]
    is_whole: tuple[bool, ...]  # This says for each axis whether every block starts at 0.


def blocked_operands(eqn: JaxprEqn) -> dict[int, Blocked]:
    """Return a kernel's blocked operands by their position in the equation.

    The equation's operands start with the sizes of the grid and with scalar indices, which are left
    out.
    """
    mapping = eqn.params["grid_mapping"]
    first = mapping.num_dynamic_grid_bounds + mapping.num_index_operands
    found = {}
    for position, block in enumerate(mapping.block_mappings[: mapping.num_inputs], first):
        index_map = compat.opened(block.index_map_jaxpr)
        mapped = {id(index_map.invars[axis]) for axis in mapping.vmapped_dims}
        axes = zip(eqn.invars[position].aval.shape, index_map.outvars, strict=True)  # type: ignore[attr-defined]
        kept = [(size, isinstance(at, Literal)) for size, at in axes if id(at) not in mapped]
        found[position] = Blocked(tuple(size for size, _ in kept), tuple(at for _, at in kept))
    return found


def mapped_sizes(eqn: JaxprEqn) -> list[int]:
    """Return the lengths of the axes that `vmap` added to a kernel's grid."""
    mapping = eqn.params.get("grid_mapping")
    return [mapping.grid[axis] for axis in mapping.vmapped_dims] if mapping else []


def tensor_core_shapes(eqn: JaxprEqn) -> list[tuple[int, ...]]:
    """Return the shapes of the accumulator and the left factor of `wgmma` or `tcgen05_mma`.

    Each is a reference that may be sliced or transposed. The operands end with the indices of those
    transforms, in the order of the references.
    """
    trees = {key: tree for key, tree in eqn.params.items() if key.endswith("_transforms_tree")}
    indices = sum(tree.num_leaves for tree in trees.values() if tree is not None)
    transformed = importlib.import_module("jax._src.state.types").TransformedRef
    shapes = []

    def read(*operands: jax.Array) -> None:
        leaves = iter(operands[len(operands) - indices :])
        for ref, key in zip(operands, ("acc_transforms_tree", "a_transforms_tree"), strict=False):
            if (tree := trees.get(key)) is not None:
                transforms = tree.unflatten([next(leaves) for _ in range(tree.num_leaves)])
                ref = transformed(ref, tuple(transforms))
            shapes.append(tuple(ref.shape))

    # Both factors may lie in one reference, which a function must not be given twice.
    needed = *eqn.invars[:2], *eqn.invars[len(eqn.invars) - indices :]
    jax.make_jaxpr(read)(*(operand.aval for operand in needed))
    return shapes
