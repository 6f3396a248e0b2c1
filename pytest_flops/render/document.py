"""A count as plain data: what `to_dict` returns, and what every report is drawn from."""

from __future__ import annotations

from typing import Any

from pytest_flops.model.spec import Spec
from pytest_flops.model.tree import Node, Tree, Uncounted, path_depth


def document(tree: Tree) -> dict[str, Any]:
    modules = {path: _module(node, tree.has_backward) for path, node in tree.nodes.items()}
    return {
        "framework": tree.framework,
        **_figures(tree.root.whole, tree.has_backward),
        "params": tree.root.whole.get("params", 0),
        "trainable_params": tree.root.whole.get("trainable_params", 0),
        "executed": tree.executed,
        "uncounted": [
            {"op": item.op, "module": item.module, "reason": item.reason} for item in tree.uncounted
        ],
        "notes": list(tree.notes),
        "modules": modules,
    }


def _module(node: Node, has_backward: bool) -> dict[str, Any]:
    return {
        "class": node.kind,
        **_figures(node.whole, has_backward),
        "own": _figures(node.own, has_backward),
        "ops": node.ops(),
        "calls": node.calls,
        "params": node.whole.get("params", 0),
        "trainable_params": node.whole.get("trainable_params", 0),
        "inputs": list(map(_array, node.inputs)),
        "outputs": list(map(_array, node.outputs)),
    }


def _figures(tally: dict[str, int], has_backward: bool) -> dict[str, Any]:
    def passes(matmul: bool) -> dict[str, int | None]:
        return {
            which: tally.get("matmul_" * matmul + which, 0)
            if has_backward or which != "backward"
            else None
            for which in ("forward", "backward", "total", "recompute")
        }

    return {**passes(matmul=False), "matmul": passes(matmul=True)}


def _array(spec: Spec) -> dict[str, Any]:
    return {"shape": list(spec.shape), "dtype": spec.dtype}


def costly_modules(count: dict[str, Any], depth: int | None) -> list[tuple[str, dict[str, Any]]]:
    """The root, and the modules that cost or hold anything."""
    return [
        (path, module)
        for path, module in count["modules"].items()
        if (not path or module["total"] or module["params"])
        and (depth is None or path_depth(path) <= depth)
    ]


def remarks(count: dict[str, Any]) -> list[str]:
    """What must stand beside a count's figures."""
    return [*(f"Not counted: {Uncounted(**item)}" for item in count["uncounted"]), *count["notes"]]
