"""FSDP2 gathers weights into memory that it resizes, often while another module is running."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

import torch

from pytest_flops.engines.shared.patch_table import Patch, PatchTable
from pytest_flops.engines.torch.context import Context
from pytest_flops.engines.torch.distributed import compat
from pytest_flops.engines.torch.distributed.exchanges import NETWORK_LANE
from pytest_flops.engines.torch.module_tree import ModuleTree
from pytest_flops.model.peak import MemoryKind


class FullySharded:
    """Charges each transfer to the module whose weights it moves, and follows their memory."""

    def __init__(self, context: Context, modules: ModuleTree) -> None:
        self._settings = context.settings
        self._journal = context.journal
        self._meters = context.meters
        self._modules = modules
        self._lanes: dict[object, int] = {}

    def install(self, patches: PatchTable) -> None:
        def follow() -> None:
            compat.wrap_fsdp_transfers(patches, self._transfer)
            if not self._settings.is_watching:
                compat.skip_pinning(patches)
            patches.apply(
                Patch("torch:UntypedStorage.resize_", self._resize),
                Patch("torch.cpu:stream", self._on_stream),
            )

        patches.when_imported(compat.FSDP_MODULE, follow)

    def _transfer(
        self, original: Callable[..., object], state: object, /, *args: object, **kwargs: object
    ) -> object:
        __tracebackhide__ = True
        meters = self._meters
        group, frame = compat.FsdpGroup(state), meters.ownership.here()
        node = self._modules.nodes.get(id(group.modules[0]), frame.node)
        meters.storages.classify(group.gathered(), MemoryKind.WEIGHTS)
        if group.is_offloaded and self._settings.options.accelerator is None:
            meters.tree.remark(
                "FSDP offloads to the host, but peak_bytes includes that memory. To leave it out, "
                'name the GPU, as in .using(device="h100").'
            )
        # A hook may start a transfer inside a fused call, or while a gradient is accumulated.
        with (
            meters.ownership.changed(
                node=node, muted=frame.aside, hidden=frame.aside and frame.hidden, region=None
            ),
            meters.storages.allocations.collecting() as buffers,
        ):
            result = original(state, *args, **kwargs)
        # A buffer may last until a later backward pass, which does not make it an activation.
        meters.recorder.left_out += buffers
        meters.storages.classify(group.gathered(), MemoryKind.WEIGHTS)
        gradients = [shard.grad for shard in group.shards()], group.unreduced_gradients()
        meters.storages.classify(gradients, MemoryKind.GRADIENTS)
        return result

    @contextlib.contextmanager
    def _on_stream(
        self, original: Callable[[object], contextlib.AbstractContextManager[None]], stream: object
    ) -> Iterator[None]:
        """FSDP communicates on streams of its own. It names them on a CPU too, so each
        gets a lane.
        """
        recorder, before = self._meters.recorder, self._meters.recorder.lane
        if stream is not None and stream is not torch.cpu.current_stream():
            recorder.lane = self._lanes.setdefault(stream, NETWORK_LANE + 1 + len(self._lanes))
        try:
            with original(stream):
                yield
        finally:
            recorder.lane = before

    def _resize(
        self, original: Callable[..., object], memory: torch.UntypedStorage, size: int
    ) -> object:
        storage = self._meters.storages.real.storage_at(memory)
        if storage is None or not storage.is_new:
            self._journal.before_change(memory)
        if storage is not None:
            storage.resize(size)
        return original(memory, size)
