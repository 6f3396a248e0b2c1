"""What JAX says about its devices under `fake_device`, and in a count for a named device.

The devices are real CPU devices, so meshes, shardings and compilation work on them as always.
JAX's own runtime is told the truth about them. All other code that asks for a platform, a kind or
a number of devices gets the answers of the named accelerator.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.sharding import AbstractMesh, Mesh

from pytest_flops.devices import Device
from pytest_flops.engines.jax.compat import cpu_client
from pytest_flops.engines.jax.devices import compat, weightless
from pytest_flops.engines.shared.patching import Patches, wrapped

# This is part of the key of JAX's caches, so that no trace for one device is used for another.
_CACHE_KEY = jax.make_user_context()
_H100 = 9, 0  # Without a named device, cuDNN's attention is checked against this capability.


class _Machine(NamedTuple):
    """The accelerators that JAX seems to have."""

    device: Device
    # This returns the CPU client whose devices stand for them. It is not called until code asks
    # for devices, since JAX refuses some settings once it has started.
    client: Callable[[], Any]
    has_given_size: bool
    # A count disguises every CPU device, since the model may hold a mesh that was made earlier.
    is_in_count: bool = False

    @property
    def platform(self) -> str:
        return "tpu" if self.device.platform == "tpu" else "gpu"

    def disguises(self, client: object) -> bool:
        return self.is_in_count or client is self.client()


_machines: list[_Machine] = []  # The last one holds.


@contextlib.contextmanager
def fake_device(device: Device, count: int | None = None) -> Iterator[None]:
    """Give JAX `count` devices of this kind, or by default as many as it has CPU devices."""

    def client() -> object:
        return cpu_client(count or compat.host_client().device_count())

    with Patches() as patches:
        if not _machines:
            weightless.install(patches, _takes_no_memory)
        _install(patches, _Machine(device, functools.cache(client), count is not None))
        yield


def _takes_no_memory(client: object) -> bool:
    """What a count computes for itself, such as a mask, must have its true values."""
    return not _machines[-1].is_in_count and _machines[-1].disguises(client)


def install_for_count(
    patches: Patches, device: Device | None, meshes: Callable[[], Sequence[Mesh | AbstractMesh]]
) -> None:
    """Show the model its named device. `meshes` returns those that its arguments are sharded on."""
    if device is None:
        compat.pass_cudnn_checks(patches, _H100)
        return
    machine = _machines[-1] if _machines else _Machine(device, compat.host_client, False)
    ambient = compat.concrete_mesh(), jax.sharding.get_abstract_mesh()
    mesh = next((mesh for mesh in (*ambient, *meshes()) if not mesh.empty), None)
    if mesh is not None and not machine.has_given_size:
        machine = machine._replace(client=functools.partial(_client_of, mesh))
    _install(patches, machine._replace(device=device, is_in_count=True))
    patches.redirect(jax.lax.platform_dependent, _platform_branch)  # type: ignore[arg-type]


def _client_of(mesh: Mesh | AbstractMesh) -> object:
    return mesh.devices.flat[0].client if isinstance(mesh, Mesh) else cpu_client(mesh.size)


def as_now() -> Callable[[Patches], None]:
    """Return a function that brings back the devices of the `fake_device` block that is open."""
    machine = _machines[-1] if _machines else None
    return lambda patches: _install(patches, machine) if machine else None


def _install(patches: Patches, machine: _Machine) -> None:
    def client_named(platform: object) -> object | None:
        is_ours = platform in (None, machine.platform, machine.device.platform)
        return machine.client() if is_ours and _machines[-1] is machine else None

    if not _machines:  # An inner block or count changes only the answers.
        for owner, names in _ATTRIBUTES.items():
            for name in names:
                _replace(patches, owner, name, _Attribute(owner, name))
        for name in ("__str__", "__repr__"):
            _replace(patches, jax.Device, name, wrapped(getattr(jax.Device, name), _label))
        patches.redirect(jax.default_backend, lambda _: _machines[-1].platform)  # type: ignore[arg-type]
    _machines.append(machine)
    patches.callback(_machines.pop)
    compat.choose_backends(patches, client_named)
    patches.enter_context(_CACHE_KEY(object()))
    if machine.platform == "gpu":
        compat.pass_cudnn_checks(patches, machine.device.capability)


def _replace(patches: Patches, owner: type, name: str, value: object) -> None:
    """`Patches.set` goes around a class's metaclass, which jaxlib's classes do not allow."""
    if name in vars(owner):
        patches.callback(setattr, owner, name, vars(owner)[name])
    else:
        patches.callback(delattr, owner, name)
    setattr(owner, name, value)


_OF_ANY_DEVICE = "platform", "device_kind", "num_cores"
_ATTRIBUTES: dict[type, Sequence[str]] = {
    jax.Device: (
        *_OF_ANY_DEVICE,
        *("compute_capability", "core_count", "coords", "core_on_chip", "memory_stats"),
    ),
    compat.AbstractDevice: _OF_ANY_DEVICE,
    compat.Client: ("platform", "platform_version"),
}


def _answers(machine: _Machine, index: int) -> dict[str, object]:
    """Return the attributes that a real device of this kind has, with their values."""
    device = machine.device
    memory = {"bytes_limit": device.memory, "bytes_in_use": 0, "peak_bytes_in_use": 0}
    answers: dict[str, object] = {
        "platform": machine.platform,
        "platform_version": device.platform,
        "device_kind": device.kind,
        "memory_stats": memory.copy,
    }
    if machine.platform == "gpu":
        capability = ".".join(map(str, device.capability))
        return answers | {"compute_capability": capability, "core_count": device.multiprocessors}
    cores = 1 if device.kind.endswith("lite") else 2  # A full chip's two cores act as one device.
    return answers | {"num_cores": cores, "coords": [index, 0, 0], "core_on_chip": 0}


class _Attribute:
    """An attribute of JAX's devices or clients, whose value depends on the code that reads it."""

    def __init__(self, owner: type, name: str) -> None:
        self._name = name
        self._original = vars(owner).get(name)

    def __get__(self, instance: Any, owner: type) -> object:
        if instance is None:
            return self
        if not compat.is_runtime(sys._getframe(1)) and _is_disguised(instance):
            answers = _answers(_machines[-1], getattr(instance, "id", 0))
            if self._name in answers:
                return answers[self._name]
        return self.true_value(instance)

    def true_value(self, instance: object) -> object:
        if self._original is not None:
            return self._original.__get__(instance, type(instance))
        try:
            return getattr(instance, "__dict__", {})[self._name]
        except KeyError:
            raise AttributeError(self._name) from None

    def __set__(self, instance: object, value: object) -> None:
        if self._original is None:
            vars(instance)[self._name] = value
        else:
            self._original.__set__(instance, value)


def _is_disguised(instance: Any) -> bool:
    if isinstance(instance, compat.AbstractDevice):  # One that the user has described stays.
        return bool(vars(compat.AbstractDevice)["device_kind"].true_value(instance) == "cpu")
    return _machines[-1].disguises(getattr(instance, "client", instance))


def _label(original: Callable[[object], str], device: Any) -> str:
    """Some code looks for "TPU" or "cuda" in the text of a device."""
    if not _is_disguised(device):
        return original(device)
    name = _machines[-1].device.platform
    return f"TPU_{device.id}" if name == "tpu" else f"cuda:{device.id}"


def _platform_branch(original: Callable[..., object], *args: object, **branches: Any) -> object:
    """`lax.platform_dependent` would leave its choice to the compiler, which is the CPU's."""
    __tracebackhide__ = True
    branch = branches.get(_machines[-1].device.platform) or branches.get("default")
    return original(*args, **branches) if branch is None else branch(*args)
