"""A count as plain data: what `to_dict` returns, and what every report is drawn from."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, TypedDict, TypeVar, cast

from pytest_flops.baseline.figures import PROGRAM_OF, RECORDED, UNCOUNTED, is_matmul_part
from pytest_flops.gate.ceilings import why_unknown
from pytest_flops.gate.opening import opening
from pytest_flops.model.peak import Moment, Peak
from pytest_flops.model.quantities import FLOP_FIGURES, QUANTITIES, Combination, flops_name
from pytest_flops.model.spec import Spec
from pytest_flops.model.tree import Node, Tree, Uncounted, path_depth

_INTERNAL = "slowdowns"  # This quantity only helps the gate to word a cause.
_SECOND = 10**9  # The tree keeps time in nanoseconds.
_Module = TypeVar("_Module")


class ByPath(dict[str, _Module]):
    """This dict lists each module once, and also finds it by a path with wrappers' segments."""

    def __init__(self, modules: Mapping[str, _Module], aliases: Mapping[str, str]) -> None:
        super().__init__(modules)
        self._aliases = aliases

    def __missing__(self, path: str) -> _Module:
        return self[self._aliases[path]]

    def __contains__(self, path: object) -> bool:
        return super().__contains__(path) or path in self._aliases

    def get(self, path: str, default: Any = None, /) -> Any:
        return self[path] if path in self else default  # noqa: SIM401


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
    seconds: float | None
    seconds_by_bound: dict[str, float] | None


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
    by_kind: dict[str, int]


class PeakData(MomentData):
    """The fullest moment, and the course of memory over the step."""

    timeline: list[MomentData]


class UncountedData(TypedDict):
    """An operation whose cost is unknown."""

    op: str
    module: str
    reason: str


class Document(FiguresData):
    """A whole count."""

    framework: str
    device: str | None
    estimate: str | None  # Every report on a named device opens with this sentence.
    fits: bool | None
    unmeasured_share: float | None
    peak: PeakData | None
    executed: bool
    uncounted: list[UncountedData]
    notes: list[str]
    remarks: list[str]
    unknown: dict[str, str]  # This says why each unknown quantity is unknown.
    modules: dict[str, ModuleData]
    aliases: dict[str, str]  # This maps a path with wrappers' segments to its module's path.


def _places() -> dict[str, tuple[str, ...]]:
    """Return the keys that lead to each quantity. They match the attributes of a Report."""
    nested = {
        flops_name(which, matmul, each): ("per_device",) * each + ("matmul",) * matmul + (which,)
        for each in (False, True)
        for matmul in (False, True)
        for which in FLOP_FIGURES
    }
    return {name: nested.get(name, (name,)) for name in QUANTITIES if name != _INTERNAL}


_PLACES = _places()


def document(tree: Tree, compared: str = "") -> Document:
    """Lay out a count. `compared` is the gate's opening, which has the baseline's time too."""
    figures = _Figures(tree)
    modules = {path: _module(node, figures) for path, node in tree.nodes.items()}
    aliases = {
        alias: path
        for alias, path in tree.aliases.items()
        if path in modules and alias not in modules
    }
    return {
        "framework": tree.framework,
        "device": None if tree.device is None else tree.device.name,
        "estimate": estimate(tree, compared),
        "fits": tree.fits,
        "unmeasured_share": tree.unmeasured_share if tree.is_known("seconds") else None,
        **figures.of(tree.root, is_whole_model=True),
        "peak": _peak(tree.peak) if tree.peak and tree.is_known("peak_bytes") else None,
        "executed": tree.executed,
        "uncounted": [
            {"op": item.op, "module": item.module, "reason": item.reason} for item in tree.uncounted
        ],
        "notes": list(tree.notes),
        "remarks": [*tree.remarks, *dict.fromkeys(tree.unknown.values())],
        "unknown": dict(tree.unknown),
        "modules": ByPath(modules, aliases) if aliases else modules,
        "aliases": aliases,
    }


def estimate(tree: Tree, compared: str = "") -> str | None:
    """Word a named device's time and memory, and how much of the time was never measured."""
    if tree.device is None:
        return None
    sentences = [f"{compared or opening(tree)}."]
    if tree.fits is False:
        sentences.append("The step does not fit.")
    if tree.is_known("seconds"):
        share = tree.unmeasured_share
        amount = "Under 1%" if 0 < share < 0.01 else f"{share:.0%}"
        sentences.append(f"{amount} of the time rests on no measurement.")
    return " ".join(sentences)


class _Figures:
    """This class lays out the quantities of one tree's nodes."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._known = set(filter(tree.is_known, QUANTITIES))

    def of(self, node: Node, own: bool = False, is_whole_model: bool = False) -> FiguresData:
        figures = node.own if own else node.whole
        data: dict[str, Any] = {}
        for name, (*outer, key) in _PLACES.items():
            quantity = QUANTITIES[name]
            if quantity.combination is Combination.PEAK and not is_whole_model:
                continue
            if quantity.family in self._tree.unknown:
                data[quantity.family] = None
                continue
            holder = data
            for step in outer:
                holder = holder.setdefault(step, {})
            if quantity.is_split:
                holder[key] = self._tree.parts(node, name, own)
            else:
                holder[key] = figures.get(name, 0) if name in self._known else None
        parts = data["seconds"]
        data["seconds"] = None if parts is None else figures.get("seconds", 0) / _SECOND
        data["seconds_by_bound"] = parts and {bound: n / _SECOND for bound, n in parts.items()}
        return cast(FiguresData, data)  # Its keys come from the table of quantities.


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
    return {**_moment(peak), "timeline": list(map(_moment, peak.timeline))}


def _moment(moment: Moment | Peak) -> MomentData:
    return {
        "bytes": moment.bytes,
        "module": moment.module,
        "phase": moment.phase,
        "by_kind": dict(moment.by_kind),
    }


def _value(data: FiguresData, name: str) -> object:
    value: object = data
    for key in _PLACES.get(name, (name,)):
        value = value.get(key) if isinstance(value, Mapping) else None
    return value


def figure_in(data: FiguresData, name: str) -> int | None:
    """Return a quantity, or one part of a split one, in the unit that the tree has for it."""
    quantity, _, part = (name, "", "") if name in QUANTITIES else name.partition(".")
    if quantity == "seconds" and (bounds := data["seconds_by_bound"]) is not None:
        return round(_SECOND * (bounds.get(part, 0) if part else data["seconds"] or 0))
    value = _value(data, quantity)
    if isinstance(value, Mapping):
        value = value.get(part, 0) if part else sum(value.values())
    return value if isinstance(value, int) else None


def figure_names(count: Document) -> Iterator[str]:
    """Yield the figures to show of a count: its time first, and a split quantity as its parts."""
    if (bounds := count["seconds_by_bound"]) is not None:
        yield from ("seconds", *(f"seconds.{bound}" for bound in bounds))
    for name in RECORDED:
        value = _value(count, name)
        is_repeated = name in PROGRAM_OF and value == _value(count, PROGRAM_OF[name])
        if isinstance(value, Mapping) and value:
            yield from (f"{name}.{part}" for part in value)
        elif value is None or is_repeated or is_matmul_part(name):
            continue
        elif name not in {"seconds", *UNCOUNTED}:
            yield name


def bound_of(*modules: FiguresData) -> str:
    """Name what bounds the largest part of these modules' time, or nothing if they take none."""
    times: defaultdict[str, float] = defaultdict(float)
    for module in modules:
        for bound, time in (module["seconds_by_bound"] or {}).items():
            times[bound] += time
    return max(times, key=times.__getitem__, default="")


def caveats(count: Document) -> list[str]:
    """Return what a report must say beside a count's figures, lest they mislead."""
    return [
        *(
            f"Not counted: {Uncounted(item['op'], item['module'], item['reason'])}"
            for item in count["uncounted"]
        ),
        *count["notes"],
        *(remark for remark in count["remarks"] if remark not in count["unknown"].values()),
        *why_unknown(count["unknown"]),
    ]


def costly_modules(count: Document, depth: int | None) -> list[tuple[str, ModuleData]]:
    """Return the root, and the modules down to `depth` that cost or hold anything."""
    names = [name for name in figure_names(count) if count["modules"][""].get(name)]
    return [
        (path, module)
        for path, module in count["modules"].items()
        if (not path or module["total"] or any(module.get(name) for name in names))
        and (depth is None or path_depth(path) <= depth)
    ]
