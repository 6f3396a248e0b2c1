"""The private API of JAX that only the analysis and the compiling of jaxprs need."""

from __future__ import annotations

import contextlib
import importlib
import itertools
import linecache
import sysconfig
from collections.abc import Hashable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn
from jax.stages import Lowered

from pytest_flops.engines.jax import compat
from pytest_flops.engines.jax.analysis.layouts import axes_in

_compiler: Any = importlib.import_module("jax._src.compiler")
_mesh: Any = importlib.import_module("jax._src.mesh")
_mlir: Any = importlib.import_module("jax._src.interpreters.mlir")
_names: Any = importlib.import_module("jax._src.source_info_util")
_shardings: Any = importlib.import_module("jax._src.sharding_impls")
_xla: Any = importlib.import_module("jaxlib.xla_client")

_OUR_FOLDER = str(Path(__file__).parents[3])
_LIBRARIES = sysconfig.get_path("purelib")
_ENTRY = str(Path(__file__).parents[1] / "run.py")  # The frames beyond this file are the test's.


def user_line(eqn: JaxprEqn) -> str:
    """Return the innermost line of the user's code that made an equation, or else a library's."""
    frames = _names.user_frames(eqn.source_info.traceback)
    inner = list(itertools.takewhile(lambda frame: not frame.file_name.startswith(_ENTRY), frames))
    inner = [frame for frame in inner if not frame.file_name.startswith(_OUR_FOLDER)]
    for frame in sorted(inner, key=lambda frame: frame.file_name.startswith(_LIBRARIES)):
        text = linecache.getline(frame.file_name, frame.start_line).strip()
        return f"{frame.file_name}:{frame.start_line}" + (f": {text}" if text else "")
    return ""


def split_axes(eqn: JaxprEqn, position: int) -> set[Hashable]:
    """Return the axes over which a `shard_map` or a `pmap` splits one of its operands."""
    if "in_specs" not in eqn.params:
        is_mapped = eqn.params["in_axes"][position] is not None
        return set(compat.mapped_axes(eqn)) if is_mapped else set()
    spec = eqn.params["in_specs"][position]
    return {axis for names in getattr(spec, "partitions", spec) for axis in axes_in(names)}


def has_cpu_lowering(eqn: JaxprEqn) -> bool:
    primitive = eqn.primitive
    return primitive in _mlir._lowerings or primitive in _mlir._platform_specific_lowerings["cpu"]


@contextlib.contextmanager
def without_devices() -> Iterator[None]:
    """Leave the devices of `jax.set_mesh` out of what is lowered, but keep its abstract mesh."""
    with _shardings._internal_use_concrete_mesh(_mesh.empty_concrete_mesh):
        yield


def compile_for(lowered: Lowered, devices: int, options: Mapping[str, object]) -> None:
    """Compile a program for any number of devices, and past JAX's caches.

    One CPU device plays all of them, which is enough for a program that never runs.
    """
    client = compat.cpu_client(1)
    settings = _compiler.get_compile_options(
        1, devices, np.zeros((1, devices), int), env_options_overrides=dict(options)
    )
    settings.executable_build_options.allow_spmd_sharding_propagation_to_output = [True]
    module = _mlir.module_to_bytecode(lowered.compiler_ir())
    client.compile_and_load(module, _xla.DeviceList(tuple(client.devices()) * devices), settings)
