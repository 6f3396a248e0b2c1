"""The report that a count returns."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any

from pytest_flops.api.scaling import Scaling
from pytest_flops.common.errors import FlopsError, UnknownModuleError, did_you_mean, reject_unknown
from pytest_flops.common.text import rounded
from pytest_flops.costs.cost import Cost
from pytest_flops.devices import Device
from pytest_flops.model.peak import Peak
from pytest_flops.model.quantities import (
    FLOP_FIGURES,
    QUANTITIES,
    Combination,
    flops_name,
    quantity_of,
)
from pytest_flops.model.spec import Spec
from pytest_flops.model.tree import Node, Tree, Uncounted, join_path, module_label
from pytest_flops.render.document import ByPath, document
from pytest_flops.render.table import screen_table, table

if TYPE_CHECKING:
    import sympy

_SCALABLE = [name for name in QUANTITIES if "." not in name and not name.startswith("matmul_")]


class Flops:
    """The FLOPs of one module in each pass, as exact ints."""

    def __init__(
        self,
        report: Report,
        node: Node,
        own: bool = False,
        matmul: bool = False,
        per_device: bool = False,
    ) -> None:
        self._report, self._node = report, node
        self._own, self._matmul, self._per_device = own, matmul, per_device

    def _name(self, which: str) -> str:
        return flops_name(which, self._matmul, self._per_device) if which in FLOP_FIGURES else which

    def _figure(self, which: str) -> int | None:
        return self._report._tree.figure(self._node, self._name(which), self._own)

    @property
    def forward(self) -> int:
        return self._figure("forward") or 0

    @property
    def backward(self) -> int | None:
        """This is None when the backward pass was not counted."""
        return self._figure("backward")

    @property
    def total(self) -> int:
        return self._figure("total") or 0

    @property
    def recompute(self) -> int:
        """This is the part of `backward` that redoes checkpointed forward work."""
        return self._figure("recompute") or 0

    @property
    def matmul(self) -> Flops:
        """These are the same figures for matrix products, convolutions and attention alone."""
        return Flops(self._report, self._node, self._own, True, self._per_device)

    def formula(self, which: str = "forward") -> sympy.Expr:
        """Return a figure, such as `total` or `activation_bytes`, as a polynomial in the named
        dims.
        """
        return self._report._scaling.formula(self._node.path, self._known(which), self._own)

    def order(self, dim: str, which: str = "forward") -> int | float:
        """Return the power at which a figure grows in a named dim."""
        return self._report._scaling.order(self._node.path, dim, self._known(which), self._own)

    def _known(self, which: str) -> str:
        is_narrowed = self._matmul or self._per_device
        reject_unknown([which], FLOP_FIGURES if is_narrowed else _SCALABLE, "a figure")
        tree, name = self._report._tree, self._name(which)
        if self._figure("backward" if which == "recompute" else which) is not None:
            return name
        if quantity_of(name).combination is Combination.PEAK:
            raise FlopsError(f"Only the whole model has {which}. Ask the report itself.")
        raise FlopsError(
            tree.unknown.get(which)
            or f"There is no formula for {which}, since the backward pass was not counted. "
            "Count outside no_grad, and without backward=False."
        )

    def __repr__(self) -> str:
        return f"<forward {rounded(self.forward)}, backward {rounded(self.backward)}>"


class Figures(Flops):
    """Every quantity of one module. An unknown one is None, and bytes are those of one device."""

    @property
    def params(self) -> int:
        return self._figure("params") or 0

    @property
    def trainable_params(self) -> int:
        return self._figure("trainable_params") or 0

    @property
    def weight_bytes(self) -> int | None:
        """These are the bytes of parameters and buffers, as they are stored."""
        return self._figure("weight_bytes")

    @property
    def activation_bytes(self) -> int | None:
        """These bytes are held for the backward pass when the forward pass ends."""
        return self._figure("activation_bytes")

    @property
    def moved_bytes(self) -> int | None:
        """These are the bytes that each operation reads, plus those that it writes."""
        return self._figure("moved_bytes")

    @property
    def host_syncs(self) -> int | None:
        """This is how often the host waits for a computed value."""
        return self._figure("host_syncs")

    @property
    def matmul_by_dtype(self) -> dict[str, int] | None:
        """These are the `matmul` FLOPs of both passes, by the dtype of the widest factor."""
        return self._report._tree.parts(self._node, "matmul_by_dtype", self._own)

    @property
    def collective_bytes(self) -> int | None:
        """These bytes are exchanged with other devices."""
        return self._figure("collective_bytes")

    @property
    def collectives(self) -> dict[str, int] | None:
        """These are the calls of collectives, by kind."""
        return self._report._tree.parts(self._node, "collectives", self._own)

    @property
    def seconds(self) -> float | None:
        """This is an estimate of the time on one named device."""
        nanoseconds = self._figure("seconds")
        return None if nanoseconds is None else nanoseconds / 1e9

    @property
    def seconds_by_bound(self) -> dict[str, float] | None:
        """These are the parts of `seconds`, by what limits each kernel, such as its traffic."""
        parts = self._report._tree.parts(self._node, "seconds", self._own)
        return None if parts is None else {bound: time / 1e9 for bound, time in parts.items()}

    @property
    def launches(self) -> int | None:
        """These are the kernels that a named device runs. A fused chain is one, and a view none."""
        return self._figure("launches")

    @property
    def attention_kernels(self) -> dict[str, int] | None:
        """These are the calls of attention, by the kernel that they take on a named device."""
        return self._report._tree.parts(self._node, "attention_kernels", self._own)

    @property
    def graph_breaks(self) -> int | None:
        """These are the breaks in compiled code, which a count follows for a named device."""
        return self._figure("graph_breaks")

    @property
    def per_device(self) -> Flops | None:
        """These are the FLOPs that one device does."""
        if not self._report._tree.is_known(flops_name("forward", per_device=True)):
            return None
        return Flops(self._report, self._node, self._own, per_device=True)


class ModuleReport(Figures):
    """One module's figures, with its children and all of its calls."""

    @property
    def path(self) -> str:
        return self._node.path

    @property
    def own(self) -> Figures:
        """These are the module's figures without those of its children."""
        return Figures(self._report, self._node, own=True)

    @property
    def ops(self) -> dict[str, int]:
        """These are the module's own FLOPs of both passes by operation, the largest first."""
        return self._node.ops()

    @property
    def calls(self) -> int:
        return self._node.calls

    @property
    def inputs(self) -> tuple[Spec, ...]:
        """These are the arrays among the arguments of the module's first call."""
        return self._node.inputs

    @property
    def outputs(self) -> tuple[Spec, ...]:
        """These are the arrays in the result of the module's first call."""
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
        """Yield the paths below this module, relative to it."""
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
        """This has every module by its dotted path, parents first. The root's path is empty."""
        modules = {
            path: ModuleReport(self, node) if path else self
            for path, node in self._tree.nodes.items()
        }
        return ByPath(modules, self._tree.aliases)

    @property
    def peak_bytes(self) -> int | None:
        """This is the most memory that is alive at one time."""
        return self._figure("peak_bytes")

    @property
    def peak(self) -> Peak | None:
        """This says in which module and pass `peak_bytes` is reached, and what is alive then."""
        return None if self.peak_bytes is None else self._tree.peak

    @property
    def device(self) -> Device | None:
        """The count was made for this named device."""
        return self._tree.device

    @property
    def host_bytes(self) -> int | None:
        """This is the most that offloading holds on the host, for a named device."""
        return self._figure("host_bytes")

    @property
    def retained_bytes(self) -> int | None:
        """The step allocates these bytes on a named device, and still holds them afterwards.

        Weights, gradients, optimizer state and what only the step's result holds are left out.
        """
        return self._figure("retained_bytes")

    @property
    def reserved_bytes(self) -> int | None:
        """This is an estimate of what the framework's allocator takes from a named device."""
        return self._figure("reserved_bytes")

    @property
    def fits(self) -> bool | None:
        """This is an estimate of whether the step fits the named device's memory."""
        return self._tree.fits

    def largest(self, dim: str) -> int:
        """Return an estimate of the largest size of a named dim at which the step fits the device.

        It is 0 if no size fits. The model is counted again for each of about ten sizes.
        """
        return self._scaling.largest(dim)

    @property
    def unmeasured_share(self) -> float | None:
        """This share of `seconds` rests on no measurement of the named device."""
        return None if self.seconds is None else self._tree.unmeasured_share

    @property
    def uncounted(self) -> list[Uncounted]:
        """The cost of these operations is unknown. The count is complete if there are none."""
        return list(self._tree.uncounted)

    @property
    def executed(self) -> bool:
        """This says whether the model's arithmetic really ran."""
        return self._tree.executed

    @property
    def notes(self) -> list[str]:
        """Notes say what may make the figures mislead, such as an undone change to an argument."""
        return list(self._tree.notes)

    @property
    def remarks(self) -> list[str]:
        """Remarks say what the count assumed, and why a quantity is unknown. They fail no test."""
        return [*self._tree.remarks, *dict.fromkeys(self._tree.unknown.values())]

    @property
    def cost(self) -> Cost:
        """These are the figures and outputs as a Cost, for a rule that counts its children."""
        products = self.matmul
        backward = None
        if self.backward is not None and products.backward is not None:
            backward = Cost(products.backward, self.backward - products.backward)
        outputs = self._tree.result if self.outputs else None
        other = self.forward - products.forward
        return Cost(products.forward, other, backward, outputs, self.activation_bytes)

    def to_dict(self) -> dict[str, Any]:
        """Return the report as plain data, ready for `json.dumps`."""
        return dict(document(self._tree))

    def table(self, depth: int | None = None, width: int = 100) -> str:
        """Return a table of the modules that cost anything, down to `depth` if that is given."""
        return table(document(self._tree), depth, width)

    def __str__(self) -> str:
        """Return the table, as deep as fits a screen."""
        return screen_table(document(self._tree))
