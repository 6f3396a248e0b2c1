"""The replay of a trace on three clocks: the host's, the device's and the links'.

The host launches kernels one after another, and runs ahead of the device until it has to read a
result. The device runs one kernel at a time. A collective or a transfer in a side lane runs
beside the kernels, and costs time only when a kernel needs its result before it has arrived.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from pytest_flops.devices.calibration import Calibration
from pytest_flops.meters.fusion import CompiledGraph
from pytest_flops.meters.timing.terms import Price
from pytest_flops.model.operation import Kernel, Operation, Phase
from pytest_flops.model.trace import Block, OpCall
from pytest_flops.model.tree import Node

_MICROSECOND = 1000
_HOST_BYTES_PER_NANOSECOND = 50  # This is a guess at a CPU's bandwidth, for offloaded work.
_HEAVY = (Kernel.PRODUCT, Kernel.CONVOLUTION, Kernel.ATTENTION)

Owners = tuple[Node, tuple[Node, ...]]  # These are a call's owner and the modules that share it.
Pricer = Callable[[Operation, bool, bool], Price]  # It is told: backward pass, and compiled.


class _Ready(NamedTuple):
    """The time at which a block's values are there, and the exchange that they waited for."""

    time: int
    exchange: OpCall | None = None


class Schedule:
    """The time of a step in nanoseconds, split into the kernels and the waits between them."""

    def __init__(self, price: Pricer, calibration: Calibration, is_xla: bool) -> None:
        self.now = 0  # This is the device's clock, and at the end the time of the whole step.
        self.kernels: Counter[tuple[Owners, Price]] = Counter()
        # The device idled for these nanoseconds, by the figure that they go to.
        self.waits: Counter[tuple[Owners, str]] = Counter()
        self.unmeasured = 0.0  # This much of the waits rests on no measurement.
        self._price = price
        self._calibration = calibration
        self._is_xla = is_xla
        self._host = 0
        self._ready: dict[Block, _Ready] = {}
        self._lanes: dict[object, _Ready] = {}  # This holds side lanes, and the two kinds of link.

    def run(self, calls: Sequence[OpCall]) -> Schedule:
        # XLA launches a whole program's kernels without Python, so its host is never behind.
        eager, compiled, entry = (
            0 if self._is_xla else round(_MICROSECOND * self._calibration.factor(f"host.{name}"))
            for name in ("eager", "compiled", "graph")
        )
        has_lanes = any(call.lane for call in calls)
        for call in calls:
            operation, repeats = call.operation, call.repeats
            if operation.is_host_sync and repeats:
                self._wait_for(self._inputs(call))
                sync = repeats * round(_MICROSECOND * self._calibration.factor("host.sync"))
                self._host = max(self._host, self.now) + sync
            elif operation.is_graph_entry:
                self._host += entry * repeats
            elif operation.kernel is Kernel.NONE and repeats and not operation.transfer_bytes:
                if call.writes and call.writes[0].is_on_host and any(operation.work):
                    self._compute_on_host(call)
                continue
            is_compiled = call.graph is not None
            if not (type(call.graph) is CompiledGraph and call.graph.is_cuda_graph):
                self._host += (compiled if is_compiled else eager) * operation.launches * repeats
            price = self._price(operation, call.phase is Phase.BACKWARD, is_compiled)
            if repeats and (operation.collective or operation.transfer_bytes):
                self._exchange(call, price.total * repeats)
            elif has_lanes:
                self._compute_beside_lanes(call, price)
            else:
                self._compute(call, price)
        for last in self._lanes.values():
            self._wait_for(last)
        return self

    def _compute(self, call: OpCall, price: Price) -> None:
        if self._host > self.now:
            self._wait_for_host(call)
        if price.total and call.repeats:
            self.now += price.total * call.repeats
            self.kernels[(call.owner, call.sharers), price] += call.repeats

    def _compute_beside_lanes(self, call: OpCall, price: Price) -> None:
        inputs = self._inputs(call)
        # A kernel in a side lane takes its share of the device, but holds up no other kernel while
        # it waits. XLA moves small kernels to wherever they let a collective overlap.
        if call.lane or (self._is_xla and call.operation.kernel not in _HEAVY):
            done = _Ready(
                max(inputs.time, self._host) + price.total * call.repeats, inputs.exchange
            )
            self._lanes[call.lane] = max(done, self._lanes.get(call.lane, done), key=_time)
            self._compute(call, price)
        else:
            self._wait_for(inputs)
            self._compute(call, price)
            done = _Ready(self.now)
        for block in call.writes:
            self._ready[block] = done

    def _compute_on_host(self, call: OpCall) -> None:
        """The CPU does the work on offloaded blocks, such as an offloaded optimizer's step."""
        nbytes = sum(block.nbytes for block in (*call.reads, *call.writes))
        nanoseconds = nbytes * call.repeats // _HOST_BYTES_PER_NANOSECOND
        self._host = max(self._host, self._inputs(call).time) + nanoseconds
        if (idle := self._host - self.now) > 0 and nanoseconds:
            self.now = self._host
            self.unmeasured += idle
            for figure in ("seconds.communication", "slowdowns.offloading"):
                self.waits[(call.owner, call.sharers), figure] += idle

    def _exchange(self, call: OpCall, nanoseconds: int) -> None:
        if not call.lane:
            self._wait_for_host(call)
        # Each lane has its own copy engine, while all collectives share the links.
        link = "collectives" if call.operation.collective else ("transfers", call.lane)
        earliest = 0 if call.lane and call.reads else self.now
        busy = self._lanes.get(link, _Ready(0)).time
        start = max(earliest, busy, self._host, self._inputs(call).time)
        done = self._lanes[link] = _Ready(start + nanoseconds, call)
        for block in call.writes:
            self._ready[block] = done
        if not call.lane:
            self._wait_for(done)
        elif call.operation.collective:
            # A collective's own kernel takes some multiprocessors away from those beside it.
            taken = round(nanoseconds * self._calibration.factor("overlap"))
            self._wait_for(_Ready(self.now + taken, call))

    def _inputs(self, call: OpCall) -> _Ready:
        ready = self._ready
        known = [ready[block] for block in (*call.reads, *call.writes) if block in ready]
        return max(known, key=_time, default=_Ready(0))

    def _wait_for_host(self, call: OpCall) -> None:
        if self._host > self.now:
            self.waits[(call.owner, call.sharers), "seconds.launches"] += self._host - self.now
            # Only the host's time for an eager launch has been measured.
            self.unmeasured += 0 if call.graph is None else self._host - self.now
            self.now = self._host

    def _wait_for(self, ready: _Ready) -> None:
        """Idle until an exchange has ended, and charge the time to the module that started it."""
        call, idle = ready.exchange, ready.time - self.now
        if call is None or idle <= 0:
            return
        self.now = ready.time
        self.waits[(call.owner, call.sharers), "seconds.communication"] += idle
        if call.operation.transfer_bytes:
            self.waits[(call.owner, call.sharers), "slowdowns.offloading"] += idle
        self.unmeasured += idle * self._price(call.operation, False, False).unmeasured


def _time(ready: _Ready) -> int:
    return ready.time
