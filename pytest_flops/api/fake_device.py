"""`fake_device`, for importing and building a model as it would be on an accelerator."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator

from pytest_flops.common.checks import Check, is_count, optional
from pytest_flops.devices import Device
from pytest_flops.devices.current import as_current
from pytest_flops.devices.device import as_device
from pytest_flops.engines import loading
from pytest_flops.engines.shared.activity import Activity
from pytest_flops.engines.shared.patch_table import PatchTable

_DEVICE = Check(lambda value: isinstance(value, str | Device), "a name such as 'h100', or a Device")
_COUNT = optional(Check(lambda n: is_count(n) and int(n) > 0, "a number of devices, 1 or more"))


@contextlib.contextmanager
def fake_device(
    device: str | Device, *, count: int | None = None, stand_ins: Iterable[str] = ()
) -> Iterator[Device]:
    """Let imports, constructors and counts in a `with` block see an accelerator that is not there.

    Large arrays that are put on it take no memory and have no values. `count` is the number of
    such devices that the machine seems to have. The packages in `stand_ins`, such as "flash_attn",
    can be imported although they are not installed. Everything is put back when the block ends.
    """
    __tracebackhide__ = True
    _DEVICE.require("device", device)
    _COUNT.require("count", count)
    device = as_device(device)
    with PatchTable(Activity()) as block:
        block.enter_context(as_current(device))

        def enter(framework: str) -> None:
            block.enter_context(loading.fake_device(framework, device, count and int(count)))

        # A project may have both frameworks installed, and should pay only for the one it imports.
        for framework in ("torch", "jax"):
            block.when_imported(framework, functools.partial(enter, framework))
        if stand_ins:
            block.enter_context(loading.stand_ins(stand_ins))
        yield device
