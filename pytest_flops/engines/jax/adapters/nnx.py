"""Flax NNX."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from flax import nnx

from pytest_flops.engines.jax.adapters.instances import Family

if TYPE_CHECKING:
    from pytest_flops.engines.jax.session import Session

_ATTRIBUTE = "_flops_path"


def _attach(module: Any, label: str) -> None:
    if not isinstance(module, Mapping | Sequence):  # it would become one of their items
        vars(module)[_ATTRIBUTE] = label


def _on_merge(session: Session, adopt: Callable[[Any], None]) -> None:
    def merge(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        merged = original(*args, **kwargs)
        if session.is_active:
            for item in merged if isinstance(merged, tuple | list) else [merged]:
                adopt(item)
        return merged

    session.patches.wrap(nnx, "merge", merge)


FAMILY = Family(
    module_type=nnx.Module,
    weights=lambda module, part: [part] if isinstance(part, nnx.Param) else [],
    attach=_attach,
    attached=lambda module: vars(module).get(_ATTRIBUTE),
    evaluation_flags=("deterministic", "use_running_average"),
    on_assembly=_on_merge,
)
