"""Counting the code in a `watch` block."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator

import torch

from pytest_flops.common.errors import FlopsError
from pytest_flops.common.loaded import loaded_types
from pytest_flops.engines.shared import patching
from pytest_flops.engines.torch import activity, attempts, compat
from pytest_flops.engines.torch.abstract.blank import is_blank
from pytest_flops.engines.torch.module_tree import modules_in
from pytest_flops.engines.torch.run import Run
from pytest_flops.engines.torch.settings import USUAL, Settings
from pytest_flops.model.options import Options
from pytest_flops.model.tree import Tree


@contextlib.contextmanager
def watch(model: object, options: Options) -> Iterator[Tree]:
    """Count the code in a block. The tree is complete once the block ends."""
    if activity.is_counting():
        raise FlopsError("watch cannot start inside another watch or count. End that one first.")
    roots, device = modules_in(model), attempts.device_of(model)
    if _needs_stand_ins(roots.values(), options):
        samples = options.execute == "sample"
        run = Run(model, Settings(options, device, USUAL, samples, is_block=True))
        block = _from_shapes(run, roots.values())
    else:
        run = Run(model, Settings(options, device, limits=None, is_block=True))
        block = _as_it_runs(run)
    for path, module in roots.items():
        run.modules.add(module, path)
    with block:
        yield run.tree
        if not run.modules.is_built:
            with activity.paused():
                run.modules.read_again()
            run.tree.remark(
                "The model was not built when the watch began, so building it is counted too. "
                "To leave that out, call the model once before the block."
            )
    run.tree.has_backward = options.backward and run.context.meters.ownership.saw_backward
    run.tree.arguments = run.tree.root.inputs
    run.close()


def _needs_stand_ins(roots: Iterable[torch.nn.Module], options: Options) -> bool:
    """Return whether a meta model must be made weightless, for FSDP or to sample its values."""
    modules = [module for root in roots for module in root.modules()]
    weights = [weight for one in modules for weight in compat.own_parameters(one)]
    # `fake_device` has built the model without values.
    if any(is_blank(compat.local_shard(weight)) for weight in weights):
        return True
    if not any(weight.is_meta for weight in weights):
        return False
    sharded = loaded_types("torch.distributed.fsdp:FSDPModule")
    return options.execute in ("never", "sample") or any(isinstance(m, sharded) for m in modules)


@contextlib.contextmanager
def _as_it_runs(run: Run) -> Iterator[None]:
    with patching.exclusive(), patching.collector_paused(), run.following(), patching.shared():
        yield


@contextlib.contextmanager
def _from_shapes(run: Run, roots: Iterable[torch.nn.Module]) -> Iterator[None]:
    """Count the block as a step would be counted, except that it cannot be started again."""
    with attempts.isolated(run):
        for root in roots:
            run.context.substitutes.adopt(root, run.modules.modules)
        with run.following(), patching.shared():
            yield
    if (read := run.context.values.first_read) is not None:
        raise FlopsError(attempts.cannot_execute(run, read))
