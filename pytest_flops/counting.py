"""`count`: its options, and the choice of engine."""

from __future__ import annotations

import contextlib
import dataclasses
import warnings
from collections.abc import Iterator
from typing import Any, Self

from pytest_flops.core import declared
from pytest_flops.core.errors import ArgumentError, FlopsError, UncountedWarning
from pytest_flops.core.options import Options
from pytest_flops.core.tree import Tree
from pytest_flops.engines import choose, choose_for_watch, keeping_imports
from pytest_flops.engines.recognition import unwrapped
from pytest_flops.report import Report
from pytest_flops.scaling import REACH, REACH_WITH_MASKS, Scaling, Sizes

_NOT_FOR_WATCH = ("loss", "input_grads", "setup", "method", "variables", "while_trips", "dims")


class Watched:
    """What `watch` yields."""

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
    """Counts the FLOPs of `model(*args, **kwargs)`, per module and in both passes."""

    def __init__(self) -> None:
        self._options = Options()

    def using(self, **options: Any) -> Self:
        """A new callable with these options changed. docs/api.md lists them."""
        counter = object.__new__(type(self))
        vars(counter).update(vars(self), _options=self._options.updated(options))
        return counter

    def __call__(self, model: Any, /, *args: Any, **kwargs: Any) -> Report:
        __tracebackhide__ = True
        self._before()
        model, args, kwargs, options = unwrapped(model, args, kwargs, self._options)
        with keeping_imports():
            engine = choose(model, (args, kwargs), options.framework)
            tree = engine.count(model, args, kwargs, options)
        as_now = engine.ambient_state()

        def recount(dims: Sizes) -> Tree:
            # Never start arithmetic at a size that the user did not ask for, if theirs needed none.
            execute = "auto" if tree.reads_values else "never"
            with as_now():
                again = dataclasses.replace(options, dims=dims, execute=execute)
                counted: Tree = engine.count(model, args, kwargs, again)
            return counted

        return self._finish(tree, recount if options.dims else _no_recount)

    @contextlib.contextmanager
    def watch(self, model: Any = None) -> Iterator[Watched]:
        """Count the PyTorch code that really runs in the block. Nothing is undone afterwards."""
        __tracebackhide__ = True
        self._before()
        for option in _NOT_FOR_WATCH:
            if getattr(self._options, option) != getattr(Options(), option):
                raise ArgumentError(
                    f"watch counts the code in its block as it stands, so {option}= has no "
                    "meaning for it. Leave it out, or call count instead."
                )
        watched = Watched()
        with (
            keeping_imports(),
            choose_for_watch(model).watch(model, self._options) as tree,
        ):
            yield watched
        watched._report = self._finish(tree, _no_recount)

    def _finish(self, tree: Tree, recount: Any) -> Report:
        __tracebackhide__ = True
        reach = REACH_WITH_MASKS if self._options.attention == "masked" else REACH
        report = Report(tree, Scaling(tree, self._options.dims, recount, reach))
        self._after(report, tree)
        return report

    def _before(self) -> None:
        pass

    def _after(self, report: Report, tree: Tree) -> None:
        if declared.hand_to_asker(tree.uncounted):
            return
        if tree.uncounted:
            listed = "".join(f"\n  {item}" for item in tree.uncounted[:10])
            message = f"The count leaves out what report.uncounted lists:{listed}"
            warnings.warn(message, UncountedWarning, stacklevel=4)
        for note in tree.notes:
            warnings.warn(note, stacklevel=4)


def _no_recount(dims: Sizes) -> Tree:
    """Keeps a report without named dims from holding on to its model."""
    raise AssertionError("only a count with named dims is repeated")


count = Counter()
