"""Compiled code that computes past the dispatcher: C++ extensions, and some TorchScript nodes."""

from __future__ import annotations

import functools
import importlib.machinery
import inspect
import sys
import types
from collections.abc import Callable, Iterable, Sequence

import torch

from pytest_flops.engines.shared.patch_table import PatchTable
from pytest_flops.engines.shared.patching import wrapped
from pytest_flops.engines.torch import compat
from pytest_flops.engines.torch.context import Context
from pytest_flops.engines.torch.forms import tensors_in
from pytest_flops.engines.torch.outside.escapes import Escapes
from pytest_flops.engines.torch.rules.registry import is_inexact

_Function = Callable[..., object]
# TorchScript's interpreter runs these nodes with kernels of its own, which no dispatch mode sees.
# They come from torch/csrc/jit/passes/*mkldnn*.cpp and torch/csrc/jit/codegen/.
_OWN_KERNELS = (
    "prim::mkldnn_",
    "prim::MKLDNN",
    "prim::TensorExpr",
    "prim::oneDNNFusionGroup",
    "prim::FusionGroup",
    "prim::CudaFusionGroup",
)
_SUFFIXES = tuple(importlib.machinery.EXTENSION_SUFFIXES)


class NativeCode:
    """Lists a call that makes results which no operator computed from its operands."""

    def __init__(
        self, context: Context, escapes: Escapes, modules: Sequence[torch.nn.Module], model: object
    ) -> None:
        self._context = context
        self._meters = context.meters
        self._escapes = escapes
        self._modules = modules
        self._model = model
        self._scripts: dict[object, list[str]] = {}

    def install(self, patches: PatchTable) -> None:
        for cls in (torch.ScriptMethod, torch.jit.ScriptFunction):
            # pybind11's classes take an attribute only through their own metaclass.
            patches.callback(setattr, cls, "__call__", vars(cls)["__call__"])
            setattr(cls, "__call__", wrapped(cls.__call__, patches.guarded(self._on_script)))  # noqa: B010
        self._wrap_extensions(patches)

    def _on_script(
        self, original: _Function, script: object, /, *args: object, **kwargs: object
    ) -> object:
        __tracebackhide__ = True
        if script not in self._scripts:
            kinds = dict.fromkeys(compat.node_kinds(script))
            self._scripts[script] = [kind for kind in kinds if kind.startswith(_OWN_KERNELS)]
        for kind in self._scripts[script]:
            self._meters.hidden_work(kind, "TorchScript runs it without PyTorch's operators")
        return original(script, *args, **kwargs)

    def _wrap_extensions(self, patches: PatchTable) -> None:
        """Replace every name for a function of an extension, since its code cannot be patched."""
        # `cpp_extension.load` gives a module that only the model's own file knows.
        nearby = (value for scope in self._scopes() for value in list(scope.values()))
        imported = _imported_extensions(len(sys.modules), id(next(reversed(sys.modules.values()))))
        extensions = dict.fromkeys([*imported, *_extensions_among(nearby)])
        if not extensions:
            return
        replacements = {
            id(function): wrapped(
                function, patches.guarded(functools.partial(self._on_extension, module, name))
            )
            for module in extensions
            for name, function in vars(module).items()
            if _takes_tensors(function)
        }
        holders = [
            module for module in list(sys.modules.values()) if type(module) is types.ModuleType
        ]
        for holder in (*extensions, *holders, *self._modules):
            for name, value in list(vars(holder).items()):
                if id(value) in replacements:
                    patches.set(holder, name, replacements[id(value)])

    def _scopes(self) -> Iterable[dict[str, object]]:
        forwards = (getattr(cls, "forward", None) for cls in set(map(type, self._modules)))
        scopes = (getattr(code, "__globals__", {}) for code in (self._model, *forwards))
        return {id(scope): scope for scope in scopes}.values()

    def _on_extension(
        self,
        module: types.ModuleType,
        name: str,
        original: _Function,
        /,
        *args: object,
        **kwargs: object,
    ) -> object:
        __tracebackhide__ = True
        meters = self._meters
        operands = tensors_in((args, kwargs))
        with self._escapes.lending(operands, target := f"{module.__name__}.{name}"):
            result = original(*args, **kwargs)
        storages = meters.storages
        made = storages.under(list(filter(is_inexact, tensors_in(result) or operands)))
        blank = [storage for storage in made if storage.is_new and not storage.is_derived]
        if blank and any(storage.is_derived for storage in storages.under(operands)):
            self._escapes.list_extension(target)
            for storage in blank:
                storage.is_derived = True
        return result


@functools.lru_cache(maxsize=1)
def _imported_extensions(module_count: int, last_module: int) -> list[types.ModuleType]:
    """Return the loaded extensions. The search is slow, so it is redone only if the arguments
    change.
    """
    return _extensions_among(list(sys.modules.values()))


def _extensions_among(values: Iterable[object]) -> list[types.ModuleType]:
    return [value for value in values if type(value) is types.ModuleType and _is_extension(value)]


@functools.cache
def _is_extension(module: types.ModuleType) -> bool:
    path = vars(module).get("__file__")
    is_compiled = isinstance(path, str) and path.endswith(_SUFFIXES)
    if not is_compiled or module.__name__.partition(".")[0] in ("torch", "functorch"):
        return False
    # A function with a declared cost has been wrapped by now, so wrappers are looked into.
    values = vars(module).values()
    wrappers = (value for value in values if type(value) is types.FunctionType)
    return any(map(_takes_tensors, [*values, *map(inspect.unwrap, wrappers)]))


def _takes_tensors(value: object) -> bool:
    """Return whether a function takes tensors, by the signature that pybind11 puts in its
    docstring.
    """
    text = value.__doc__ if type(value) is types.BuiltinFunctionType else None
    return text is not None and ("torch.Tensor" in text or "at::Tensor" in text)
