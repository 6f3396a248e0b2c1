"""What a count knows of tensors' values, and what happens when the model needs one."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

import torch

from pytest_flops.engines.torch import callers, compat
from pytest_flops.engines.torch.abstract.blank import is_blank
from pytest_flops.engines.torch.abstract.weightless import Weightless, weightless
from pytest_flops.engines.torch.forms import Form
from pytest_flops.engines.torch.memory.storages import Storages
from pytest_flops.engines.torch.ownership import Ownership
from pytest_flops.engines.torch.settings import Settings
from pytest_flops.model.tree import module_label


class NeedsValues(BaseException):
    """Ends a pass. It is no Exception, so that the model's own handlers let it through."""


@dataclass(frozen=True)
class Read:
    """The place where a model first needed a value that had not been computed."""

    what: str
    module: str
    line: str
    deferred: bool  # The value needs no weights, and was skipped only for its size.
    is_work: bool = False  # The value is needed for arithmetic that the count cannot see.

    def __str__(self) -> str:
        return f"{module_label(self.module)} needs a computed value for {self.what}, at {self.line}"


class Values:
    """Tells known tensors from unknown ones, and makes the latter."""

    def __init__(self, settings: Settings, ownership: Ownership, storages: Storages) -> None:
        self._executes = settings.executes
        self._may_execute = settings.options.execute != "never" and not settings.is_block
        self._ownership = ownership
        self._storages = storages
        self.first_read: Read | None = None
        self.first_stand_in: Read | None = None  # The model got a stand-in for a number here.
        self.has_abstract = False  # The model or an argument has no values to run on.
        self.on_first_stale: Callable[[], object] = lambda: None
        self._has_stale = False

    @property
    def can_execute(self) -> bool:
        """This says whether the count could start again, and compute every value."""
        return self._may_execute and not self.has_abstract

    def note_stand_in(self, line: str) -> None:
        path = self._ownership.here().node.path
        self.first_stand_in = self.first_stand_in or Read("item()", path, line, deferred=False)

    def form_of(self, tensor: torch.Tensor) -> Form | None:
        """Return a tensor's form if its values are unknown, and None if they are known."""
        if isinstance(tensor, Weightless):
            return tensor.form
        if is_abstract(tensor):
            self.has_abstract = True
            return Form.of(tensor)
        storage = self._storages.real.storage_of(tensor) if self._has_stale else None
        if storage is not None and storage.stale is not None:
            return Form.of(tensor, deferred=storage.stale)
        return None

    def mark_stale(self, tensor: torch.Tensor, deferred: bool) -> None:
        """Record that a real tensor has wrong values, since the operation that writes it was
        skipped.
        """
        storage = self._storages.of(tensor)
        storage.stale = deferred and storage.stale is not False
        if not self._has_stale:
            self._has_stale = True
            self.on_first_stale()

    def make(self, form: Form, nbytes: int | None = None) -> torch.Tensor:
        """Return a tensor whose values do not matter. Its memory counts, but making it
        is no work.
        """
        frame = self._ownership.here()
        if not self._executes:
            size = form.nbytes if nbytes is None else nbytes
            return weightless(form, self._storages.allocations.new(size, frame, is_derived=True))
        with compat.modes_paused():
            tensor = torch.zeros(form.shape, dtype=form.dtype, device=form.device)
        self._storages.adopt(tensor, frame, is_derived=True)
        return tensor

    def require(self, what: str, deferred: bool = False) -> NoReturn:
        # The read is kept here too, since TorchScript and a bare `except` swallow the exception.
        if self.first_read is None:
            path, line = self._ownership.here().node.path, callers.model_line()
            self.first_read = Read(what, path, line, deferred)
        raise NeedsValues


def is_abstract(tensor: torch.Tensor) -> bool:
    return tensor.is_meta or isinstance(tensor, Weightless | compat.FakeTensor) or is_blank(tensor)
