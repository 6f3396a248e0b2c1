"""The process-wide state that a count fixes for itself, and puts back afterwards."""

from __future__ import annotations

import sys

import torch

from pytest_flops.engines.shared import patching, randomness
from pytest_flops.engines.shared.patching import Patches
from pytest_flops.engines.torch.forms import CPU
from pytest_flops.engines.torch.settings import Settings


def isolate(patches: Patches, settings: Settings) -> None:
    """Fix the random state and the modes for `count`, whose figures must not depend on what ran
    before it.
    """
    patches.enter_context(patching.collector_paused())
    patches.enter_context(randomness.seeded())
    # `torch.manual_seed` would also seed accelerators whose state has not been saved here.
    on_gpu = torch.cuda.default_generators if settings.device.type == "cuda" else ()
    for generator in (torch.default_generator, *on_gpu):
        patches.callback(generator.set_state, generator.get_state())
        generator.manual_seed(randomness.SEED)
    # The fast paths hide the children's calls, and only real tensors can take them.
    fast_path = torch.backends.mha
    patches.callback(fast_path.set_fastpath_enabled, fast_path.get_fastpath_enabled())
    fast_path.set_fastpath_enabled(False)
    if torch.get_default_device().type == "meta":
        patches.enter_context(CPU)
    patches.callback(torch.clear_autocast_cache)


def run_eagerly(patches: Patches) -> None:
    """Make every operator pass through Python, in this thread."""
    patches.enter_context(torch.autograd.set_multithreading_enabled(False))
    patches.enter_context(torch.jit.optimized_execution(False))  # type: ignore[attr-defined]
    # Following a module's call adds frames to the three that PyTorch takes for it.
    patches.callback(sys.setrecursionlimit, sys.getrecursionlimit())
    sys.setrecursionlimit(3 * sys.getrecursionlimit())
