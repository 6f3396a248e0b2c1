"""Letting Dynamo convert the frames of compiled code, and recording what it could not convert."""

from __future__ import annotations

import functools
import os
import traceback
import types
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from pytest_flops.engines.shared.patch_table import Patch
from pytest_flops.engines.shared.patching import Function, Patches
from pytest_flops.engines.torch.abstract.weightless import Weightless
from pytest_flops.engines.torch.compiled import compat, tracing
from pytest_flops.engines.torch.compiled.graphs import operators
from pytest_flops.engines.torch.compiled.graphs.backend import Backend
from pytest_flops.engines.torch.compiled.graphs.owners import Owners
from pytest_flops.engines.torch.intercept.wiring import Wiring
from pytest_flops.model.operation import Kernel, Operation, Phase
from pytest_flops.model.tree import Node

# These modules of ours pass calls on to the model's code. What our others call is not compiled.
_GO_BETWEENS = ("patching", "patch_table", "modules", "ddp")
_TORCH = os.path.join(os.path.dirname(torch.__file__), "")
# DDP, FSDP and the optimizers always break the graph around what they wrap, which is no fault.
_WRAPPERS = tuple(
    _TORCH + part for part in (os.path.join("nn", "parallel"), "distributed", "optim")
)
_Locals = Mapping[str, object]


@dataclass(eq=False)
class _Callback:
    """Dynamo calls this for each frame that has no fitting code. It is also that code's key."""

    compiler: FrameCompiler
    convert: Function
    convert_with_breaks: Function

    def __call__(self, frame: Any, *state: object) -> object:
        __tracebackhide__ = True
        return self.compiler.on_frame(self, frame, state)


class FrameCompiler:
    """Stands between Dynamo and the user's backend for one pass over a model."""

    def __init__(self, wiring: Wiring) -> None:
        self._wiring = wiring
        self._meters = wiring.context.meters
        self._tracing = tracing.Tracing(wiring)
        self._owners = Owners(wiring.modules.nodes)
        self._callbacks: list[tuple[object, _Callback]] = []
        self._met: list[types.CodeType] = []
        self._last_guards: dict[tuple[int, _Callback], Any] = {}  # The int is the code's id.
        self._recompiled: set[types.CodeType] = set()
        self._breaks: dict[str, tuple[Node, str]] = {}

    def install(self) -> None:
        patches = self._wiring.patches
        with self._tracing.unpatched():
            compat.prime_tables()
        patches.enter_context(compat.own_caches(self._met))
        compat.configure(patches)
        compat.accept_as_gradient(patches, Weightless)
        patches.apply(*(Patch(target, self._unpatched) for target in compat.WRAP_FOR_COMPILING))
        patches.callback(self._record_breaks)
        mode = self._wiring.mode
        mode.run_kernel = functools.partial(operators.run_or_fill, mode.run_kernel)

    def _unpatched(self, original: Function, /, *args: object, **kwargs: object) -> object:
        with self._tracing.unpatched():
            return original(*args, **kwargs)

    def callback_for(self, users: object) -> _Callback:
        """Return our callback for a region. Regions with equal options share compiled code."""
        if isinstance(users, _Callback):
            return users
        key = _, name, options, _ = compat.users_backend(users)
        known = next((callback for other, callback in self._callbacks if other == key), None)
        if known is None:
            backend = Backend(self._wiring, self._owners, self._tracing, name, options)
            converters = (compat.with_backend(users, backend, breaks) for breaks in (False, True))
            self._callbacks.append((key, known := _Callback(self, *converters)))
        return known

    def on_frame(self, callback: _Callback, frame: Any, state: Sequence[object]) -> object:
        __tracebackhide__ = True
        code = frame.f_code
        module = str(frame.f_globals.get("__name__"))
        if module.startswith("pytest_flops.") or code.co_filename.startswith(tracing.OUR_FOLDER):
            return compat.skip_frame(with_callees=module.rpartition(".")[2] not in _GO_BETWEENS)
        if self._meters.ownership.here().hidden:  # Nothing of this call is counted.
            return compat.skip_frame(with_callees=True, is_lasting=False)
        if not compat.is_skipped(code):
            self._met.append(code)
        self._owners.enter_frame(frame.f_locals)
        with self._tracing.active(), Patches() as patches:
            compat.on_graph_break(patches, self._on_break)
            try:
                result: Any = callback.convert(frame, *state)
            except compat.REFUSALS:
                if not self._tracing.has_refused:
                    raise
                # The break is the count's own, so `fullgraph=True` must not fail for it.
                result = callback.convert_with_breaks(frame, *state)
            if result.guarded_code is not None:
                guards = result.guarded_code.guard_manager
                if (earlier := self._last_guards.get((id(code), callback))) is not None:
                    self._remark_on_recompilation(frame, earlier)
                self._last_guards[id(code), callback] = guards
                compat.replace_guards(result.guarded_code, functools.partial(self._fits, guards))
        return result

    def _fits(self, guards: Any, variables: _Locals) -> bool:
        """The guards were made without our patches, and hold only without them."""
        self._owners.enter_frame(variables)
        with self._tracing.unpatched():
            return bool(guards.check(variables))

    def _remark_on_recompilation(self, frame: Any, guards: Any) -> None:
        """Only a function's first recompilation gets a remark, since the others are alike."""
        code, failed = frame.f_code, guards.check_verbose(frame.f_locals).verbose_code_parts
        if code in self._recompiled:
            return
        self._recompiled.add(code)
        reason = str(failed[0]).partition("  #")[0].strip() if failed else "a guard failed"
        self._meters.tree.remark(
            f"torch.compile recompiles {code.co_name} ({code.co_filename}:{code.co_firstlineno}) "
            f"within the step, since this guard fails: {reason}"
        )

    def _on_break(self, reason: str, stack: Sequence[traceback.FrameSummary]) -> None:
        """Dynamo meets a break again in each frame around it, and it counts once for its line."""
        own = [entry for entry in stack if not entry.filename.startswith(_TORCH)]
        is_planned = not own and any(entry.filename.startswith(_WRAPPERS) for entry in stack)
        if self._tracing.has_refused or is_planned or not stack:
            return
        where = (own or stack)[-1]
        source = f"{where.filename}:{where.lineno}" + (f": {where.line}" if where.line else "")
        node = self._meters.ownership.here().node
        first, said = self._breaks.get(source, (node, _summary(reason)))
        self._breaks[source] = max(first, node, key=lambda one: len(one.path)), said

    def _record_breaks(self) -> None:
        for source, (node, reason) in self._breaks.items():
            operation = Operation(
                "graph_break",
                kernel=Kernel.NONE,
                launches=0,
                is_graph_break=True,
                source=source,
                reason=reason,
            )
            self._meters.recorder.write(operation, node, Phase.FORWARD)


def _summary(reason: str) -> str:
    """Return Dynamo's title of a break and the first sentence of its explanation."""
    title, *rest = (line.strip() for line in reason.strip().splitlines() or [""])
    label = "Explanation: "
    explanation = next((line.removeprefix(label) for line in rest if line.startswith(label)), "")
    return f"{title.rstrip('.')}. {explanation.partition('. ')[0]}" if explanation else title
