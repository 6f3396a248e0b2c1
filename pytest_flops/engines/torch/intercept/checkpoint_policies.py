"""Selective checkpoints whose policies were written for a GPU."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch.utils.checkpoint import CheckpointPolicy

from pytest_flops.engines.shared.patch_table import PatchTable
from pytest_flops.engines.torch import compat
from pytest_flops.engines.torch.activity import Activity

Policy = Callable[..., object]

_aten = torch.ops.aten
_CPU_ATTENTION = _aten._scaled_dot_product_flash_attention_for_cpu.default
_GPU_ATTENTION = (
    _aten._scaled_dot_product_flash_attention.default,
    _aten._scaled_dot_product_efficient_attention.default,
    _aten._scaled_dot_product_cudnn_attention.default,
)
_SAVES = (True, CheckpointPolicy.MUST_SAVE, CheckpointPolicy.PREFER_SAVE)


class CheckpointPolicies:
    """A policy that saves one of a GPU's attention kernels also saves the CPU's."""

    def __init__(self, activity: Activity) -> None:
        self._activity = activity

    def install(self, patches: PatchTable) -> None:
        # `checkpoint` imports Dynamo before it makes a policy's contexts.
        wrap = functools.partial(compat.wrap_checkpoint_policies, patches, self._widened)
        patches.when_imported(compat.DYNAMO, wrap)

    def _widened(self, policy: Policy) -> Policy:
        return functools.partial(_ask, policy) if self._activity.is_on else policy


def _ask(policy: Policy, context: object, op: object, /, *args: object, **kwargs: object) -> object:
    answer = policy(context, op, *args, **kwargs)
    if op is not _CPU_ATTENTION or answer in _SAVES:
        return answer
    others = (policy(context, kernel, *args, **kwargs) for kernel in _GPU_ATTENTION)
    return next((other for other in others if other in _SAVES), answer)
