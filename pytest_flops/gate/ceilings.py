"""The rules that need no baseline: ceilings, `max_order` and hidden work."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator

from pytest_flops.baseline.entry import Entry
from pytest_flops.common.errors import FlopsError, did_you_mean
from pytest_flops.common.text import change, first_few, folded, rounded, told_apart
from pytest_flops.gate import movers
from pytest_flops.gate.amounts import Amount
from pytest_flops.gate.budget import CEILINGS, Budget, module_pattern
from pytest_flops.gate.findings import Finding, figure_name
from pytest_flops.model.tree import Node, Tree, Uncounted, module_label

# (path, dim, matmul, own) -> the power at which that module's forward cost grows
Order = Callable[[str, str, bool, bool], float]


def check(tree: Tree, budget: Budget, order: Order) -> list[Finding]:
    findings: list[Finding | None] = []
    for which in CEILINGS:
        if (ceiling := getattr(budget, which)) is not None:
            findings.append(_not_counted(tree, which) or _over_whole(tree, budget, which, ceiling))
    for pattern in budget.modules:
        findings.extend(_over_modules(tree, budget, pattern))
    for dim in budget.max_order:
        findings.append(_too_steep(tree, budget, dim, order))
    findings.extend(_uncounted(tree, budget))
    findings.extend(Finding(note, is_note=True) for note in tree.notes)
    return list(filter(None, findings))


def _figure(node: Node, which: str, matmul: bool) -> int:
    return node.whole.get(which if which == "params" else "matmul_" * matmul + which, 0)


def _not_counted(tree: Tree, which: str, of: str = "") -> Finding | None:
    if tree.has_backward or which not in ("backward", "total"):
        return None
    return Finding(
        f"{which}{of} has a ceiling, but the backward pass was not counted",
        ["Count it (outside no_grad, without backward=False), or limit forward alone."],
    )


def _over_whole(tree: Tree, budget: Budget, which: str, ceiling: Amount) -> Finding | None:
    matmul = ceiling.is_matmul or budget.metric == "matmul"
    figure = _figure(tree.root, which, matmul)
    if figure <= ceiling.value:
        return None
    if which == "params":
        dearest = movers.share_table(which, _own_params(tree))
    else:
        dearest = movers.dearest_table(Entry.of(tree), which, matmul)
    now, limit = told_apart(figure, ceiling.value)
    excess = f" ({change(ceiling.value, figure)})" if ceiling.value else ""
    return Finding(
        f"{figure_name(which, matmul)} is {now}, over its ceiling of {limit}{excess}",
        [*dearest, f"Make the model cheaper, or raise {which}= in its flops_budget marker."],
    )


def _own_params(tree: Tree) -> dict[str, int]:
    sizes: dict[str, int] = defaultdict(int)
    seen = set()
    for path, node in tree.nodes.items():
        for weight, figures in node.weights.items():
            size = figures["params"]
            if size and weight not in seen:
                seen.add(weight)
                sizes[path] += size
    return sizes


def _over_modules(tree: Tree, budget: Budget, pattern: str) -> Iterator[Finding]:
    matches = module_pattern(pattern).fullmatch
    nodes = [node for path, node in tree.nodes.items() if matches(path)]
    if not nodes:
        advice = (
            "* stands for one segment of a path and ** for any; report.table() lists the paths."
        )
        guess = did_you_mean(pattern, tree.nodes)
        yield Finding(f"the pattern {pattern!r} in modules= matches no module.{guess}", [advice])
        return
    for which, ceiling in budget.modules[pattern].items():
        if finding := _not_counted(tree, which, f" of {pattern!r}"):
            yield finding
            continue
        matmul = ceiling.is_matmul or budget.metric == "matmul"
        over = defaultdict(list)
        for node in nodes:
            if (figure := _figure(node, which, matmul)) > ceiling.value:
                over[figure].append(node.path)
        rows = [
            (module_label(label), *told_apart(ceiling.value, figure), change(ceiling.value, figure))
            for figure in sorted(over, reverse=True)
            for label, _ in folded(over[figure])
        ]
        if rows:
            yield Finding(
                f"{figure_name(which, matmul)} of {pattern!r} is over its ceiling of "
                f"{rounded(ceiling.value)}",
                [
                    *movers.table(("module", "ceiling", "each", "over"), rows),
                    "Make these cheaper, or raise their ceiling in the marker's modules=.",
                ],
            )


def _too_steep(tree: Tree, budget: Budget, dim: str, order: Order) -> Finding | None:
    limit, matmul = budget.max_order[dim], budget.metric == "matmul"
    try:
        whole = order("", dim, matmul, False)
        if whole <= limit:
            return None
        steep = defaultdict(list)
        for path in tree.nodes:
            if (power := order(path, dim, matmul, True)) > limit:
                steep[power].append(path)
    except FlopsError as error:
        return Finding(f"max_order cannot be checked for {dim!r}", str(error).splitlines())
    rows = [
        (module_label(label), str(power))
        for power in sorted(steep, reverse=True)
        for label, _ in folded(steep[power])
    ]
    return Finding(
        f"{figure_name('forward', matmul)} grows with {dim} at order {whole}, "
        f"over its max_order of {limit}",
        [
            *movers.table(("module", "order"), rows),
            f"Make these scale better with {dim}, or raise max_order= in the marker.",
        ],
    )


def _uncounted(tree: Tree, budget: Budget) -> Iterator[Finding]:
    places = defaultdict(list)
    for item in tree.uncounted:
        if not budget.allows(item.op):
            places[item._replace(module="")].append(item.module)
    for item, paths in places.items():
        where = first_few([module_label(label) for label, _ in folded(paths)], 3)
        headline = f"{item.op} in {where} was not counted: {item.reason}"
        allow = f"@pytest.mark.flops_budget(allow_uncounted=[{item.op!r}])"
        if item.hidden:
            yield Finding(headline, [*_declaration(item), f"Or leave it uncounted: {allow}"])
        else:
            yield Finding(headline, [f"To accept that: {allow}"], is_note=True)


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
