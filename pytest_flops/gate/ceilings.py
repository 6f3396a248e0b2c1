"""The rules that need no baseline: ceilings, `max_order` and hidden work."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping

from pytest_flops.baseline.figures import figure_label, public_name
from pytest_flops.common.errors import FlopsError, did_you_mean
from pytest_flops.common.folding import folded
from pytest_flops.common.text import percent_change
from pytest_flops.gate import suspects
from pytest_flops.gate.amounts import Amount, spelt, spelt_pair
from pytest_flops.gate.attribution import largest_shares, named, peak_lines, table
from pytest_flops.gate.budget import Budget
from pytest_flops.gate.findings import Finding
from pytest_flops.gate.opening import memory_use, with_article
from pytest_flops.model.patterns import module_pattern
from pytest_flops.model.quantities import FLOP_FIGURES, Combination, quantity_of
from pytest_flops.model.tree import Node, Tree, Uncounted, module_label

# This takes a path, a dim, a figure, and whether to look at products alone and at the module's own
# work. It returns the power at which that figure grows with the dim.
Order = Callable[[str, str, str, bool, bool], float]


_NAME_A_DEVICE = (
    "Name one with flops.using(device='h100'), fake_device or the ini key flops_device."
)


def check(tree: Tree, budget: Budget, order: Order) -> list[Finding]:
    findings: list[Finding | None] = []
    for name, ceiling in budget.ceilings.items():
        findings.append(_not_known(tree, name) or _over_whole(tree, budget, name, ceiling))
    if budget.fits:
        findings.append(_does_not_fit(tree))
    for pattern in budget.modules:
        findings.extend(_over_modules(tree, budget, pattern))
    for dim, limits in budget.max_order.items():
        findings.extend(_too_steep(tree, budget, dim, name, order) for name in limits)
    findings.extend(_uncounted(tree, budget))
    findings.extend(Finding(note, level="note") for note in tree.notes)
    tracked = {
        name: why
        for name, why in tree.unknown.items()
        if budget.track is None or name in budget.track
    }
    remarks = [*tree.remarks, *why_unknown(tracked)]
    findings.extend(Finding(remark, level="remark") for remark in remarks)
    return list(filter(None, findings))


def why_unknown(reasons: Mapping[str, str]) -> list[str]:
    """Return a sentence for each reason, with the quantities that it leaves unknown."""
    names = defaultdict(list)
    for name, reason in reasons.items():
        names[reason].append(name)
    return [
        f"{', '.join(found)} {'are' if len(found) > 1 else 'is'} unknown: {reason}"
        for reason, found in names.items()
    ]


def _not_known(tree: Tree, name: str, of: str = "") -> Finding | None:
    quantity = quantity_of(name)
    if quantity.needs_device and tree.device is None:
        return Finding(f"{name}{of} has a ceiling, but no device is named", [_NAME_A_DEVICE])
    if reason := tree.unknown.get(quantity.family):
        advice = ["Name a device that has an estimate, or limit moved_bytes and the FLOPs instead."]
        details = [reason, *advice * (quantity.name == "seconds")]
        return Finding(f"{name}{of} has a ceiling, but it is unknown", details)
    if reason := tree.undivided.get(quantity.family):
        return Finding(f"{name}{of} has a ceiling, but one device's share is unknown", [reason])
    # Without a backward pass, `total` and `recompute` have figures, but a ceiling on them was meant
    # for both passes.
    which = name.rpartition(".")[2]
    needs_backward = quantity.needs_backward or (which in FLOP_FIGURES and which != "forward")
    if tree.has_backward or not needs_backward:
        return None
    return Finding(
        f"{name}{of} has a ceiling, but the backward pass was not counted",
        ["Count it (outside no_grad, without backward=False), or remove this ceiling."],
    )


def _does_not_fit(tree: Tree) -> Finding | None:
    if tree.device is None:
        return Finding("fits=True is required, but no device is named", [_NAME_A_DEVICE])
    if tree.fits is None:
        reasons = why_unknown({name: why for name, why in tree.unknown.items() if "bytes" in name})
        return Finding("fits=True is required, but the step's memory is unknown", reasons)
    if tree.fits:
        return None
    return Finding(
        f"the step does not fit {with_article(tree.device.label)}: it needs {memory_use(tree)}, "
        "and the driver takes a share too",
        [
            *peak_lines(tree),
            "Use a smaller batch, checkpointing or more sharding. report.largest('batch') gives "
            "the largest size of a named dim that fits.",
        ],
    )


def _over_whole(tree: Tree, budget: Budget, name: str, ceiling: Amount) -> Finding | None:
    held = budget.held(name, ceiling.is_matmul)
    figure = tree.figure(tree.root, held) or 0
    if figure <= ceiling.value:
        return None
    now, limit = spelt_pair(held, figure, ceiling.value)
    excess = f" ({percent_change(ceiling.value, figure)})" if ceiling.value else ""
    calls = suspects.sources(suspects.all_records(tree), held)
    advice = f"Make the model cheaper, or raise {public_name(name)}= in its flops_budget marker."
    return Finding(
        f"{figure_label(held)} is {now}, over its ceiling of {limit}{excess}",
        [*largest_shares(tree, held), *suspects.source_lines(calls), advice],
    )


def _matching(tree: Tree, pattern: str) -> list[Node]:
    matches = module_pattern(pattern).fullmatch
    paths = list(filter(matches, tree.nodes))
    # An alias has a wrapper's extra segment. If `*` could match that segment, a pattern for the
    # children would also match their parent, so such aliases count only if no path matches.
    aliases = [
        path
        for alias, path in tree.aliases.items()
        if matches(alias) and (not paths or alias.rpartition(".")[2] == path.rpartition(".")[2])
    ]
    return [tree.nodes[path] for path in dict.fromkeys([*paths, *aliases]) if path in tree.nodes]


def _over_modules(tree: Tree, budget: Budget, pattern: str) -> Iterator[Finding]:
    nodes = _matching(tree, pattern)
    if not nodes:
        advice = (
            "* stands for one segment of a path and ** for any; report.table() lists the paths."
        )
        guess = did_you_mean(pattern, tree.nodes)
        yield Finding(f"the pattern {pattern!r} in modules= matches no module.{guess}", [advice])
        return
    for name, ceiling in budget.modules[pattern].items():
        if finding := _not_known(tree, name, f" of {pattern!r}"):
            yield finding
            continue
        held, limit = budget.held(name, ceiling.is_matmul), ceiling.value
        over = defaultdict(list)
        for node in nodes:
            if (figure := tree.figure(node, held) or 0) > limit:
                over[figure].append(node.path)
        rows = [
            (module_label(label), *spelt_pair(held, limit, figure), percent_change(limit, figure))
            for figure in sorted(over, reverse=True)
            for label, _ in folded(over[figure])
        ]
        if rows:
            yield Finding(
                f"{figure_label(held)} of {pattern!r} is over its ceiling of {spelt(held, limit)}",
                [
                    *table(("module", "ceiling", "each", "over"), rows),
                    "Make these cheaper, or raise their ceiling in the marker's modules=.",
                ],
            )


def _too_steep(tree: Tree, budget: Budget, dim: str, name: str, order: Order) -> Finding | None:
    limit, held = budget.max_order[dim][name], budget.held(name)
    has_modules = quantity_of(name).combination is not Combination.PEAK
    try:
        whole = order("", dim, name, held != name, False)
        if whole <= limit:
            return None
        steep = defaultdict(list)
        for path in tree.nodes if has_modules else ():
            if (power := order(path, dim, name, held != name, True)) > limit:
                steep[power].append(path)
    except FlopsError as error:
        return Finding(f"max_order cannot be checked for {dim!r}", str(error).splitlines())
    rows = [
        (module_label(label), str(power))
        for power in sorted(steep, reverse=True)
        for label, _ in folded(steep[power])
    ]
    culprits = "these" if rows else "the model"
    return Finding(
        f"{figure_label(held)} grows with {dim} at order {whole}, over its max_order of {limit}",
        [
            *table(("module", "order"), rows),
            f"Make {culprits} scale better with {dim}, or raise max_order= in the marker.",
        ],
    )


def _uncounted(tree: Tree, budget: Budget) -> Iterator[Finding]:
    places = defaultdict(list)
    for item in tree.uncounted:
        if not budget.allows(item.op):
            places[item._replace(module="")].append(item.module)
    for item, paths in places.items():
        headline = f"{item.op} in {named(paths)} was not counted: {item.reason}"
        allow = f"@pytest.mark.flops_budget(allow_uncounted=[{item.op!r}])"
        if item.hidden:
            yield Finding(headline, [*_declaration(item), f"Or leave it uncounted: {allow}"])
        else:
            yield Finding(headline, [f"To accept that: {allow}"], "note")


def _declaration(item: Uncounted) -> list[str]:
    if item.target is None:
        return []
    return [
        "Declare its cost, in conftest.py for example:",
        "    from pytest_flops import Cost, register_cost",
        "",
        f"    @register_cost({item.target})",
        "    def _(*args, **kwargs):  # arrays arrive as specs, with .shape and .size",
        "        flops = ...",
        "        return Cost(matmul=flops, backward=Cost(matmul=2 * flops))",
    ]
