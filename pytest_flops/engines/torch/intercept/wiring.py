"""What a feature of the engine is given when it installs itself for a count."""

from __future__ import annotations

from dataclasses import dataclass

from pytest_flops.engines.shared.patch_table import PatchTable
from pytest_flops.engines.torch.context import Context
from pytest_flops.engines.torch.declared.calls import Declared
from pytest_flops.engines.torch.intercept.composites import Composites
from pytest_flops.engines.torch.intercept.mode import CountingMode
from pytest_flops.engines.torch.module_tree import ModuleTree


@dataclass(frozen=True)
class Wiring:
    """The parts of one pass over a model that a feature may hook into."""

    model: object
    context: Context
    modules: ModuleTree
    declared: Declared
    composites: Composites
    mode: CountingMode
    patches: PatchTable
