"""Deciding what becomes of a call of compiled code."""

from __future__ import annotations

import sys
from collections.abc import Callable

import torch

from pytest_flops.engines.shared.patch_table import Patch
from pytest_flops.engines.torch.compiled import compat
from pytest_flops.engines.torch.compiled.frames import FrameCompiler
from pytest_flops.engines.torch.intercept.wiring import Wiring

# `cond` and `flex_attention` compile their functions for their own ends, also in an eager model.
_OPERATORS = ("torch._higher_order_ops.", "torch.nn.attention.")
_EAGER = "The model uses torch.compile, but it was counted as if it ran eagerly. "


class Regions:
    """Notices compiled code in the eager pass, and has it compiled in the second one."""

    def __init__(self, wiring: Wiring) -> None:
        self._wiring = wiring
        self._settings = wiring.context.settings
        self._meters = wiring.context.meters
        self._users_stance = self._our_stance = compat.stance()
        self._compiler: FrameCompiler | None = None

    def install(self) -> None:
        patches = self._wiring.patches
        patches.enter_context(torch.compiler.set_stance("force_eager"))
        self._our_stance = compat.stance()
        patches.apply(Patch(compat.CHOOSE_CALLBACK, self._choose_callback))
        if self._settings.compiles:
            self._compiler = FrameCompiler(self._wiring)
            self._compiler.install()

    def _choose_callback(self, original: Callable[[object], object], callback: object) -> object:
        """Return what Dynamo is to call for each frame of a region, or None to run it eagerly."""
        stance = self._users_stance if compat.stance() is self._our_stance else compat.stance()
        if not callback or stance.stance == "force_eager" or _is_for_an_operator():
            return None
        if self._compiler is not None:
            return self._compiler.callback_for(callback)
        if self._settings.options.named_device is None:
            self._meters.tree.remark(
                _EAGER + "To follow the compiler, name a device, as in .using(device='h100')."
            )
        elif self._settings.is_block:
            self._meters.tree.remark(_EAGER + "To follow the compiler, use count and not watch.")
        else:
            self._meters.recorder.met_compiled_code = True
        return None


def _is_for_an_operator() -> bool:
    frame = sys._getframe(1)
    while (name := frame.f_globals.get("__name__", "")).startswith(("pytest_flops.", "torch._dy")):
        if frame.f_back is None:
            break
        frame = frame.f_back
    return bool(name.startswith(_OPERATORS))
