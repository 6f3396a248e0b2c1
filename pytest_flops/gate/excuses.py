"""Why a figure may have grown although the model is no worse, and by how much.

Each excuse is one row of the table in docs/budgets.md. It has a condition, and a bound for each
figure that it can explain. Growth past the bound fails as if there were no excuse.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

from pytest_flops.baseline.figures import MATMUL_OF, public_name
from pytest_flops.gate.difference import Difference, precision, upgrades
from pytest_flops.gate.findings import Level
from pytest_flops.gate.suspects import all_records, math_scores, records
from pytest_flops.model.operation import Phase
from pytest_flops.model.quantities import Combination, Unit, quantity_of
from pytest_flops.model.tree import Tree, unnumbered

_QUARTER = Fraction(1, 4)
_FEW_CALLS = 2
_PADDING = Fraction(1, 10)
_RULES_WITH_KERNELS = 3  # Earlier counting rules assumed fused attention, and no foreach kernels.
_MEMORY = ("activation_bytes", "peak_bytes")

_Bound = Fraction | int


class Excuse(NamedTuple):
    """A circumstance that can explain some growth beyond the tolerance."""

    text: str  # This follows the sentence that gives the growth.
    level: Level
    bound: Callable[[str], _Bound]  # This gives the most that it can add to a figure.


def excuses(difference: Difference, tree: Tree) -> list[Excuse]:
    """Return the excuses whose conditions hold for this count."""
    return [excuse for rule in _RULES for excuse in rule(difference, tree)]


def sufficient(found: Sequence[Excuse], name: str, excess: Fraction) -> list[Excuse]:
    """Return the excuses that cover a figure's excess over its tolerance, alone or together."""
    relevant = [excuse for excuse in found if excuse.bound(name) > 0]
    for chosen in (*([excuse] for excuse in relevant), relevant):
        if excess <= sum(excuse.bound(name) for excuse in chosen):
            return chosen
    return []


def _is_outside_products(difference: Difference, name: str) -> bool:
    """Tell whether this is a figure of FLOPs whose matrix products have stayed as they were."""
    return name in MATMUL_OF and abs(difference.growth(MATMUL_OF[name])) <= difference.allowed(name)


def _is_incidental(name: str) -> bool:
    """Tell whether a figure depends on which operations carry out the model's arithmetic."""
    is_of_operations = quantity_of(name).unit in (Unit.BYTES, Unit.CALLS, Unit.NANOSECONDS)
    return is_of_operations and public_name(name) not in ("attention_kernels", "compiled_graphs")


def _upgrade(difference: Difference, tree: Tree) -> Iterator[Excuse]:
    def bound(name: str) -> _Bound:
        was = difference.before.root[name]
        if _is_outside_products(difference, name):
            return was
        if name == "attention_kernels.efficient":  # Versions differ in what they give to cuDNN.
            return -difference.growth("attention_kernels.cudnn")
        if not _is_incidental(name):
            return 0
        least = _FEW_CALLS if quantity_of(name).unit is Unit.CALLS else 0
        return max(was * _QUARTER, Fraction(least))

    if changed := ", ".join(upgrades(difference.before, difference.after)):
        yield Excuse(f"with other library versions: {changed}", "note", bound)


def _older_rules(difference: Difference, tree: Tree) -> Iterator[Excuse]:
    """Excuse only the kernels that were corrected, since an unchanged entry keeps its version."""
    if difference.before.rules >= _RULES_WITH_KERNELS or tree.framework != "torch":
        return
    scores = queries = lists = 0
    for operation, phase, repeats in all_records(tree):
        if operation.name.startswith("_foreach"):
            lists = max(lists, operation.moved_bytes)
        elif operation.attention and operation.operands and phase is Phase.FORWARD:
            query = operation.operands[0]
            queries += query.nbytes * repeats  # The kernel's layout may force a copy of its result.
            if size := math_scores(operation):
                # This kernel keeps up to three arrays of scores, and its inputs, in float32.
                scores += 3 * (size + 4 * query.size) * repeats
    kept = scores + queries
    bounds = {"activation_bytes": kept, "peak_bytes": kept + lists, "moved_bytes": 10 * scores}
    text = "because pytest-flops now counts the attention and optimizer kernels that a GPU picks"
    yield Excuse(text, "note", lambda name: bounds.get(name, 0))


def _rerouting(difference: Difference, tree: Tree) -> Iterator[Excuse]:
    before, after = difference.before.routing, difference.after.routing
    if before is None or after is None or difference.growth("params"):
        return
    is_same_code = before.operations == after.operations and difference.is_steady("matmul_forward")
    if not is_same_code or before.sizes == after.sizes:
        return
    more_experts, more_load = _growth_of_experts(difference)

    def bound(name: str) -> _Bound:
        is_of_weights = quantity_of(name).combination is Combination.DISTINCT
        if is_of_weights or not (_is_incidental(name) or _is_outside_products(difference, name)):
            return 0
        share = max(more_experts, more_load) if name == "peak_bytes" else more_experts
        return difference.before.root[name] * share

    text = "because the routing of tokens, or another computed value, differs"
    yield Excuse(text, "remark", bound)


def _growth_of_experts(difference: Difference) -> tuple[Fraction, Fraction]:
    """Return the growth that the number of busy experts, and the load of the busiest, allow.

    Each expert that gets a token brings its own syncs, traffic and gradients, and the busiest one
    has the largest temporaries. Experts that are no modules of their own cannot be counted, and
    then figures may double.
    """
    loads: dict[str, tuple[dict[str, int], dict[str, int]]] = defaultdict(lambda: ({}, {}))
    for side, entry in enumerate((difference.before, difference.after)):
        for path, flops in entry.own("matmul_forward").items():
            loads[unnumbered(path)][side][path] = flops
    experts = [(old, new) for old, new in loads.values() if old and new and old != new]
    if not experts:
        return Fraction(1), Fraction(1)
    busy = max(Fraction(len(new), len(old)) for old, new in experts)
    load = max(Fraction(max(new.values()), max(old.values())) for old, new in experts)
    return max(busy - 1, Fraction(0)) + _QUARTER, max(load - 1, Fraction(0)) + _QUARTER


def _lower_precision(difference: Difference, tree: Tree) -> Iterator[Excuse]:
    shift = difference.shift("matmul_by_dtype", to_worse=False)
    if shift is None or shift.target == "tf32":  # TF32 reads float32 arrays as they are.
        return
    is_scaled = precision(shift.target) <= 8
    if difference.fell("weight_bytes") and not is_scaled:
        return  # The whole model was cast, so its products need no copies.
    forward = traffic = largest = flops = 0
    for node in tree.nodes.values():
        for (operation, phase), repeats in node.records.items():
            if operation.work.matmul and operation.product_dtype == shift.target:
                flops += operation.work.matmul * repeats
                traffic += operation.moved_bytes * repeats
                forward += operation.moved_bytes * repeats * (phase is Phase.FORWARD)
                largest = max(largest, operation.moved_bytes)
    # Products that were narrow before have brought no new casts.
    share = Fraction(shift.amount, max(flops, shift.amount))
    # A cast to 16 bits moves three times the bytes that it writes. Eager code scales a factor to
    # 8 bits in about seven steps, most of which make a temporary in float32.
    passes, temporaries = (40, 12) if is_scaled else (4, 2)
    weights = difference.after.figure("weight_bytes") or 4 * difference.after.root["params"]

    def bound(name: str) -> _Bound:
        if name in _MEMORY:  # The narrow copies are at most half the size of the arrays they copy.
            copies = min(forward * share, Fraction(weights + difference.before.root[name], 2))
            return copies + (temporaries * largest if name == "peak_bytes" else 0)
        if name == "moved_bytes" or (is_scaled and _is_outside_products(difference, name)):
            return traffic * share * (passes if name == "moved_bytes" else 8)
        return 0

    yield Excuse("from the casts that lower precision needs", "remark", bound)


def _merging(difference: Difference, tree: Tree) -> Iterator[Excuse]:
    old, new = (entry.own("matmul_forward") for entry in (difference.before, difference.after))
    if len(new) >= len(old) or difference.growth("matmul_forward"):
        return
    # The backward pass joins the gradients of a merged layer's pieces, which copies them once.
    copies = sum(
        2 * operation.moved_bytes * repeats
        for operation, phase, repeats in records(tree, difference.after, new.keys() - old.keys())
        if operation.work.matmul and phase is Phase.FORWARD
    )
    yield Excuse("from merging layers", "remark", lambda name: copies * (name == "moved_bytes"))


def _compilation(difference: Difference, tree: Tree) -> Iterator[Excuse]:
    was, now = difference.figures("compiled_graphs")
    if not now or difference.grew("seconds"):
        return
    root = difference.after.root
    is_more = not was or (now != was and any(map(difference.fell, ("launches", "seconds"))))

    def bound(name: str) -> _Bound:
        if name in MATMUL_OF and not name.endswith("forward"):
            # The partitioner redoes cheap forward work to save less. A checkpoint around compiled
            # code also redoes its last products, before which eager code would have stopped.
            redone = max(difference.growth("matmul_recompute"), 0) if is_more else 0
            if difference.growth(MATMUL_OF[name]) <= redone + difference.allowed(name):
                return root["forward"] - root["matmul_forward"] + min(redone, root["forward"])
        if name == "graph_breaks" and not was:  # A break only falls back to what ran before.
            return root[name]
        return difference.before.root[name] * _QUARTER if name in _MEMORY and is_more else 0

    yield Excuse("because the model is compiled", "remark", bound)


def padding(difference: Difference) -> Fraction:
    """Return the share by which sizes may have been padded to make the step faster."""
    is_padded = all(difference.growth(name) < 0 for name in ("slowdowns.alignment", "seconds"))
    return _PADDING if is_padded else Fraction(0)


def _padding(difference: Difference, tree: Tree) -> Iterator[Excuse]:
    def bound(name: str) -> _Bound:
        is_size = quantity_of(name).unit is not Unit.CALLS
        return difference.before.root[name] * share if is_size else 0

    if share := padding(difference):
        yield Excuse("because sizes are now aligned, which makes the step faster", "remark", bound)


def _overlap(difference: Difference, tree: Tree) -> Iterator[Excuse]:
    def bound(name: str) -> _Bound:
        is_split_up = public_name(name) == "collectives" and difference.before.root[name]
        return difference.growth(name) if is_split_up else 0

    is_faster = all(difference.growth(name) < 0 for name in ("seconds.communication", "seconds"))
    if is_faster and difference.has("collective_bytes") and not difference.grew("collective_bytes"):
        yield Excuse("because the same bytes now overlap with work", "remark", bound)


# A figure is given the first excuse that covers it, so those that make a note come last.
_RULES = (
    _rerouting,
    _lower_precision,
    _merging,
    _compilation,
    _padding,
    _overlap,
    _older_rules,
    _upgrade,
)
