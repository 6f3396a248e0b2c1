"""What a count returns."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import Any

from pytest_flops.core.cost import Cost
from pytest_flops.core.errors import FlopsError, UnknownModuleError, did_you_mean, reject_unknown
from pytest_flops.core.spec import Spec
from pytest_flops.core.text import rounded
from pytest_flops.core.tree import Node, Tree, Uncounted, join_path, module_label, path_depth
from pytest_flops.render.document import costly_modules, document
from pytest_flops.scaling import Scaling

_SCREEN_ROWS = 50


class Figures:
    """FLOPs in each pass, as exact ints."""

    def __init__(self, report: Report, node: Node, matmul: bool = False, own: bool = False) -> None:
        self._report, self._node, self._matmul, self._own = report, node, matmul, own

    def _figure(self, which: str) -> int:
        return (self._node.own if self._own else self._node.whole).figure(which, self._matmul)

    @property
    def forward(self) -> int:
        return self._figure("forward")

    @property
    def backward(self) -> int | None:
        """None when the backward pass was not counted."""
        return self._figure("backward") if self._report._tree.has_backward else None

    @property
    def total(self) -> int:
        return self._figure("total")

    @property
    def recompute(self) -> int:
        """The part of `backward` that redoes checkpointed forward work."""
        return self._figure("recompute")

    @property
    def matmul(self) -> Figures:
        """The same figures for matrix products, convolutions and attention alone."""
        return Figures(self._report, self._node, matmul=True, own=self._own)

    def formula(self, which: str = "forward") -> Any:
        """One of the four figures as a SymPy expression in the named dims."""
        reject_unknown([which], ("forward", "backward", "total", "recompute"), "a figure")
        if which in ("backward", "recompute") and self.backward is None:
            raise FlopsError(
                f"There is no formula for {which}, since the backward pass was not counted. "
                "Count outside no_grad, and without backward=False."
            )
        return self._report._scaling.formula(self._node.path, which, self._matmul, self._own)

    def order(self, dim: str) -> int | float:
        """The power at which forward cost grows in a named dim."""
        return self._report._scaling.order(self._node.path, dim, self._matmul, self._own)

    def __repr__(self) -> str:
        return f"<forward {rounded(self.forward)}, backward {rounded(self.backward)}>"


class ModuleReport(Figures):
    """One module's figures, with its children and all of its calls."""

    @property
    def path(self) -> str:
        return self._node.path

    @property
    def own(self) -> Figures:
        """The figures without the children."""
        return Figures(self._report, self._node, own=True)

    @property
    def ops(self) -> dict[str, int]:
        """Own FLOPs of both passes by operation, largest first."""
        return self._node.ops()

    @property
    def calls(self) -> int:
        return self._node.calls

    @property
    def params(self) -> int:
        return self._node.params

    @property
    def trainable_params(self) -> int:
        return self._node.trainable_params

    @property
    def inputs(self) -> tuple[Spec, ...]:
        """The arrays among the first call's arguments."""
        return self._node.inputs

    @property
    def outputs(self) -> tuple[Spec, ...]:
        """The arrays in the first call's result."""
        return self._node.outputs

    def __getitem__(self, path: str) -> ModuleReport:
        modules = self._report.modules
        whole_path = self.path if path == "" else join_path(self.path, path)
        if whole_path not in modules:
            raise UnknownModuleError(
                f"The model has no module {whole_path!r}.{did_you_mean(whole_path, modules)} "
                "report.modules has every path."
            )
        return modules[whole_path]

    def __contains__(self, path: str) -> bool:
        return path == "" or join_path(self.path, path) in self._report.modules

    def __iter__(self) -> Iterator[str]:
        """The paths below this module, relative to it."""
        return (node.path[len(self.path) :].removeprefix(".") for node in self._node.walk())

    def __repr__(self) -> str:
        return f"<{module_label(self.path)}: {super().__repr__()[1:]}"


class Report(ModuleReport):
    """The root of a counted model's tree of modules. `count` makes these."""

    __module__ = "pytest_flops"

    def __init__(self, tree: Tree, scaling: Scaling) -> None:
        super().__init__(self, tree.root)
        self._tree = tree
        self._scaling = scaling

    @cached_property
    def modules(self) -> dict[str, ModuleReport]:
        """Every module by its dotted path, parents first. The root is `""`."""
        return {
            path: ModuleReport(self, node) if path else self
            for path, node in self._tree.nodes.items()
        }

    @property
    def uncounted(self) -> list[Uncounted]:
        """Operations whose cost is unknown. Empty means that the count is complete."""
        return list(self._tree.uncounted)

    @property
    def executed(self) -> bool:
        """Whether the model's arithmetic ran."""
        return self._tree.executed

    @property
    def notes(self) -> list[str]:
        return list(self._tree.notes)

    @property
    def cost(self) -> Cost:
        """These figures and outputs as a Cost, for a rule that counts its children."""
        products = self.matmul
        backward = None
        if self.backward is not None and products.backward is not None:
            backward = Cost(products.backward, self.backward - products.backward)
        outputs = self._tree.result if self.outputs else None
        return Cost(products.forward, self.forward - products.forward, backward, outputs)

    def to_dict(self) -> dict[str, Any]:
        """Plain data, ready for `json.dumps`."""
        return document(self._tree)

    def table(self, depth: int | None = None, width: int = 100) -> str:
        """A row for each module that costs anything, down to `depth` if that is given."""
        from pytest_flops.render.table import table  # imports Rich

        return table(self.to_dict(), depth, width)

    def __str__(self) -> str:
        """The table, as deep as fits a screen."""
        rows = [path_depth(path) for path, _ in costly_modules(self.to_dict(), None)]
        depth = 1
        while depth < max(rows) and sum(row <= depth + 1 for row in rows) <= _SCREEN_ROWS:
            depth += 1
        return self.table(depth)
