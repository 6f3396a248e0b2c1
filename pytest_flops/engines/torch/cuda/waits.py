"""The operators for which the host waits on a GPU, although they return no value to it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from pytest_flops.engines.torch.abstract.planner import FACTORIES
from pytest_flops.engines.torch.cuda.counted import CountedGpu
from pytest_flops.engines.torch.forms import tensors_in
from pytest_flops.engines.torch.intercept.mode import Args, Handler, Kwargs
from pytest_flops.engines.torch.intercept.wiring import Wiring
from pytest_flops.engines.torch.ownership import Frame
from pytest_flops.engines.torch.rules.operators import NoKnowledge, Operator
from pytest_flops.engines.torch.rules.registry import Call

# These read a status or a norm back to the host. The names that end in `_ex` do not.
_READ_A_STATUS = frozenset(
    """
    _linalg_check_errors _linalg_svd _linalg_eigh linalg_eig _linalg_eigvals linalg_lstsq
    linalg_pinv linalg_matrix_exp linalg_lu_factor cholesky cholesky_inverse _ctc_loss
    """.split()  # noqa: SIM905
)
_INDEXING = frozenset({"index", "index_put", "_index_put_impl"})


class Waits:
    """Finds the operands that a call waits for, and records one host sync if there are any."""

    def __init__(self, wiring: Wiring, gpu: CountedGpu) -> None:
        self._mode = wiring.mode
        self._meters = wiring.context.meters
        self._gpu = gpu

    def handler_for(self, operator: Operator) -> Handler | None:
        name = operator.name
        if operator.is_composite:
            return None
        if name in FACTORIES:
            return functools.partial(self._make_like, self._mode.own_handler(operator))
        waits: Callable[[Operator, Call], bool]
        if name in _READ_A_STATUS:
            waits = self._reads_status
        elif name in _INDEXING:
            waits = self._needs_indices
        elif name in ("copy", "_to_copy"):
            waits = self._blocks
        else:
            return None
        return functools.partial(self._call, waits, self._mode.own_handler(operator))

    def _call(
        self,
        waits: Callable[[Operator, Call], bool],
        handler: Handler,
        operator: Operator,
        frame: Frame,
        args: Args,
        kwargs: Kwargs,
    ) -> object:
        __tracebackhide__ = True
        result = handler(operator, frame, args, kwargs)
        if waits(operator, operator.call(args, kwargs, result, NoKnowledge())):
            self._meters.recorder.record_host_sync(frame, self._meters.storages.under(result))
        return result

    def _make_like(
        self, handler: Handler, operator: Operator, frame: Frame, args: Any, kwargs: Kwargs
    ) -> object:
        """`zeros_like` and its kin do not read their operand, but they take its device."""
        __tracebackhide__ = True
        on_host = self._gpu.makes_on_host
        with self._gpu.placing(self._gpu.is_on_host(args[0]) if on_host is None else on_host):
            return handler(operator, frame, args, kwargs)

    def _is_awaited(self, tensor: torch.Tensor) -> bool:
        return any(storage.is_awaited for storage in self._meters.storages.under(tensor))

    def _reads_status(self, operator: Operator, call: Call) -> bool:
        return not self._gpu.is_on_host(call[0])

    def _blocks(self, operator: Operator, call: Call) -> bool:
        """A copy between the host and the GPU ends with a wait, unless it is `non_blocking`."""
        source = call["src"] if operator.name == "copy" else call[0]
        if call["non_blocking"] or not isinstance(source, torch.Tensor) or not source.numel():
            return False
        if self._gpu.is_on_host(source) == self._gpu.is_on_host(call.out):
            return False
        return self._gpu.is_named or self._is_awaited(source)

    def _needs_indices(self, operator: Operator, call: Call) -> bool:
        """Indices on the host are copied first, and a mask is turned into indices."""
        indices = tensors_in(call["indices"])
        if self._gpu.is_on_host(call[0]):
            return False
        if self._gpu.is_named and any(map(self._gpu.is_on_host, indices)):
            return True
        # The count's own rule sees the masks of `index`. One number is put in by `masked_fill_`.
        if operator.name == "index" or (len(indices) == 1 and call["values"].numel() == 1):
            return False
        return any(index.dtype is torch.bool and self._is_awaited(index) for index in indices)


def check_for_overflow(wiring: Wiring, operator: Operator) -> Handler | None:
    """Take it that GradScaler finds no overflow, so that its step is counted from shapes too."""
    if operator.name != "_amp_foreach_non_finite_check_and_unscale":
        return None

    def check(operator: Operator, frame: Frame, args: Any, kwargs: Kwargs) -> object:
        __tracebackhide__ = True
        result = wiring.mode.dispatch(operator, frame, args, kwargs)
        for storage in wiring.context.meters.storages.under(args[1]):
            storage.stale = None  # The flag keeps the zero that it was made with.
        return result

    return check
