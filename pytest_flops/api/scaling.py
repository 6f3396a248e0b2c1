"""Cost as a function of named dims, worked out from counts at other sizes."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import TYPE_CHECKING

from pytest_flops.api import fitting
from pytest_flops.common.errors import ArgumentError, FlopsError, reject_unknown
from pytest_flops.meters.sums import readings
from pytest_flops.model.quantities import Combination, quantity_of
from pytest_flops.model.tree import Tree, module_label, unnumbered

if TYPE_CHECKING:
    import sympy

# The largest size tried is at least this, so that the last few lie beyond an attention window.
REACH = 1 << 15
REACH_WITH_MASKS = 1 << 13  # Masks are really built, and they grow with the square of the size.
# A model that loops over the dim in Python is counted only up to this many operations.
_MOST_STEPS = 50_000
_MULTIPLES = (8, 7, 6, 5, 4)

Sizes = Mapping[str, int]


class Scaling:
    """Counts one model again at other sizes, on demand, and fits its figures to them."""

    def __init__(
        self, tree: Tree, dims: Sizes, recount: Callable[[Sizes], Tree], reach: int
    ) -> None:
        self._tree = tree
        self._dims = dict(dims)
        self._recount = recount
        self._reach = reach
        self._counts: dict[tuple[int, ...], Tree | Exception] = {}
        self._far: dict[str, list[int]] = {}

    def order(self, path: str, dim: str, name: str, own: bool) -> int | float:
        """Return the highest power among the operations, so that a small quadratic term shows."""
        self._require_dims()
        reject_unknown([dim], self._dims, "a named dim of this count")
        sizes = self._far_sizes(dim)
        series: dict[Hashable, list[int]] = defaultdict(lambda: [0] * len(sizes))
        for index, size in enumerate(sizes):
            tree = self._count({dim: size})
            if tree.arguments == self._tree.arguments and size != self._dims[dim]:
                raise ArgumentError(
                    f"No spec among the arguments has the dim {dim!r}, so nothing grows with it. "
                    f"Name it in one: spec(1, {dim!r}, 64)."
                )
            for term, amount in _terms(tree, path, name, own):
                series[term][index] += amount
        return max((_power(sizes, values) for values in series.values()), default=0)

    def formula(self, path: str, name: str, own: bool) -> sympy.Expr:
        self._require_dims()

        def figure(sizes: Sizes) -> int:
            node = self._count(sizes).nodes.get(path)
            return (node.own if own else node.whole).get(name, 0) if node else 0

        def inexact(where: str) -> FlopsError:
            return FlopsError(
                f"The {name} figure of {module_label(path)} has no exact formula: no polynomial "
                f"fits the counts at {where}. An attention window, "
                "an FFT, a size of 1 or a size that a stride does not divide can each cause "
                "this. order(dim) still works, and matmul.formula() may."
            )

        grid, spare = {}, {}
        for dim in self._dims:
            sizes = self._all_sizes(dim)
            degree = _degree(sizes, [figure({dim: size}) for size in sizes])
            # A polynomial fits any points if it has enough terms, so some sizes must be left to
            # test it.
            if degree > len(sizes) - 2 - (len(sizes) > 4):
                raise inexact(f"{dim} = {', '.join(map(str, sizes))}")
            grid[dim], spare[dim] = sizes[: degree + 1], sizes[degree + 1]
        expression = _interpolate(grid, figure)
        for unseen in (spare, self._dims):
            if expression.subs({_symbol(d): size for d, size in unseen.items()}) != figure(unseen):
                raise inexact(_described(unseen))
        return expression

    def largest(self, dim: str) -> int:
        return fitting.largest(self._tree, dim, self._dims, self._try)

    def _require_dims(self) -> None:
        if not self._dims:
            raise FlopsError(
                "This count has no named dims. Name them in the specs and give their sizes: "
                "count.using(dims={'seq': 128})(model, spec(1, 'seq', 768))."
            )
        again = self._count({})
        if again.root.whole != self._tree.root.whole:
            raise FlopsError(
                f"Counted again at {_described(self._dims)}, the model gives other figures, so it "
                "has changed since. Count it again, or ask for formulas before changing it."
            )

    def _try(self, sizes: Sizes) -> Tree | Exception:
        sizes = {**self._dims, **sizes}
        key = tuple(sizes.values())
        if key not in self._counts:
            try:
                self._counts[key] = self._recount(sizes)
            except Exception as refusal:
                self._counts[key] = refusal.with_traceback(None)
        return self._counts[key]

    def _count(self, sizes: Sizes) -> Tree:
        result = self._try(sizes)
        if isinstance(result, Exception):
            raise FlopsError(
                f"How the cost grows cannot be worked out, since the model refuses "
                f"{_described({**self._dims, **sizes})} with {type(result).__name__}: {result}\n"
                "Every array that has a dim must be a spec that names it."
            ) from result
        return result

    def _accepted(self, dim: str, sizes: Sequence[int]) -> list[int]:
        return sorted({size for size in sizes if isinstance(self._try({dim: size}), Tree)})

    def _far_sizes(self, dim: str) -> list[int]:
        """Return evenly spaced sizes, as large as the model accepts and as are quick to count."""
        if dim not in self._far:
            given = self._dims[dim]
            unit = given
            while unit * _MULTIPLES[0] < self._affordable_size(dim):
                unit *= 2
            while unit > max(given // 8, 1) and not self._accepted(dim, [unit * _MULTIPLES[0]]):
                unit //= 2
            sizes = self._accepted(dim, [unit * multiple for multiple in _MULTIPLES])
            if len(sizes) < len(_MULTIPLES):
                sizes = self._accepted(dim, [*sizes, *self._smaller_multiples(dim, unit)])
            if len(sizes) < 2:
                self._count({dim: 2 * given})  # This raises with the model's own reason.
            self._far[dim] = sizes
        return self._far[dim]

    def _smaller_multiples(self, dim: str, unit: int) -> list[int]:
        """Return sizes to try for a model that needs a multiple of its patch or block size."""
        given = self._dims[dim]
        divisors = [step for step in range(given // 2, 0, -1) if given % step == 0]
        step = next(
            (s for s in divisors[:8] if self._accepted(dim, [given - s]) and given >= 4 * s), unit
        )
        return [given, 2 * given, given // 2 or 1, *range(given - step, 0, -step)[:5]]

    def _affordable_size(self, dim: str) -> float:
        given = self._dims[dim]
        doubled = self._try({dim: 2 * given})
        if self._tree.executed or isinstance(doubled, Exception):
            return 0
        steps_each = (doubled.steps - self._tree.steps) / given
        is_loop = doubled.steps > 1.2 * self._tree.steps
        return min(self._reach, _MOST_STEPS / steps_each) if is_loop else self._reach

    def _all_sizes(self, dim: str) -> list[int]:
        given, far = self._dims[dim], self._far_sizes(dim)
        near = [given * multiple for multiple in (1, 2, 3)] if far[0] > given else [given]
        return self._accepted(dim, [*near, *far])


def _terms(tree: Tree, path: str, name: str, own: bool) -> Iterator[tuple[Hashable, int]]:
    """Yield the terms of a figure, by group of modules and by operation where it is a sum."""
    top = tree.nodes.get(path)
    if top is None:
        return
    if quantity_of(name).combination is not Combination.SUM:
        yield name, (top.own if own else top.whole).get(name, 0)
        return
    for node in [top] if own else top.walk():
        group, rest = unnumbered(node.path), node.own.get(name, 0)
        for (operation, phase), repeats in node.records.items():
            amount = dict(readings(operation, phase)).get(name, 0) * repeats
            rest -= amount
            yield (group, operation.name), amount
        yield group, rest  # No single operation makes the rest, such as saved activations.


def _described(sizes: Sizes) -> str:
    return ", ".join(f"{dim} = {size}" for dim, size in sizes.items())


def _degree(sizes: Sequence[int], values: Sequence[int]) -> int:
    """Return the degree of the lowest polynomial through all points, by divided differences."""
    row = [Fraction(value) for value in values]
    for degree in range(len(sizes)):
        spans = zip(itertools.pairwise(row), sizes, sizes[degree + 1 :], strict=False)
        row = [(after - before) / (last - first) for (before, after), first, last in spans]
        if not any(row):
            return degree
    return 0


def _power(sizes: Sequence[int], values: Sequence[int]) -> int | float:
    points = [(size, value) for size, value in zip(sizes, values, strict=True) if value]
    if not values[-1] or len(points) < 2:
        return 0
    (first, low), (last, high) = points[0], points[-1]
    slope = math.log(high / low) / math.log(last / first)
    for degree in range(len(points) - 1):
        tail = degree + 2  # That is one more point than a polynomial of this degree needs.
        # A cost that grows in steps looks flat or straight in places too, so the slope must agree.
        if _degree(sizes[-tail:], values[-tail:]) == degree and slope < degree + 0.75:
            return degree
    # The power is rounded down to a half, so that n log n gives 1 and n sqrt(n) gives 1.5.
    halves = max(math.floor((slope + 0.1) * 2), 0)
    return halves / 2 if halves % 2 else halves // 2


def _symbol(dim: str) -> sympy.Symbol:
    import sympy  # SymPy is slow to import, and seldom needed.

    return sympy.Symbol(dim)


def _interpolate(grid: Mapping[str, Sequence[int]], figure: Callable[[Sizes], int]) -> sympy.Expr:
    """Return Lagrange's polynomial through every combination of the grid's sizes."""
    import sympy

    total = sympy.Integer(0)
    for point in itertools.product(*grid.values()):
        sizes = dict(zip(grid, point, strict=True))
        term = sympy.Integer(figure(sizes))
        for dim, size in sizes.items():
            for other in grid[dim]:
                if other != size:
                    term *= (_symbol(dim) - other) / sympy.Integer(size - other)
        total += sympy.expand(term)
    return total
