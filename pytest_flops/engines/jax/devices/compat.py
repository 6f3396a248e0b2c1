"""The private API of JAX's runtime that fake devices rely on."""

from __future__ import annotations

import importlib
import types
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.core import ShapedArray
from jax.sharding import Mesh, Sharding

from pytest_flops.engines.shared.patching import Patches

_bridge: Any = importlib.import_module("jax._src.xla_bridge")
_core: Any = importlib.import_module("jax._src.core")
_cudnn: Any = importlib.import_module("jax._src.cudnn.fused_attention_stablehlo")
_dispatch: Any = importlib.import_module("jax._src.dispatch")
_mesh: Any = importlib.import_module("jax._src.mesh")
_pjit: Any = importlib.import_module("jax._src.pjit")
_pxla: Any = importlib.import_module("jax._src.interpreters.pxla")
_shardings: Any = importlib.import_module("jax._src.sharding_impls")

Client: type = importlib.import_module("jaxlib.xla_client").Client
AbstractDevice: type = _mesh.AbstractDevice
_CUDNN_VERSION = 91100
_PALLAS = "jax._src.pallas", "jax._src.tpu_info", "jax._src.gpu_info"


def is_runtime(frame: types.FrameType) -> bool:
    """Return whether a frame is of the code that compiles for devices and runs on them.

    Pallas is no such code, since it asks about the device to shape a kernel while it is traced.
    """
    module = frame.f_globals.get("__name__", "")
    return module.startswith(("jax._src.", "jaxlib.")) and not module.startswith(_PALLAS)


def choose_backends(patches: Patches, choose: Callable[[object], object | None]) -> None:
    """Let `choose` find the client of a platform's name. Where it returns None, JAX does."""

    def backend(original: Callable[..., object], platform: object = None) -> object:
        return choose(platform) or original(platform)

    def forget() -> None:
        for cached in (_bridge.get_backend, _bridge.local_devices, _bridge.process_count):
            cached.cache_clear()

    patches.callback(forget)
    patches.wrap(_bridge, "_get_backend_uncached", backend)
    forget()


def host_client() -> Any:
    return _bridge.backends()["cpu"]


def concrete_mesh() -> Mesh:
    """Return the mesh that `jax.set_mesh` has set, which is empty if there is none."""
    mesh: Mesh = _mesh.get_concrete_mesh()
    return mesh


def pass_cudnn_checks(patches: Patches, capability: tuple[int, int]) -> None:
    """Answer the checks of cuDNN's attention as this GPU would. Tracing it needs no real one."""

    def parsed(text: str) -> tuple[int, ...]:
        return tuple(map(int, text.split(".")))

    patches.set(_cudnn, "check_cudnn_version", lambda: _CUDNN_VERSION)
    patches.set(_cudnn, "check_compute_capability", lambda least: capability >= parsed(least))
    patches.set(_cudnn, "is_cuda_compute_capability_equal", lambda one: capability == parsed(one))


def array_of_shards(
    aval: ShapedArray, sharding: Sharding, shard: Callable[[Sequence[int], Any], Any], like: Any
) -> jax.Array:
    """Make an array whose devices all hold what `shard` returns for a shape and a dtype.

    `like` is one of JAX's result handlers, which gives the array its type, or None for a new one.
    """
    stored = _core.physical_aval(aval)  # A random key is stored as a few integers.
    layout = (
        sharding if stored.dtype == aval.dtype else _shardings.physical_sharding(aval, sharding)
    )
    values = shard(layout.shard_shape(stored.shape), stored.dtype)
    whole: Any = jax.make_array_from_callback(stored.shape, layout, lambda index: values)
    array: jax.Array = (like or _pxla.global_aval_to_result_handler(aval, sharding, True))(
        whole._arrays
    )
    return array


def skip_executions(
    patches: Patches,
    is_skipped: Callable[[object, Sequence[object], Sequence[ShapedArray]], bool],
    result: Callable[[ShapedArray, Sharding, object], jax.Array],
) -> None:
    """Let `result` make the results of each compiled program that `is_skipped` does not run.

    `is_skipped` gets the program's client, its operands and the types of its results.
    """

    def execute(original: Callable[..., object], program: Any, *operands: object) -> object:
        __tracebackhide__ = True
        outputs = program.out_handler
        has_effects = program.ordered_effects or program.has_unordered_effects or program.mut
        if has_effects or not is_skipped(program.backend, operands, outputs.out_avals):
            return original(program, *operands)
        return list(map(result, outputs.out_avals, outputs.out_shardings, outputs.handlers))

    patches.wrap(_pxla.ExecuteReplicated, "__call__", execute)
    # After its first call, `jit` would run a program from C++, where nothing can skip it.
    patches.set(_pjit, "_get_fastpath_data", lambda *args, **kwargs: None)


def skip_transfers(
    patches: Patches,
    is_skipped: Callable[[object], bool],
    result: Callable[[ShapedArray, Sharding, object], jax.Array],
) -> None:
    """Let `result` make what would be a copy of a skipped array on other devices."""

    def put(original: Any, array: object, aval: Any, target: Any, *args: object) -> object:
        if target is None or not is_skipped(array):
            return original(array, aval, target, *args)
        is_sharding = isinstance(target, Sharding)
        return result(
            aval, target if is_sharding else jax.sharding.SingleDeviceSharding(target), None
        )

    def put_shards(
        original: Any, aval: Any, sharding: Any, shards: Any, *args: object, **kwargs: object
    ) -> object:
        if any(map(is_skipped, shards)):
            return result(aval, sharding, None)
        return original(aval, sharding, shards, *args, **kwargs)

    patches.wrap(_dispatch, "_device_put_sharding_impl", put)
    patches.wrap(_pxla, "batched_device_put", put_shards)
