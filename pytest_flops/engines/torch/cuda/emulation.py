"""Putting an emulated GPU in place. All that are open at one time share one set of patches."""

from __future__ import annotations

from pytest_flops.engines.shared.patch_table import PatchTable
from pytest_flops.engines.torch import compat as torch_compat
from pytest_flops.engines.torch.cuda import gpu, translation
from pytest_flops.engines.torch.cuda.autocast import Autocast
from pytest_flops.engines.torch.cuda.runtime import Runtime

_holders: list[PatchTable] = []  # The first of these has the patches.


def emulate(patches: PatchTable, emulated: gpu.Gpu) -> None:
    """The GPU is there until `patches` closes. The caller holds the lock on patches."""
    if _holders:  # Whoever lifts this table's patches, as the compiler does, must lift ours too.
        patches.replacements[:0] = _holders[0].replacements
    else:
        # Dynamo keeps PyTorch's functions while it loads, so the table lifts its patches for that.
        patches.when_imported(torch_compat.DYNAMO, lambda: None)
        Runtime().install(patches)
        Autocast(patches).install()
        translation.MODE.install(patches)
    _holders.append(patches)
    patches.callback(_holders.remove, patches)
    gpu.opened.append(emulated)
    patches.callback(gpu.opened.remove, emulated)
    patches.enter_context(translation.shown())
