"""The private APIs of Triton and of its interpreter. Nothing here runs before Triton is loaded."""

from __future__ import annotations

import ast
import functools
import importlib
import inspect
import sys
import textwrap
import types
from collections.abc import Callable, Mapping
from typing import Any

from torch._library import custom_ops

from pytest_flops.common.loaded import loaded_types
from pytest_flops.engines.shared.patching import Patches

INTERPRETED = "triton.runtime.interpreter:InterpretedFunction"
COMPILED = "triton.runtime.jit:JITFunction"
TUNERS = "triton.runtime.autotuner:Autotuner", "triton.runtime.autotuner:Heuristics"
DESCRIPTOR = "triton.tools.tensor_descriptor:TensorDescriptor"
REINTERPRETED = "triton.runtime.jit:TensorWrapper"
KERNEL_FILE = "<kernel>"  # The code of an interpreted kernel has this as its file name.
_DEVICE_LIBRARIES = "triton.language.extra.libdevice", "triton.language.extra.cuda.libdevice"


def has_interpreted_launches() -> bool:
    """Triton 3.3 has no method that every launch under TRITON_INTERPRET=1 goes through."""
    return any(hasattr(cls, "run") for cls in loaded_types(INTERPRETED))


def source_of(kernel: Any) -> str:
    """Returns the source of a kernel or of a plain function."""
    function = getattr(kernel, "fn", kernel)
    return getattr(kernel, "src", None) or textwrap.dedent(inspect.getsource(function))


def scope_of(kernel: Any) -> dict[str, Any]:
    """Returns the global and enclosing variables that such a source can name."""
    function = inspect.unwrap(getattr(kernel, "fn", kernel))
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {**function.__globals__, **{name: cell.cell_contents for name, cell in cells}}


def python_body(operator: str) -> Callable[..., object] | None:
    """Returns the function behind an operator of `torch.library.custom_op` or `triton_op`."""
    return getattr(custom_ops.OPDEFS.get(operator), "_init_fn", None)


def first_config(tuner: Any, arguments: dict[str, object]) -> Any:
    """Returns the first configuration that the autotuner's own pruning leaves."""
    with Patches() as patches:
        patches.set(tuner, "nargs", arguments)
        return next(iter(tuner.prune_configs(arguments)))


class Interpreter:
    """Triton's interpreter, switched on for ordinary kernels until `patches` closes.

    Triton itself only interprets kernels that were defined under TRITON_INTERPRET=1.
    """

    def __init__(
        self, patches: Patches, builtins: Mapping[str, object], on_library_call: Callable[..., Any]
    ) -> None:
        """`builtins` replace Python's in kernels, and `on_library_call` replaces all libdevice."""
        self.module: Any = importlib.import_module("triton.runtime.interpreter")
        self.language: Any = importlib.import_module("triton.language")
        self.builder = self.module.interpreter_builder
        self._builtins = builtins
        self._functions: dict[int, Callable[..., object]] = {}
        tl, kernels = self.language, loaded_types(COMPILED, INTERPRETED)
        classes = [item for item in vars(tl.core).values() if isinstance(item, type)]
        # Older versions cannot undo their changes to the language, which break later compilations.
        owners = [tl, tl.core, tl.math, *classes]
        before = [(owner, dict(vars(owner))) for owner in owners]
        for owner, attributes in before:
            patches.callback(_restore, owner, attributes)
        self.module._patch_lang(types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
        # A kernel's module may have imported a function by name, before it was replaced here.
        self._replaced = {
            id(old): vars(owner)[name]
            for owner, attributes in before[:3]
            for name, old in attributes.items()
            if vars(owner)[name] is not old
        }
        for library in filter(None, map(sys.modules.get, _DEVICE_LIBRARIES)):
            for name, function in inspect.getmembers(library, inspect.isfunction):
                self._replaced[id(function)] = on_library_call
                patches.set(library, name, on_library_call)
        for cls in kernels:
            patches.wrap(cls, "__call__", self._call)
        for name, member in list(vars(tl.tensor).items()):
            if isinstance(member, kernels):  # The compiler binds methods such as x.sum() itself.
                patches.set(tl.tensor, name, functools.partialmethod(_call_method, member))

    def _call(self, original: object, kernel: Any, /, *args: object, **kwargs: object) -> object:
        if id(kernel) not in self._functions:
            code, scope = _rewritten(self.module, source_of(kernel)), scope_of(kernel)
            scope = {name: self._replaced.get(id(item), item) for name, item in scope.items()}
            defined: dict[str, Callable[..., object]] = {}
            exec(code, {**vars(self.module), **self._builtins, **scope}, defined)
            (self._functions[id(kernel)],) = defined.values()
        return self._functions[id(kernel)](*args, **kwargs)

    def arguments(self, kernel: Any, given: Mapping[str, object]) -> dict[str, object]:
        """Turns numbers and pointers into Triton's tensors, as a launch does."""
        converted = {}
        for name, parameter in inspect.signature(kernel.fn).parameters.items():
            value = given.get(name, parameter.default)
            if value is parameter.empty:
                raise TypeError(f"the launch gives no value for {name}")
            if "constexpr" in str(parameter.annotation):
                converted[name] = value
            elif isinstance(value, float):
                converted[name] = self.language.core.to_tensor(value)
            else:
                converted[name] = self.module._implicit_cvt(value)
        return converted

    def zeros(self, shape: tuple[int, ...], dtype: Any) -> Any:
        """Returns a value of the builder's, which is a NumPy array with a Triton dtype."""
        values = self.module.np.zeros(shape, self.module._get_np_dtype(dtype))
        return self.module.TensorHandle(values, dtype)


def _call_method(tensor: object, kernel: Any, /, *args: object, **kwargs: object) -> object:
    return kernel(tensor, *args, **kwargs)


@functools.lru_cache(maxsize=256)
def _rewritten(module: Any, source: str) -> types.CodeType:
    """Triton's own FunctionRewriter would copy the interpreter's globals into the user's module."""
    tree: Any = ast.parse(source)
    tree.body[0].decorator_list = []
    tree = ast.fix_missing_locations(module.ASTTransformer().visit(tree))
    return compile(tree, KERNEL_FILE, "exec")


def _restore(owner: object, attributes: dict[str, object]) -> None:
    for name, value in list(vars(owner).items()):
        if name not in attributes:
            delattr(owner, name)
        elif value is not attributes[name]:
            setattr(owner, name, attributes[name])
