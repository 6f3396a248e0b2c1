"""NNX modules behind `nnx.bridge.ToLinen`, whose rows lie below that wrapper's."""

from __future__ import annotations

from pytest_flops.engines.jax.adapters import compat
from pytest_flops.engines.jax.adapters.instances import Guessing, Instances
from pytest_flops.engines.jax.adapters.nnx import FAMILY
from pytest_flops.engines.jax.tracing.protocol import TraceContext


def follow_nnx_in_linen(context: TraceContext) -> None:
    """Adopt the NNX module that a `ToLinen` builds anew in each call."""
    instances = Instances(context, FAMILY, Guessing())

    def adopt(module: object) -> None:
        if context.activity.is_on and context.modules.running:
            instances.adopt_inner(module, context.modules.running[-1].call.paths)

    compat.on_bridged_call(context.patches, adopt)
