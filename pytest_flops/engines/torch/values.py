"""What a count knows of tensors' values, and what happens when the model reads one."""

from __future__ import annotations

import functools
import os
import traceback
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from pytest_flops.engines.shared.patching import Patches
from pytest_flops.engines.torch import active, compat, functions
from pytest_flops.engines.torch.weightless import READERS, Form, Weightless
from pytest_flops.model.tree import module_label

if TYPE_CHECKING:
    from pytest_flops.engines.torch.ledger import Ledger

_LIBRARY_FOLDERS = (
    os.path.dirname(torch.__file__) + os.sep,
    os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep,
)


class NeedsValues(BaseException):
    """Ends an attempt. Not an Exception, so that the model's own handlers let it through."""


@dataclass(frozen=True)
class Read:
    what: str
    module: str
    line: str
    deferred: bool

    def __str__(self) -> str:
        return f"{module_label(self.module)} needs a computed value for {self.what}, at {self.line}"


class Values:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.first_read: Read | None = None
        # Storages that a skipped operation should have written, and whether it was only deferred.
        self._stale: dict[int | None, tuple[bool, object]] = {}

    def form_of(self, tensor: torch.Tensor) -> Form | None:
        """The tensor's form if its values are unknown."""
        if isinstance(tensor, Weightless):
            return tensor.form
        if tensor.is_meta:
            return Form.of(tensor)
        if self._stale and (stale := self._stale.get(compat.storage_id(tensor))):
            return Form.of(tensor, deferred=stale[0])
        return None

    def mark_stale(self, tensor: torch.Tensor, deferred: bool) -> None:
        known = self.form_of(tensor)
        deferred = deferred and (known is None or known.deferred)
        if (storage := compat.storage_id(tensor)) is not None:
            self._stale[storage] = deferred, compat.reserve_storage_id(tensor)

    def require(self, what: str, deferred: bool = False) -> NoReturn:
        # Kept here as well, since TorchScript and bare excepts swallow the exception.
        if self.first_read is None:
            path = self._ledger.here().node.path
            self.first_read = Read(what, path, model_line(traceback.extract_stack()), deferred)
        raise NeedsValues


def model_line(stack: traceback.StackSummary) -> str:
    """The innermost line that is neither PyTorch's nor ours."""
    for frame in reversed(stack):
        if not frame.filename.startswith((*_LIBRARY_FOLDERS, "<frozen")):
            return f"{frame.filename}:{frame.lineno}" + (f": {frame.line}" if frame.line else "")
    return "an unknown line"


def guard_plain_tensors(patches: Patches) -> None:
    """Watch the reads and writes of real tensors that the dispatcher does not see."""
    for name in READERS:
        patches.wrap(torch.Tensor, name, functools.partial(_read, name))
    patches.set(torch.Tensor, "data", property(compat.TENSOR_DATA.__get__, _set_data))


def _read(name: str, original: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    session = active.local.session
    if session is None:
        return original(tensor, *args, **kwargs)
    if not session.executes and (form := session.values.form_of(tensor)):
        session.values.require(f"{name.strip('_')}()", form.deferred)
    if name in ("numpy", "data_ptr", "__dlpack__"):
        functions.on_memory_escape(session, name.strip("_"))
    return original(tensor, *args, **kwargs)


def _set_data(tensor: torch.Tensor, source: torch.Tensor) -> None:
    session = active.local.session
    if session is None or session.journal is None:
        compat.TENSOR_DATA.__set__(tensor, source)
        return
    form = session.values.form_of(source)
    with compat.modes_paused():
        if isinstance(tensor, Weightless):
            tensor.become(form or Form.of(source))
            return
        session.journal.before_rebinding(tensor)
        if form is not None:
            source = form.on(tensor.device)
            session.values.mark_stale(source, form.deferred)
        compat.TENSOR_DATA.__set__(tensor, source)
