"""`count`: its options, and the choice of engine."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import enum
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, Literal, Never, Self

from pytest_flops.api.report import Report
from pytest_flops.api.scaling import REACH, REACH_WITH_MASKS, Scaling, Sizes
from pytest_flops.common.errors import ArgumentError, FlopsError, UncountedWarning
from pytest_flops.costs import registry
from pytest_flops.devices import Device
from pytest_flops.devices.current import current_device
from pytest_flops.engines.loading import choose, choose_for_watch
from pytest_flops.engines.recognition import unwrapped
from pytest_flops.model.options import (
    Attention,
    Execute,
    Framework,
    Function,
    Options,
    Trips,
)
from pytest_flops.model.tree import Tree

_NOT_FOR_WATCH = ("loss", "input_grads", "setup", "method", "variables", "while_trips", "dims")


class _Unchanged(enum.Enum):
    """The default of every option of `using`, which leaves that option as it was."""

    KEEP = enum.auto()


_KEEP = _Unchanged.KEEP


class Watched:
    """The object that `watch` yields, which has the report once the block has ended."""

    def __init__(self) -> None:
        self._report: Report | None = None

    @property
    def report(self) -> Report:
        if self._report is None:
            raise FlopsError(
                "The report is ready once the `with` block has ended without an error."
            )
        return self._report


class Counter:
    """Counts what `model(*args, **kwargs)` costs, per module and in both passes."""

    def __init__(self) -> None:
        self._options = Options()

    def using(
        self,
        *,
        backward: bool | _Unchanged = _KEEP,
        loss: Function | _Unchanged | None = _KEEP,
        input_grads: bool | _Unchanged = _KEEP,
        setup: Function | _Unchanged | None = _KEEP,
        attention: Attention | _Unchanged = _KEEP,
        costs: Mapping[Any, Function] | _Unchanged | None = _KEEP,
        method: str | Function | _Unchanged | None = _KEEP,
        dims: Mapping[str, int] | _Unchanged | None = _KEEP,
        framework: Framework | _Unchanged | None = _KEEP,
        name: str | _Unchanged = _KEEP,
        step: bool | _Unchanged = _KEEP,
        execute: Execute | _Unchanged = _KEEP,
        device: str | Device | _Unchanged | None = _KEEP,
        argnums: int | Sequence[int] | _Unchanged = _KEEP,
        variables: Mapping[str, object] | _Unchanged | None = _KEEP,
        mutable: bool | str | Collection[str] | object = _KEEP,
        while_trips: Trips | _Unchanged | None = _KEEP,
        trainable: object = _KEEP,
        axes: Mapping[str, int] | _Unchanged | None = _KEEP,
        partition: bool | _Unchanged = _KEEP,
        **unknown: Never,
    ) -> Self:
        """Return a new counter with these options changed, and the others as they were.

        Args:
            backward: Whether to count the backward pass too. It is counted by default.
            loss: Turns the output into the scalar to differentiate. Its work is not counted.
            input_grads: Whether floating-point inputs get a gradient too.
            setup: Runs first, uncounted, and returns the `(args, kwargs)` to count.
            attention: "masked" counts only the query-key pairs that a mask leaves.
            costs: Declared costs for this count alone, as `{target: rule}`.
            method: The method to count, by name or as a function of the model.
            dims: The sizes of the dims that specs name, such as `{"seq": 128}`.
            framework: Whose code a plain function is, where nothing else shows it.
            name: Tells the measurements of one test apart.
            step: Whether the function is a training step, which takes its own gradient.
            execute: PyTorch: what to do when the model reads a computed value.
            device: The accelerator to count for, such as "h100". Under `fake_device` it is that
                block's device by default.
            argnums: JAX: which arguments of a plain function are its parameters.
            variables: JAX: the model's variables, if they should not come from `init`.
            mutable: JAX: the collections that a linen model may change, as in `apply`.
            while_trips: JAX: how often each `while_loop` runs.
            trainable: JAX: an NNX filter or path patterns. All other weights are frozen.
            axes: JAX: the sizes of named axes that the model uses, such as `{"batch": 8}`.
            partition: JAX: compile for the mesh, to read the sharding that XLA chooses.
        """
        given = locals() | unknown
        changes = {
            option: value
            for option, value in given.items()
            if value is not _KEEP and option not in ("self", "unknown")
        }
        counter = copy.copy(self)
        counter._options = self._options.updated(changes)
        return counter

    def __call__(self, model: object, /, *args: object, **kwargs: object) -> Report:
        __tracebackhide__ = True
        self._before()
        model, args, kwargs, options = unwrapped(model, args, kwargs, self._options_now())
        engine = choose(model, (args, kwargs), options)
        tree = engine.count(model, args, kwargs, options)
        as_now = engine.ambient_state()

        def recount(dims: Sizes) -> Tree:
            # Never start arithmetic at a size that the user did not ask for, if theirs needed none.
            execute: Execute = "auto" if tree.reads_values else "never"
            if options.execute == "sample":
                execute = "sample"
            with as_now():
                again = dataclasses.replace(options, dims=dims, execute=execute)
                return engine.count(model, args, kwargs, again)

        return self._finish(tree, recount if options.dims else _no_recount)

    @contextlib.contextmanager
    def watch(self, model: object = None) -> Iterator[Watched]:
        """Count the PyTorch code that really runs in the block. Nothing is undone afterwards."""
        __tracebackhide__ = True
        self._before()
        for option in self._options.given(_NOT_FOR_WATCH):
            raise ArgumentError(
                f"watch counts the code in its block as it stands, so {option}= has no "
                "meaning for it. Leave it out, or call count instead."
            )
        watched = Watched()
        options = self._options_now()
        with choose_for_watch(model, options).watch(model, options) as tree:
            yield watched
        watched._report = self._finish(tree, _no_recount)

    def _options_now(self) -> Options:
        """Return the options, with the device of an open `fake_device` block if they name none."""
        device = self._options.device or current_device() or self._default_device()
        return dataclasses.replace(self._options, device=device)

    def _default_device(self) -> Device | Literal["cpu", "cuda"] | None:
        """The `flops` fixture overrides this with the device of the ini file."""
        return None

    def _finish(self, tree: Tree, recount: Callable[[Sizes], Tree]) -> Report:
        __tracebackhide__ = True
        reach = REACH_WITH_MASKS if self._options.attention == "masked" else REACH
        report = Report(tree, Scaling(tree, self._options.dims, recount, reach))
        self._after(report, tree)
        return report

    def _before(self) -> None:
        pass

    def _after(self, report: Report, tree: Tree) -> None:
        if registry.hand_to_asker(tree.uncounted):
            return
        if tree.uncounted:
            listed = "".join(f"\n  {item}" for item in tree.uncounted[:10])
            message = f"The count leaves out what report.uncounted lists:{listed}"
            warnings.warn(message, UncountedWarning, stacklevel=4)
        for note in tree.notes:
            warnings.warn(note, stacklevel=4)


def _no_recount(dims: Sizes) -> Tree:
    """Stand in for `recount`, so that a report without named dims does not keep its model alive."""
    raise AssertionError("only a count with named dims is repeated")


count = Counter()
