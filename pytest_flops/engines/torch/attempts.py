"""Counting with as little arithmetic as the model allows, and starting again when it needs more."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterator

import torch

from pytest_flops.common.errors import FlopsError
from pytest_flops.common.text import first_few
from pytest_flops.engines.shared import patching
from pytest_flops.engines.shared.interrupts import interruptible
from pytest_flops.engines.torch import activity, callers, compiled
from pytest_flops.engines.torch.abstract.values import NeedsValues, Read
from pytest_flops.engines.torch.abstract.weightless import HasNoValues
from pytest_flops.engines.torch.compiled.eager_figures import take_eager_figures
from pytest_flops.engines.torch.forms import CPU, real_device
from pytest_flops.engines.torch.isolation import caches, process
from pytest_flops.engines.torch.passes import Step, drops_graph
from pytest_flops.engines.torch.run import Run
from pytest_flops.engines.torch.settings import RAISED, USUAL, Settings
from pytest_flops.model.options import Options
from pytest_flops.model.tree import Tree, Uncounted

_log = logging.getLogger("pytest_flops")
_MOST_ATTEMPTS = 8
_STARTED_AGAIN = "The count started again"

# C++ raises a plain RuntimeError for each of these, so only the text tells them apart.
_NO_MEMORY = ("data is not allocated yet", "Cannot access data pointer")
# A meta kernel may give its result other strides than the real one does. A `view` that then fails
# with this text may work in a real run.
_OTHER_LAYOUT = "view size is not compatible"


def count(
    model: object, args: tuple[object, ...], kwargs: dict[str, object], options: Options
) -> Tree:
    __tracebackhide__ = True
    limits = None if options.execute == "always" else USUAL
    settings = Settings(options, device_of(model), limits, options.execute == "sample")
    # The collector stays off until the trace is dropped. It would otherwise move the trace's many
    # objects to its oldest generation, and soon go through the whole process for their sake.
    with patching.exclusive(), patching.collector_paused(), interruptible():
        return _measured_run(model, args, kwargs, settings)


def _measured_run(
    model: object, args: tuple[object, ...], kwargs: dict[str, object], settings: Settings
) -> Tree:
    __tracebackhide__ = True
    run = _complete_run(model, args, kwargs, settings)
    if run.context.meters.recorder.met_compiled_code:
        settings = dataclasses.replace(run.context.settings, compiles=True)
        try:
            eager, run = run, _complete_run(model, args, kwargs, settings)
        except Exception as error:
            compiled.give_up(run.tree, error)
        else:
            take_eager_figures(run.trace, eager.trace)
    return run.close()


def _complete_run(
    model: object, args: tuple[object, ...], kwargs: dict[str, object], settings: Settings
) -> Run:
    """Return the first attempt that gets to the end of the step."""
    __tracebackhide__ = True
    attempts = _Attempts(settings)
    for _ in range(_MOST_ATTEMPTS):
        run = Run(model, attempts.settings)
        try:
            with isolated(run):
                Step(run, model).take(args, kwargs)
        except Exception as error:
            if not attempts.retries_with_graph(model, error):
                raise
        else:
            if not attempts.starts_again(run):
                attempts.finish(run)
                return run
    reasons = "".join(f"\n  {reason}" for reason in attempts.reasons)
    raise FlopsError(
        f"The count was started {_MOST_ATTEMPTS} times, and each time the model needed something "
        f"else:{reasons}\nClear those caches before the count, or count with "
        ".using(execute='always')."
    )


class _Attempts:
    """Decides whether a count starts again, and keeps the reasons for the report.

    The settings only ever move towards more values, and each cache causes one restart at most.
    """

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.reasons: list[str] = []
        self._reads: list[Read] = []
        self._hidden_work: list[Uncounted] = []
        self._cleared: dict[object, str] = {}  # These are the names of cached functions.

    def retries_with_graph(self, model: object, error: Exception) -> bool:
        """A module that takes a gradient in its own forward pass fails under `no_grad`."""
        if isinstance(error, FlopsError) or not drops_graph(model, self.settings):
            return False
        self.settings = dataclasses.replace(self.settings, needs_graph=True)
        self._note(f"with an autograd graph, since under no_grad the module raised: {error}")
        return True

    def starts_again(self, run: Run) -> bool:
        __tracebackhide__ = True
        read = run.context.values.first_read
        # A tensor that the model makes from a list looks older than the count too. A cache that
        # has one as its key would be found in every attempt.
        tables = [table for table in run.cached_tables if table.function not in self._cleared]
        filled = [table.name for table in tables if table.was_read]
        self._cleared |= {table.function: table.name for table in tables}
        if read is None:
            self.reasons += (f"The cache of {name} held a table." for name in sorted(filled))
            return bool(filled)
        self._reads.append(read)
        self._hidden_work += [item for item in run.tree.uncounted if item.hidden]
        if read.deferred and self.settings.limits == USUAL:
            self.settings = dataclasses.replace(self.settings, limits=RAISED)
            self._note(f"with larger real tensors: {read}")
        elif run.context.values.can_execute and not (
            self.settings.executes or self.settings.compiles
        ):
            self.settings = dataclasses.replace(self.settings, limits=None, samples=False)
            self._note(f"and went on by executing the model: {read}")
        else:
            raise FlopsError(cannot_execute(run, read))
        return True

    def _note(self, how: str) -> None:
        self.reasons.append(f"{_STARTED_AGAIN} {how}")
        _log.debug("%s", self.reasons[-1])

    def finish(self, run: Run) -> None:
        tree = run.tree
        for item in self._hidden_work:  # A cache may keep the model from doing that work twice.
            tree.cannot_count(item)
        _list_unseen_work(tree, self._reads)
        tree.reads_values = self.settings.executes and bool(self._reads)
        for reason in self.reasons:
            if reason.startswith(_STARTED_AGAIN):
                tree.remark(reason)
        # This remark is the same whether or not an earlier test has filled the caches.
        if names := sorted(set(self._cleared.values())):
            tree.remark(
                f"The cache of {first_few(names, 3)} holds tensors. The count empties it, and "
                "starts again if it was filled, so that the work of building them always counts."
            )


def _list_unseen_work(tree: Tree, reads: list[Read]) -> None:
    """List work that failed on a weightless tensor, and then left no trace on a real one."""
    for read in reads:
        if read.is_work and not any(item.hidden for item in tree.uncounted):
            reason = "it runs in compiled code or in another thread, where it cannot be seen"
            tree.cannot_count(Uncounted(read.what, read.module, reason))


def cannot_execute(run: Run, read: Read) -> str:
    settings, remedies = run.context.settings, []
    if run.context.values.has_abstract or settings.executes:
        remedies.append("use real weights and inputs instead of abstract ones on the meta device")
    if settings.options.execute == "never":
        remedies.append("replace execute='never' with execute='auto'")
    lines = [f"The model cannot be counted from shapes alone: {read}"]
    if abstract := run.context.substitutes.abstract_arguments:
        lines.append(
            f"If that value comes from the argument {' or '.join(abstract)}, which has no values, "
            "give it some with spec(..., fill=1)."
        )
    if not settings.samples and not settings.executes:
        lines.append("To draw random numbers for it, count with .using(execute='sample').")
    lines.append(
        f"To let it run, {' and '.join(remedies)}. Or declare that module's cost and outputs with "
        "pytest_flops.register_cost."
    )
    return "\n".join(lines)


@contextlib.contextmanager
def isolated(run: Run) -> Iterator[None]:
    """Whatever the block does to the model, its arguments or the random state is undone.

    If it needs a value that was not computed, it ends there, and the run has a `first_read`.
    """
    __tracebackhide__ = True
    context = run.context
    with patching.exclusive() as patches:
        patches.enter_context(activity.paused())
        process.isolate(patches, context.settings)
        allocations, ownership = context.meters.storages.allocations, context.meters.ownership
        patches.callback(lambda: ownership.release_graph(allocations.survivors > 0))
        patches.callback(_forget_cached_tables, run)
        patches.callback(lambda: run.tree.notes.extend(context.substitutes.restore()))
        patches.callback(context.journal.undo)
        try:
            yield
        except (NeedsValues, Exception) as error:  # TorchScript changes an exception's type.
            context.values.first_read = context.values.first_read or _failed_read(run, error)
            if context.values.first_read is None:
                raise


def _forget_cached_tables(run: Run) -> None:
    storages, given = run.context.meters.storages, run.context.substitutes.memory()
    run.cached_tables = caches.forget_cached_tables(storages, given)


def _failed_read(run: Run, error: BaseException) -> Read | None:
    """Return the use of a value that raised this error, if real tensors might not have."""
    settings, meters, values = run.context.settings, run.context.meters, run.context.values
    if isinstance(error, TypeError) and values.first_stand_in is not None:
        return values.first_stand_in
    can_run, was_exposed = values.can_execute, meters.storages.allocations.was_exposed
    text = str(error) if isinstance(error, RuntimeError | ValueError) else ""
    if settings.executes or (isinstance(error, FlopsError) and not isinstance(error, HasNoValues)):
        return None
    if isinstance(error, HasNoValues):
        what, is_work = error.use, error.is_work
    elif any(symptom in text for symptom in _NO_MEMORY):
        what, is_work = "code outside PyTorch", True
    elif can_run and (_OTHER_LAYOUT in text or (text and was_exposed)):
        what, is_work = "a tensor's memory", False
    else:
        if text and was_exposed and isinstance(error, NotImplementedError):
            error.add_note("The storage of a tensor that is counted from shapes has no values.")
        return None
    frame = meters.ownership.origin_of(error)
    line = callers.failed_line(error.__traceback__)
    return Read(what, frame.node.path, line, deferred=False, is_work=is_work and not frame.muted)


def device_of(model: object) -> torch.device:
    weight = next(model.parameters(), None) if isinstance(model, torch.nn.Module) else None
    return CPU if weight is None else real_device(weight.device)


def ambient_state() -> Callable[[], contextlib.AbstractContextManager[object]]:
    """Return a way to count again later, under the gradient and autocast modes that hold now."""
    is_inference, has_grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
    casts = {
        device: torch.get_autocast_dtype(device)
        for device in ("cpu", "cuda")
        if torch.is_autocast_enabled(device)
    }

    @contextlib.contextmanager
    def as_now() -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.inference_mode(is_inference))
            stack.enter_context(torch.set_grad_enabled(has_grad))
            for device, dtype in casts.items():
                stack.enter_context(torch.autocast(device, dtype))
            yield

    return as_now
