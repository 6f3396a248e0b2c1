"""Libraries whose modules hold their children and weights: NNX and Equinox.

A module is known by its identity, until a transform copies it. If that happens, the model is
traced again with a path attached to each module. Stacking siblings fails on those differing
paths; then a copy's work is shared by the modules that it may be.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import jax

from pytest_flops.common import nest
from pytest_flops.engines.jax.adapters.interface import Adapter, Arguments, Guessing, key_names
from pytest_flops.engines.jax.arguments import arrays_in, is_nnx
from pytest_flops.engines.shared.patching import own_methods
from pytest_flops.model.tree import join_path, path_depth

if TYPE_CHECKING:
    from pytest_flops.engines.jax.session import Session

_LABEL = "pytest-flops path: "


class Family(NamedTuple):
    module_type: type
    # The weights that one of a module's attributes holds, given the module and the attribute.
    weights: Callable[[Any, Any], list[Any]]
    attach: Callable[[Any, str], None]  # a label that copies keep
    attached: Callable[[Any], Any]
    evaluation_flags: tuple[str, ...]  # attributes that are True in evaluation mode
    on_assembly: Callable[[Session, Callable[[Any], None]], None] | None = None


class Instances:
    """The modules of one trace."""

    def __init__(self, session: Session, family: Family, guessing: Guessing) -> None:
        self._session = session
        self._family = family
        self._attaches_paths, self._ruled_out = guessing
        self._known: dict[int, tuple[Any, tuple[str, ...]]] = {}
        self._catalogue: dict[str, Any] = {}  # the user's own modules, by first path
        self._first_path: dict[str, str] = {}  # of each repeat of a shared module
        self._followed: set[type] = set()
        self._modes: set[bool] = set()
        self._guessed: set[int] = set()
        self.surely_called: set[str] = set()
        self.traced_copies: dict[int, Any] = {}  # by the identity of the user's own module

    @property
    def had_to_guess(self) -> bool:
        return bool(self._guessed)

    def _parts(self, module: Any) -> Iterator[tuple[str, Any]]:
        def is_leaf(item: Any) -> bool:
            return isinstance(item, self._family.module_type) or is_nnx(item, "Variable", "Pytree")

        for name, value in list(vars(module).items()):
            if is_leaf(value):
                yield name, value
            elif type(value) not in nest.ATOMS and not name.startswith(("_pytree__", "__")):
                for keys, leaf in jax.tree.leaves_with_path(value, is_leaf):
                    yield ".".join([name, *key_names(keys)]), leaf

    def weights(self, module: Any, seen: set[int] | None = None) -> list[Any]:
        seen = set() if seen is None else seen
        seen.add(id(module))
        found = []
        for _, part in self._parts(module):
            if not isinstance(part, self._family.module_type):
                found.extend(self._family.weights(module, part))
            elif id(part) not in seen:
                found.extend(self.weights(part, seen))
        return found

    def catalogue(self, module: Any, path: str, with_weights: bool = True) -> None:
        """Give the user's module and those below it their nodes."""
        tree, firsts = self._session.tree, {}

        def visit(module: Any, path: str) -> None:
            firsts[id(module)], self._catalogue[path] = path, module
            node = tree.node(path, type(module).__name__)
            self._follow(type(module))
            flags = (vars(module).get(name) for name in self._family.evaluation_flags)
            self._modes.update(not flag for flag in flags if isinstance(flag, bool))
            for name, part in self._parts(module):
                if not isinstance(part, self._family.module_type):
                    owned = self._family.weights(module, part)
                elif id(part) in firsts:
                    self._first_path[join_path(path, name)] = firsts[id(part)]
                    owned = self.weights(part)
                else:
                    visit(part, join_path(path, name))
                    continue
                for weight in owned if with_weights else ():
                    sizes = (math.prod(array.shape) for array in arrays_in(weight))
                    node.hold(id(weight), sum(sizes), 0)

        visit(module, path)
        tree.training = next(iter(self._modes)) if len(self._modes) == 1 else None

    def adopt(self, module: Any, paths: tuple[str, ...]) -> None:
        """Recognise this copy of the module at `paths`, and the copies below it."""
        self._known[id(module)] = module, paths
        if self._attaches_paths and self._label_of(module) is None:
            self._family.attach(module, _LABEL + paths[0])
        for name, part in self._parts(module):
            if isinstance(part, self._family.module_type) and id(part) not in self._known:
                below = (join_path(path, name) for path in paths)
                firsts = tuple(dict.fromkeys(self._first_path.get(path, path) for path in below))
                if firsts[0] in self._catalogue:
                    self.adopt(part, firsts)

    def adopt_assembled(self, module: Any) -> None:
        """A plain function has built its model from state."""
        is_root = isinstance(module, self._family.module_type) and not self._session.running
        if is_root and not self._catalogue:
            self.catalogue(module, "", with_weights=False)
        if is_root and type(module) is type(self._catalogue.get("")):
            self.adopt(module, ("",))

    def _label_of(self, module: Any) -> str | None:
        label = self._family.attached(module)
        is_ours = isinstance(label, str) and label.startswith(_LABEL)
        return label.removeprefix(_LABEL) if is_ours else None

    def _paths_of(self, module: Any) -> tuple[str, ...] | None:
        if id(module) not in self._known:
            paths: tuple[str, ...]
            if self._attaches_paths:
                label = self._label_of(module)
                paths = (label,) if label is not None and label in self._catalogue else ()
            else:
                paths = self._look_alikes(module)
            if not paths:
                return None
            certain = set(self._known)
            self.adopt(module, paths)
            self._guessed |= self._known.keys() - certain
        paths = self._known[id(module)][1]
        if id(module) not in self._guessed:
            self.surely_called.update(paths)
        return paths

    def _look_alikes(self, module: Any) -> tuple[str, ...]:
        """The shallowest modules of its class and shapes, below the caller if there are any."""

        def shapes(item: Any) -> list[tuple[int, ...]]:
            return sorted(array.shape for array in arrays_in(self.weights(item)))

        paths = [path for path, other in self._catalogue.items() if type(other) is type(module)]
        paths = [path for path in paths if path not in self._ruled_out] or paths
        own = shapes(module)
        paths = [path for path in paths if shapes(self._catalogue[path]) == own] or paths
        callers = self._session.running[-1].site.paths if self._session.running else ("",)
        inside = tuple(f"{caller}." if caller else "" for caller in callers)
        paths = [path for path in paths if path.startswith(inside)] or paths
        depth = min((path_depth(path) for path in paths), default=0)
        return tuple(path for path in paths if path_depth(path) == depth)

    def _follow(self, cls: type) -> None:
        self._session.tree.uses(cls)
        for base in cls.__mro__:
            if base in self._followed or not issubclass(base, self._family.module_type):
                continue
            self._followed.add(base)
            for name, method in own_methods(base, self._family.module_type, "__call__"):
                self._session.patches.set(base, name, self._wrapper(name, method))

    def _wrapper(self, name: str, method: Any) -> Any:
        @functools.wraps(method, updated=())
        def wrapper(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            module = (
                self.traced_copies.get(id(module), module) if self._session.is_active else module
            )
            run = method.__get__(module, type(module))
            if not self._session.is_active or not isinstance(module, self._family.module_type):
                return run(*args, **kwargs)
            return self._session.call_module(
                module,
                name,
                self._paths_of(module),
                run,
                (args, kwargs),
                lambda is_run: list(arrays_in(self.weights(module))),
            )

        return wrapper

    def follow_declared_classes(self) -> None:
        """A module that the model makes on the fly may have a rule too."""
        for rule in self._session.rules.classes(self._family.module_type):
            self._follow(rule.target)


def better_guesses(traced: Iterable[Instances]) -> Iterator[Guessing]:
    if unsure := [instances for instances in traced if instances.had_to_guess]:
        yield Guessing(attaches_paths=True)
        yield Guessing(ruled_out=frozenset().union(*(one.surely_called for one in unsure)))


class InstanceAdapter(Adapter):
    def __init__(self, model: Any, family: Family, wrapper: Any = None) -> None:
        """`wrapper` is a transformed function, such as `jax.vmap(model)`, that calls the model."""
        super().__init__(model)
        self._family = family
        self._wrapper = wrapper

    def begin(self, session: Session, arguments: Arguments) -> Any:
        self._instances = Instances(session, self._family, self.guessing)
        self._instances.catalogue(self.model, "")
        self._instances.follow_declared_classes()
        return self.model

    def run(self, held: Any, arguments: Arguments, call: Callable[[Any], None]) -> None:
        __tracebackhide__ = True
        self._instances.adopt(held, ("",))
        self._instances.traced_copies[id(self.model)] = held
        self.parameters = list(arrays_in(self._instances.weights(held)))
        call(held if self._wrapper is None else self._wrapper)
        self.state = list(arrays_in(held))

    def better_guesses(self) -> Iterator[Guessing]:
        return better_guesses([self._instances])
