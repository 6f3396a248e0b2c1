"""Libraries whose modules hold their children and weights: NNX and Equinox.

A module is known by its identity, until a transform copies it. If that happens, the model is
traced again with a path attached to each module. Stacking siblings fails on those differing
paths; then a copy's work is shared by the modules that it may be.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax

from pytest_flops.common import nest
from pytest_flops.engines.jax.adapters.weights import key_names
from pytest_flops.engines.jax.arrays import Array
from pytest_flops.engines.jax.tracing.arguments import Arguments
from pytest_flops.engines.jax.tracing.protocol import Follower, Holdings, Role, TraceContext, Weight
from pytest_flops.engines.shared.patching import own_methods
from pytest_flops.model.tree import join_path, path_depth

_LABEL = "pytest-flops path: "


class Guessing(NamedTuple):
    """How a trace recognises the copies that transforms make of modules."""

    attaches_paths: bool = False
    # The model calls these modules directly, so no copy stands for them.
    ruled_out: frozenset[str] = frozenset()


class Family(NamedTuple):
    """What differs between the libraries whose modules hold their children and weights."""

    module_type: type
    # This tells the role of one of a module's attributes, given the module and the attribute.
    role: Callable[[object, object], Role | None]
    attach: Callable[[Any, str], None]  # This gives a module a label that its copies keep.
    attached: Callable[[Any], Any]
    evaluation_flags: tuple[str, ...]  # These attributes are True in evaluation mode.
    on_assembly: Callable[[TraceContext, Callable[[Any], None]], None] | None = None


class Instances:
    """The modules of one trace."""

    def __init__(self, context: TraceContext, family: Family, guessing: Guessing) -> None:
        self._context = context
        self._containers = context.containers
        self._family = family
        self._attaches_paths, self._ruled_out = guessing
        self._known: dict[int, tuple[Any, tuple[str, ...]]] = {}
        # These are the user's own modules, by their first path.
        self._catalogue: dict[str, Any] = {}
        # Each later path of a shared module leads to its first one.
        self._first_path: dict[str, str] = {}
        self._followed: set[type] = set()
        self._modes: set[bool] = set()
        self._guessed: set[int] = set()
        self.surely_called: set[str] = set()
        # These are the paths of the attributes that are not modules.
        self.weight_paths: set[str] = set()
        self.traced_copies: dict[int, Any] = {}  # The key is the id of the user's own module.

    @property
    def had_to_guess(self) -> bool:
        return bool(self._guessed)

    def _parts(self, module: Any) -> Iterator[tuple[str, Any]]:
        def is_leaf(item: Any) -> bool:
            return isinstance(item, leaf_types)

        graphs = self._containers.graphs
        leaf_types = (self._family.module_type, *graphs.node_types, *graphs.variable_types)
        for name, value in list(vars(module).items()):
            if is_leaf(value):
                yield name, value
            elif type(value) not in nest.ATOMS and not name.startswith(("_pytree__", "__")):
                for keys, leaf in jax.tree.leaves_with_path(value, is_leaf):
                    yield ".".join([name, *key_names(keys)]), leaf

    def parameters(self, module: object, seen: set[int] | None = None) -> list[Array]:
        seen = set() if seen is None else seen
        seen.add(id(module))
        found: list[Array] = []
        for _, part in self._parts(module):
            if isinstance(part, self._family.module_type):
                found += self.parameters(part, seen) if id(part) not in seen else []
            elif self._family.role(module, part) is Role.TRAINABLE:
                found += self._containers.arrays_in(part)
        return found

    def weights(self, module: object, path: str) -> list[Weight]:
        """Return the weights of a traced copy of the module at `path`, and of all
        modules below it.
        """
        found: list[Weight] = []
        pending, seen = [(module, path)], {id(module)}
        while pending:
            module, path = pending.pop()
            originals = dict(self._parts(self._catalogue[path]))
            for name, part in self._parts(module):
                if isinstance(part, self._family.module_type):
                    if id(part) not in seen:
                        seen.add(id(part))
                        below = join_path(path, name)
                        pending.append((part, self._first_path.get(below, below)))
                elif (role := self._family.role(module, part)) is not None:
                    # Flattening a pytree unties its weights, so the user's own show what is tied.
                    keys = join_path(path, name).split(".")
                    variable = part if self._containers.is_variable(part) else None
                    found += (
                        Weight(array, role, keys, (id(originals[name]), index), variable)
                        for index, array in enumerate(self._containers.arrays_in(part))
                    )
        return found

    def catalogue(self, module: Any, path: str) -> None:
        """Give the user's module and those below it their nodes."""
        tree, firsts = self._context.tree, {}

        def visit(module: Any, path: str) -> None:
            firsts[id(module)], self._catalogue[path] = path, module
            node = tree.node(path, type(module).__name__)
            self._follow(type(module))
            flags = (vars(module).get(name) for name in self._family.evaluation_flags)
            self._modes.update(not flag for flag in flags if isinstance(flag, bool))
            for name, part in self._parts(module):
                if not isinstance(part, self._family.module_type):
                    self.weight_paths.add(join_path(path, name))
                elif id(part) in firsts:
                    self._first_path[join_path(path, name)] = firsts[id(part)]
                    node.shared.append(tree.nodes[firsts[id(part)]])
                else:
                    visit(part, join_path(path, name))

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
        """Adopt the model that a plain function has built from its state, as with `nnx.merge`."""
        is_root = isinstance(module, self._family.module_type) and not self._context.modules.running
        if is_root and not self._catalogue:
            self.catalogue(module, "")
        if is_root and type(module) is type(self._catalogue.get("")):
            self.adopt(module, ("",))

    def adopt_inner(self, module: object, paths: tuple[str, ...]) -> None:
        """Adopt a module that a module of another library has built, to run in its place."""
        mode = self._context.tree.training
        for path in paths:
            self.catalogue(module, path)
        self._context.tree.training = mode
        self.adopt(module, paths)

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
        """Return the paths of the modules that a copy may stand for.

        These are the shallowest ones of its class and shapes, below the caller if there are any.
        """

        def shapes(item: Any) -> list[tuple[int, ...]]:
            return sorted(array.shape for array in self.parameters(item))

        paths = [path for path, other in self._catalogue.items() if type(other) is type(module)]
        paths = [path for path in paths if path not in self._ruled_out] or paths
        own = shapes(module)
        paths = [path for path in paths if shapes(self._catalogue[path]) == own] or paths
        callers = (
            self._context.modules.running[-1].call.paths if self._context.modules.running else ("",)
        )
        inside = tuple(f"{caller}." if caller else "" for caller in callers)
        paths = [path for path in paths if path.startswith(inside)] or paths
        depth = min((path_depth(path) for path in paths), default=0)
        return tuple(path for path in paths if path_depth(path) == depth)

    def _follow(self, cls: type) -> None:
        self._context.tree.uses(cls)
        for base in cls.__mro__:
            if base in self._followed or not issubclass(base, self._family.module_type):
                continue
            self._followed.add(base)
            for name, method in own_methods(base, self._family.module_type, "__call__"):
                self._context.patches.set(base, name, self._wrapper(name, method))

    def _wrapper(self, name: str, method: Any) -> Any:
        @functools.wraps(method, updated=())
        def wrapper(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            module = (
                self.traced_copies.get(id(module), module)
                if self._context.activity.is_on
                else module
            )
            run = method.__get__(module, type(module))
            if not self._context.activity.is_on or not isinstance(module, self._family.module_type):
                return run(*args, **kwargs)
            return self._context.modules.run(
                module,
                name,
                self._paths_of(module),
                run,
                (args, kwargs),
                lambda is_run: self.parameters(module),
            )

        return wrapper

    def follow_declared_classes(self) -> None:
        """Follow each class that has a declared cost, since the model may make modules
        as it runs.
        """
        for rule in self._context.rules.classes(self._family.module_type):
            self._follow(rule.target)


def better_guesses(traced: Iterable[Instances]) -> Iterator[tuple[Guessing, str]]:
    if unsure := [instances for instances in traced if instances.had_to_guess]:
        yield Guessing(attaches_paths=True), "a transform copied modules, which now carry paths"
        called = frozenset[str]().union(*(one.surely_called for one in unsure))
        yield Guessing(ruled_out=called), "copies of modules are now matched by class and shapes"
        yield Guessing(), "no better way has worked"


class InstanceAdapter:
    """Runs a module that holds its weights."""

    is_function = False

    def __init__(
        self,
        model: object,
        family: Family,
        followers: Sequence[Follower],
        wrapper: object = None,
    ) -> None:
        """`wrapper` is a transformed function, such as `jax.vmap(model)`, that calls the model."""
        self._model = model
        self._family = family
        self._followers = followers
        self._wrapper = wrapper
        self._guessing = Guessing()

    def begin(self, context: TraceContext, arguments: Arguments) -> object:
        self._containers = context.containers
        for follow in self._followers:
            follow(context)
        self._instances = Instances(context, self._family, self._guessing)
        self._instances.catalogue(self._model, "")
        self._instances.follow_declared_classes()
        return self._model

    def run(self, held: object, arguments: Arguments, call: Callable[[object], None]) -> Holdings:
        __tracebackhide__ = True
        self._instances.adopt(held, ("",))
        self._instances.traced_copies[id(self._model)] = held
        weights = self._instances.weights(held, "")
        call(held if self._wrapper is None else self._wrapper)
        return Holdings(weights, list(self._containers.arrays_in(held)))

    def inputs(self, arguments: Arguments) -> object:
        return arguments

    def recovery(self, error: Exception) -> None:
        return None

    def refinements(self) -> Iterator[str]:
        for guessing, reason in better_guesses([self._instances]):
            self._guessing = guessing
            yield reason
