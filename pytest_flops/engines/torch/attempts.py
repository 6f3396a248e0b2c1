"""Counting with as little arithmetic as the model allows, and starting again when it needs more."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterator

import torch

from pytest_flops.common.errors import FlopsError
from pytest_flops.engines.shared import patching
from pytest_flops.engines.torch import activity, callers
from pytest_flops.engines.torch.abstract.values import NeedsValues, Read
from pytest_flops.engines.torch.abstract.weightless import HasNoValues
from pytest_flops.engines.torch.forms import CPU, real_device
from pytest_flops.engines.torch.isolation import caches, process
from pytest_flops.engines.torch.passes import Step
from pytest_flops.engines.torch.run import Run
from pytest_flops.engines.torch.settings import RAISED, USUAL, Settings
from pytest_flops.model.options import Options
from pytest_flops.model.tree import Tree, Uncounted

_log = logging.getLogger("pytest_flops")

# C++ raises a plain RuntimeError for each of these, so only the text tells them apart.
_NO_MEMORY = ("data is not allocated yet", "Cannot access data pointer")
# A meta kernel may lay its result out otherwise than the real one, so only a real run can tell.
_OTHER_LAYOUT = "view size is not compatible"


def count(
    model: object, args: tuple[object, ...], kwargs: dict[str, object], options: Options
) -> Tree:
    __tracebackhide__ = True
    limits = None if options.execute == "always" else USUAL
    settings = Settings(options, device_of(model), limits, options.execute == "sample")
    earlier: list[Uncounted] = []
    reads: list[Read] = []
    while True:
        run = Run(model, settings)
        with isolated(run):
            Step(run, model).take(args, kwargs)
        read = run.context.values.first_read
        if read is None and run.found_cached_table:
            _log.debug("Starting the count again, without a table that an lru_cache held.")
            continue
        if read is None:
            for item in earlier:  # a cache may keep the model from doing it twice
                run.tree.cannot_count(item)
            _list_unseen_work(run.tree, reads)
            run.tree.reads_values = settings.executes and bool(reads)
            return run.close()
        reads.append(read)
        earlier += [item for item in run.tree.uncounted if item.hidden]
        settings = _with_more_values(run, read)


def _list_unseen_work(tree: Tree, reads: list[Read]) -> None:
    """Such work fails on a weightless tensor, and may leave no trace when it has real ones."""
    for read in reads:
        if read.is_work and not any(item.hidden for item in tree.uncounted):
            reason = "it runs in compiled code or in another thread, where it cannot be seen"
            tree.cannot_count(Uncounted(read.what, read.module, reason))


def _with_more_values(run: Run, read: Read) -> Settings:
    __tracebackhide__ = True
    settings = run.context.settings
    if read.deferred and settings.limits == USUAL:
        _log.debug("Starting the count again, with larger real tensors: %s", read)
        return dataclasses.replace(settings, limits=RAISED)
    if settings.options.execute == "never" or run.context.values.has_abstract or settings.executes:
        raise FlopsError(cannot_execute(run, read))
    _log.debug("Starting the count again, and executing the model: %s", read)
    return dataclasses.replace(settings, limits=None, samples=False)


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
        patches.callback(_forget_cached_tables, run)
        patches.callback(lambda: run.tree.notes.extend(context.substitutes.restore()))
        patches.callback(context.journal.undo)
        try:
            yield
        except (NeedsValues, Exception) as error:  # TorchScript changes an exception's type
            context.values.first_read = context.values.first_read or _failed_read(run, error)
            if context.values.first_read is None:
                raise


def _forget_cached_tables(run: Run) -> None:
    storages, given = run.context.meters.storages, run.context.substitutes.memory()
    run.found_cached_table = caches.forget_cached_tables(storages, given)


def _failed_read(run: Run, error: BaseException) -> Read | None:
    """What failed, if it might not have on real tensors."""
    settings, meters = run.context.settings, run.context.meters
    can_run = settings.options.execute != "never" and not run.context.values.has_abstract
    can_run &= not settings.is_block
    text = str(error) if isinstance(error, RuntimeError | ValueError) else ""
    if settings.executes or (isinstance(error, FlopsError) and not isinstance(error, HasNoValues)):
        return None
    if isinstance(error, HasNoValues):
        what, is_work = error.use, error.is_work
    elif any(symptom in text for symptom in _NO_MEMORY):
        what, is_work = "code outside PyTorch", True
    elif can_run and (_OTHER_LAYOUT in text or (text and meters.storages.allocations.was_exposed)):
        what, is_work = "a tensor's memory", False
    else:
        if (
            text
            and meters.storages.allocations.was_exposed
            and isinstance(error, NotImplementedError)
        ):
            error.add_note("The storage of a tensor that is counted from shapes has no values.")
        return None
    frame = meters.ownership.origin_of(error)
    line = callers.failed_line(error.__traceback__)
    return Read(what, frame.node.path, line, deferred=False, is_work=is_work and not frame.muted)


def device_of(model: object) -> torch.device:
    weight = next(model.parameters(), None) if isinstance(model, torch.nn.Module) else None
    return CPU if weight is None else real_device(weight.device)


def ambient_state() -> Callable[[], contextlib.AbstractContextManager[object]]:
    """A way to count again later, under the gradient mode that holds now."""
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
