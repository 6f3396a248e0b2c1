"""A count as plain data: what `to_dict` returns, and what every report is drawn from."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, TypedDict, cast

from pytest_flops.baseline.figures import PROGRAM_OF, RECORDED, is_matmul_part
from pytest_flops.gate.ceilings import why_unknown
from pytest_flops.model.peak import Peak
from pytest_flops.model.quantities import FLOP_FIGURES, QUANTITIES, Combination, flops_name
from pytest_flops.model.spec import Spec
from pytest_flops.model.tree import Node, Tree, Uncounted, path_depth


class FlopsData(TypedDict):
    """FLOPs by pass."""

    forward: int
    backward: int | None
    total: int
    recompute: int


class FiguresData(FlopsData):
    """The figures that every count has. Each other quantity stands beside them, by its name."""

    matmul: FlopsData
    params: int
    trainable_params: int


class ArrayData(TypedDict):
    """An input or an output."""

    shape: list[int]
    dtype: str


_Classified = TypedDict("_Classified", {"class": str})


class ModuleData(FiguresData, _Classified):
    """One module's figures, its children's included."""

    own: FiguresData
    ops: dict[str, int]
    calls: int
    inputs: list[ArrayData]
    outputs: list[ArrayData]


class MomentData(TypedDict):
    """The bytes that are alive while a module runs in one pass."""

    bytes: int
    module: str
    phase: str


class PeakData(MomentData):
    """The fullest moment, what its bytes are for, and the course of memory over the step."""

    by_kind: dict[str, int]
    timeline: list[MomentData]


class UncountedData(TypedDict):
    """An operation whose cost is unknown."""

    op: str
    module: str
    reason: str


class Document(FiguresData):
    """A whole count."""

    framework: str
    peak: PeakData | None
    executed: bool
    uncounted: list[UncountedData]
    notes: list[str]
    remarks: list[str]
    unknown: dict[str, str]  # why, by quantity
    modules: dict[str, ModuleData]


def _places() -> dict[str, tuple[str, ...]]:
    """The keys that lead to each quantity, which are the attributes that lead to it in a report."""
    nested = {
        flops_name(which, matmul, each): ("per_device",) * each + ("matmul",) * matmul + (which,)
        for each in (False, True)
        for matmul in (False, True)
        for which in FLOP_FIGURES
    }
    return {name: nested.get(name, (name,)) for name in QUANTITIES}


_PLACES = _places()


def document(tree: Tree) -> Document:
    figures = _Figures(tree)
    return {
        "framework": tree.framework,
        **figures.of(tree.root, is_whole_model=True),
        "peak": _peak(tree.peak) if tree.peak and tree.is_known("peak_bytes") else None,
        "executed": tree.executed,
        "uncounted": [
            {"op": item.op, "module": item.module, "reason": item.reason} for item in tree.uncounted
        ],
        "notes": list(tree.notes),
        "remarks": [*tree.remarks, *dict.fromkeys(tree.unknown.values())],
        "unknown": dict(tree.unknown),
        "modules": {path: _module(node, figures) for path, node in tree.nodes.items()},
    }


class _Figures:
    """Lays out the quantities of one tree's nodes."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._known = set(filter(tree.is_known, QUANTITIES))

    def of(self, node: Node, own: bool = False, is_whole_model: bool = False) -> FiguresData:
        figures = node.own if own else node.whole
        data: dict[str, Any] = {}
        for name, quantity in QUANTITIES.items():
            if quantity.combination is Combination.PEAK and not is_whole_model:
                continue
            if quantity.family in self._tree.unknown:
                data[quantity.family] = None
                continue
            *outer, key = _PLACES[name]
            holder = data
            for step in outer:
                holder = holder.setdefault(step, {})
            if quantity.is_split:
                holder[key] = self._tree.parts(node, name, own)
            else:
                holder[key] = figures.get(name, 0) if name in self._known else None
        return cast(FiguresData, data)  # its keys come from the table of quantities


def _module(node: Node, figures: _Figures) -> ModuleData:
    return {
        "class": node.kind,
        **figures.of(node),
        "own": figures.of(node, own=True),
        "ops": node.ops(),
        "calls": node.calls,
        "inputs": list(map(_array, node.inputs)),
        "outputs": list(map(_array, node.outputs)),
    }


def _array(spec: Spec) -> ArrayData:
    return {"shape": list(spec.shape), "dtype": spec.dtype}


def _peak(peak: Peak) -> PeakData:
    return {
        "bytes": peak.bytes,
        "module": peak.module,
        "phase": peak.phase,
        "by_kind": dict(peak.by_kind),
        "timeline": [
            {"bytes": moment.bytes, "module": moment.module, "phase": moment.phase}
            for moment in peak.timeline
        ],
    }


def _value(data: FiguresData, name: str) -> object:
    value: object = data
    for key in _PLACES[name]:
        value = value.get(key) if isinstance(value, Mapping) else None
    return value


def figure_in(data: FiguresData, name: str) -> int | None:
    """A quantity, or one part of a split one, by its name."""
    quantity, _, part = (name, "", "") if name in QUANTITIES else name.partition(".")
    value = _value(data, quantity)
    if isinstance(value, Mapping):
        value = value.get(part, 0) if part else sum(value.values())
    return value if isinstance(value, int) else None


def figure_names(count: Document) -> Iterator[str]:
    """The figures to show of a count: those it knows, with a split quantity as its parts."""
    for name in RECORDED:
        value = _value(count, name)
        is_repeated = name in PROGRAM_OF and value == _value(count, PROGRAM_OF[name])
        if isinstance(value, Mapping) and value:
            yield from (f"{name}.{part}" for part in value)
        elif value is not None and not is_repeated and not is_matmul_part(name):
            yield name


def costly_modules(count: Document, depth: int | None) -> list[tuple[str, ModuleData]]:
    """The root, and the modules that cost or hold anything."""
    names = [name for name in figure_names(count) if count["modules"][""].get(name)]
    return [
        (path, module)
        for path, module in count["modules"].items()
        if (not path or module["total"] or any(module.get(name) for name in names))
        and (depth is None or path_depth(path) <= depth)
    ]


def caveats(count: Document) -> list[str]:
    """What must stand beside a count's figures."""
    return [
        *(
            f"Not counted: {Uncounted(item['op'], item['module'], item['reason'])}"
            for item in count["uncounted"]
        ),
        *count["notes"],
        *(remark for remark in count["remarks"] if remark not in count["unknown"].values()),
        *why_unknown(count["unknown"]),
    ]
