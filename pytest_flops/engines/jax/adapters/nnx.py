"""The modules and variables of Flax NNX."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from flax import nnx

from pytest_flops.engines.jax.adapters.instances import Family
from pytest_flops.engines.jax.arrays import ARRAYS
from pytest_flops.engines.jax.tracing.arguments import Graphs, Merge
from pytest_flops.engines.jax.tracing.protocol import Role, TraceContext

_ATTRIBUTE = "_flops_path"
# Newer versions can also treat objects as trees, which would untie what they share.
_AS_GRAPH = {"graph": True} if "graph" in inspect.signature(nnx.split).parameters else {}
_merge = nnx.merge  # This is the function from before a trace patches it.


def _attach(module: Any, label: str) -> None:
    if not isinstance(module, Mapping | Sequence):  # The label would become one of their items.
        vars(module)[_ATTRIBUTE] = label


def _on_merge(context: TraceContext, adopt: Callable[[Any], None]) -> None:
    def merge(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        merged = original(*args, **kwargs)
        if context.activity.is_on:
            for item in merged if isinstance(merged, tuple | list) else [merged]:
                adopt(item)
        return merged

    context.patches.wrap(nnx, "merge", merge)


def _role(module: object, part: object) -> Role | None:
    if isinstance(part, nnx.OptState):
        return Role.OPTIMIZER_STATE
    if isinstance(part, nnx.Param):
        return Role.TRAINABLE
    is_buffer = isinstance(part, (nnx.Variable, *ARRAYS)) and not isinstance(part, nnx.RngState)
    return Role.BUFFER if is_buffer else None


def _split(nodes: list[object]) -> tuple[object, Merge]:
    graphdef, state = nnx.split(nodes, **_AS_GRAPH)
    return _without_refs(state), lambda state: _merge(graphdef, state)


def _without_refs(tree: object) -> object:
    return jax.tree.map(
        lambda item: _without_ref(item) if isinstance(item, nnx.Variable) else item,
        tree,
        is_leaf=lambda item: isinstance(item, nnx.Variable | nnx.Pytree),
    )


def _without_ref(item: Any) -> object:
    """Make a variable hold its array directly. It does the same work, and can be differentiated."""
    modes = {mode: False for mode in ("ref", "hijax") if getattr(item, mode, False) is True}
    if modes:
        return item.copy(**modes)
    return jax.tree.map(lambda leaf: leaf[...] if isinstance(leaf, jax.Ref) else leaf, item)


GRAPHS = Graphs(
    node_types=(nnx.Pytree,),
    variable_types=(nnx.Variable,),
    state=lambda node: nnx.state(node, **_AS_GRAPH),
    split=_split,
    without_refs=_without_refs,
)
FAMILY = Family(
    module_type=nnx.Module,
    role=_role,
    attach=_attach,
    attached=lambda module: vars(module).get(_ATTRIBUTE),
    evaluation_flags=("deterministic", "use_running_average"),
    on_assembly=_on_merge,
)
