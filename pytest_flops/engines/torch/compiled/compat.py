"""The private APIs of Dynamo, and what differs between its versions."""

from __future__ import annotations

import collections
import contextlib
import copy
import functools
import gc
import importlib
import inspect
import logging
import traceback
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from pytest_flops.engines.shared.patching import Function, Patches, wrapped


@functools.cache
def _module(name: str) -> Any:
    return importlib.import_module(f"torch.{name}")


_C: Any = torch._C
_dynamo = _module("_dynamo")
_convert = _module("_dynamo.convert_frame")
_eval_frame = _module("_dynamo.eval_frame")
_symbolic = _module("_dynamo.symbolic_convert")
_builder = _module("_dynamo.variables.builder")
_types = _module("_dynamo.types")
_GPU_RESULTS: dict[object, object] = {}

# Frames

CHOOSE_CALLBACK = "torch._dynamo.eval_frame:_callback_from_stance"
# These decide how to wrap a module by the file of its `forward`, so they must see the real one.
WRAP_FOR_COMPILING = (
    "torch._dynamo.eval_frame:_TorchDynamoContext.__call__",
    "torch._dynamo.eval_frame:OptimizedModule._initialize",
)
# Dynamo lets these out only if the user has forbidden graph breaks or recompilations.
REFUSALS = (_dynamo.exc.Unsupported, _dynamo.exc.UserError, _dynamo.exc.FailOnRecompileLimitHit)
is_skipped: Callable[[types.CodeType], bool] = _dynamo.trace_rules.check


def stance() -> Any:
    return _eval_frame._stance


def _wrapped_by(wrapper: object) -> Any:
    older = getattr(wrapper, "_torchdynamo_orig_callable", None)
    return getattr(wrapper, "_torchdynamo_orig_backend", older)


def users_backend(callback: object) -> tuple[object, str, Mapping[str, object], bool]:
    """Return the backend of a region, its name, its Inductor options, and `fullgraph`."""
    converter = _wrapped_by(callback)
    backend, name = converter, None
    while (inner := _wrapped_by(backend)) is not None:
        backend, name = inner, getattr(inner, "_compiler_name", None) or name
    options = backend.config if isinstance(backend, torch._TorchCompileInductorWrapper) else {}
    name = name or getattr(backend, "__name__", type(backend).__name__)
    return backend, name, options, isinstance(converter, _convert.ConvertFrameAssert)


def with_backend(callback: Any, backend: Function, allows_breaks: bool = False) -> Function:
    """Return a callback that converts frames as this one does, for another backend."""
    converter = _wrapped_by(callback)._clone_with_backend(backend)
    if allows_breaks:
        converter = _convert.convert_frame(backend, callback.hooks)
    wrapper: Function = _convert.catch_errors_wrapper(converter, callback.hooks)
    return wrapper


def skip_frame(with_callees: bool, is_lasting: bool = True) -> object:
    actions = _types.FrameAction
    callees = actions.SKIP if with_callees else actions.DEFAULT
    return _types.ConvertFrameReturn(_types.FrameExecStrategy(actions.SKIP, callees), is_lasting)


def replace_guards(guarded_code: Any, check: Callable[[dict[str, object]], bool]) -> None:
    """Have Dynamo ask `check(locals)` whether this code fits a frame, and not its own guards."""
    original = guarded_code.guard_manager
    manager = guarded_code.guard_manager = copy.copy(original)
    manager.root = manager.diff_guard_root = root = type(original)().root
    manager.check_verbose = original.check_verbose
    _add_guard(root, check, "")


def _add_guard(manager: Any, check: Callable[[Any], bool], text: str) -> None:
    try:
        manager.add_lambda_guard(check, [text], None)
    except TypeError:  # Older versions take no stack.
        manager.add_lambda_guard(check, [text])


@contextlib.contextmanager
def own_caches(met: Sequence[types.CodeType]) -> Iterator[None]:
    """Give the block a Dynamo that knows nothing, and forget what it learns of the code in `met`.

    Dynamo keeps its results on the code objects, where they cannot be set aside. So a function
    that it has compiled for the user gets a copy of its code for the time of the block.
    """
    pgo, utils = _module("_dynamo.pgo"), _module("_dynamo.utils")
    seen = (reference() for reference in _convert.input_codes.seen)
    used = {id(code): code for code in seen if code is not None and not is_skipped(code)}

    def fresh(code: types.CodeType) -> types.CodeType:
        inner = (fresh(one) if isinstance(one, types.CodeType) else one for one in code.co_consts)
        return code.replace(co_consts=tuple(inner))

    files = {code.co_filename for code in used.values()}

    def is_used(code: object) -> bool:
        if not isinstance(code, types.CodeType) or code.co_filename not in files:
            return False
        return id(code) in used or any(map(is_used, code.co_consts))

    with Patches() as patches:
        copies: dict[int, types.CodeType] = {}  # Closures of one definition must share their code.
        for function in gc.get_objects() if used else ():
            if type(function) is types.FunctionType and is_used(code := function.__code__):
                patches.callback(setattr, function, "__code__", code)
                function.__code__ = copies.setdefault(id(code), fresh(code))
        patches.set(_convert, "input_codes", _convert.Tracker())
        patches.set(pgo, "_CODE_STATE", collections.defaultdict(pgo.CodeState))
        patches.set(_convert, "put_code_state", lambda: None)
        patches.callback(utils.counters.update, copy.deepcopy(utils.counters))
        patches.callback(utils.counters.clear)
        reasons = utils.graph_break_reasons
        patches.callback(reasons.__delitem__, slice(len(reasons), None))
        _forget_kernels()
        try:
            yield
        finally:
            _forget_kernels()
            for code in met:
                _C._dynamo.eval_frame.reset_code(code)


def _forget_kernels() -> None:
    """The tracer remembers each operator's kernel, and a count has kernels of its own."""
    for operator in _module("_ops").get_cached_ops():
        operator._dispatch_cache.clear()


def configure(patches: Patches) -> None:
    """Change the settings that would hide a failure, or do work of their own in a counted pass."""
    patches.enter_context(_dynamo.config.patch(suppress_errors=False))
    # pytest puts its handler on this logger, which then fills a failure's report with empty lines.
    patches.set(logging.getLogger("torch.__trace"), "disabled", True)
    config = _module("_functorch.config")
    wanted = {"check_custom_op_aliasing": False, "force_non_lazy_backward_lowering": True}
    wanted["decompose_custom_triton_ops"] = False  # The count runs their kernels itself.
    patches.enter_context(config.patch({k: v for k, v in wanted.items() if hasattr(config, k)}))


@contextlib.contextmanager
def modes_hidden(is_ours: Callable[[object], bool]) -> Iterator[None]:
    """Take off the dispatch modes, under which Dynamo skips frames, and our function modes."""
    dispatch = torch.utils._python_dispatch
    stack = torch.overrides._get_current_function_mode_stack()
    with Patches() as patches:
        patches.enter_context(dispatch._disable_current_modes())
        for flag in ("non_infra_torch_dispatch_mode", "any_mode_without_ignore_compile_internals"):
            patches.set(dispatch, f"_is_in_{flag}", False)
        patches.callback(_dynamo.utils.set_torch_function_mode_stack, stack)
        _dynamo.utils.set_torch_function_mode_stack([one for one in stack if not is_ours(one)])
        yield


# Tracing

_SUBCLASS_OPTIONS = ("subclass_type", "torch_function_fn")


def accept_as_plain_tensor(patches: Patches, cls: type) -> None:
    """Have Dynamo trace this subclass as if it were `torch.Tensor`."""

    def wrap_proxy(original: Function, /, *args: object, **kwargs: object) -> object:
        if kwargs.get("subclass_type") is cls:
            kwargs = {k: v for k, v in kwargs.items() if k not in _SUBCLASS_OPTIONS}
        return original(*args, **kwargs)

    builder = _builder.VariableBuilder
    table = {**builder._type_dispatch(), cls: builder.wrap_tensor}
    patches.set(builder, "_type_dispatch", staticmethod(lambda: table))
    patches.wrap(_builder, "wrap_fx_proxy", wrap_proxy)
    patches.set(cls, "untyped_storage", Patches.ABSENT)
    if hasattr(_builder, "infer_subclass_type") or not hasattr(_builder, "build_torch_function_fn"):
        return
    # Older versions take only the subclasses that they are told of, and trace their functions.
    subclasses = _dynamo.config.traceable_tensor_subclasses | {cls}
    patches.enter_context(_dynamo.config.patch(traceable_tensor_subclasses=subclasses))
    patches.wrap(
        _builder,
        "build_torch_function_fn",
        lambda original, tx, x, source: None if type(x) is cls else original(tx, x, source),
    )


def guard_as_plain_tensor(patches: Patches, cls: type) -> None:
    """Let code that was compiled for this subclass run for plain tensors too, and the reverse."""
    plain = (cls, torch.Tensor, torch.nn.Parameter)

    def kind(x: torch.Tensor) -> object:
        return isinstance(x, torch.nn.Parameter), x.dtype, x.requires_grad, x.ndim, x.layout

    def guard_tensor(original: Function, manager: Any, x: Any, *rest: Any) -> None:
        if type(x) not in plain or x.layout is not torch.strided:
            original(manager, x, *rest)
            return
        (shape, stride, name), wanted = rest[:3], kind(x)

        def check(other: torch.Tensor) -> bool:
            if type(other) not in plain or kind(other) != wanted:
                return False
            sizes = zip((*shape, *stride), (*other.shape, *other.stride()), strict=True)
            return all(expected in (None, size) for expected, size in sizes)  # None is dynamic.

        form = f"shape {shape}, strides {stride}, {x.dtype} and requires_grad={x.requires_grad}"
        _add_guard(manager, check, f"{name} has {form}")

    def guard_type(original: Function, manager: Any, identity: int, *rest: object) -> None:
        if identity not in map(id, plain):
            original(manager, identity, *rest)

    owner = _C._dynamo.guards.GuardManager  # Its metaclass refuses what `Patches.set` does.
    for name, around in {
        "add_tensor_match_guard": guard_tensor,
        "add_type_match_guard": guard_type,
    }.items():
        patches.callback(setattr, owner, name, vars(owner)[name])
        setattr(owner, name, wrapped(getattr(owner, name), around))


def accept_as_gradient(patches: Patches, cls: type) -> None:
    """Let a compiled backward pass take this subclass where it expects `torch.Tensor`."""

    def coerce(tensor: object, metadata: object, expected: object = None) -> object:
        return tensor if expected in (None, torch.Tensor) else None

    patches.set(cls, "__coerce_same_metadata_as_tangent__", coerce)


def on_module(patches: Patches, notify: Callable[[torch.nn.Module], None]) -> None:
    """Call `notify` with each module that Dynamo meets, before it reads the weights."""

    def wrap_module(original: Function, builder: object, module: torch.nn.Module) -> object:
        notify(module)
        return original(builder, module)

    patches.wrap(_builder.VariableBuilder, "wrap_module", wrap_module)


def refuse_inlining(patches: Patches, is_refused: Callable[[types.CodeType], bool]) -> None:
    """Have Dynamo break the graph at a call of such code."""

    def check(function: Any) -> object:
        if is_refused(function.get_code()):
            raise _dynamo.exc.Unsupported("pytest-flops counts this call outside the graph")
        return original(function)

    original = _symbolic.InliningInstructionTranslator.check_inlineable
    patches.set(_symbolic.InliningInstructionTranslator, "check_inlineable", staticmethod(check))


def on_graph_break(
    patches: Patches, notify: Callable[[str, Sequence[traceback.FrameSummary]], None]
) -> None:
    """Call `notify` with the reason and the user's stack of each graph break and refused frame."""

    def log(original: Function, /, *args: object, **kwargs: Any) -> object:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        error = given.get("exc")
        stack = getattr(error, "real_stack", None) or given.get("user_stack")
        reason = str(getattr(error, "msg", None) or given["reason"])
        notify(reason, stack or torch._guards.TracingContext.extract_stack())
        return original(*args, **kwargs)

    def convert(original: Function, code: types.CodeType, /, *args: object, **kw: object) -> object:
        try:
            return original(code, *args, **kw)
        except REFUSALS as error:
            start = traceback.FrameSummary(code.co_filename, code.co_firstlineno, code.co_name)
            notify(str(getattr(error, "msg", error)), getattr(error, "real_stack", None) or [start])
            raise

    base = _symbolic.InstructionTranslatorBase
    patches.wrap(base if hasattr(base, "log_graph_break") else _symbolic, "log_graph_break", log)
    patches.wrap(_convert, "_compile", convert)


def report_device(
    patches: Patches, device: torch.device, is_told: Callable[[Mapping[str, object]], bool]
) -> None:
    """Tell traced code, if `is_told(globals)`, that every tensor is on this device."""
    variable, constant = _dynamo.variables.TensorVariable, _dynamo.variables.ConstantVariable
    answers = {"device": device, "is_cuda": True, "is_cpu": False}

    def attribute(original: Function, tensor: object, translator: Any, name: str) -> object:
        if name in answers and is_told(translator.output.current_tx.f_globals):
            return constant.create(answers[name])
        return original(tensor, translator, name)

    method = "var_getattr" if "var_getattr" in vars(variable) else "tp_getattro_impl"
    patches.wrap(variable, method, attribute)


def infer_as_on_gpu(patches: Patches) -> None:
    """Have PyTorch's shape functions accept and return what a GPU's kernels do.

    The results go into a cache of our own, since they would be wrong for the user's CPU tensors.
    """
    patches.set(_module("_meta_registrations"), "device_hint", lambda tensor: "cuda")
    patches.set(torch._subclasses.FakeTensorMode, "cache", _GPU_RESULTS)


def fold_gpu_answers(patches: Patches, properties: type) -> None:
    """Have Dynamo take these `properties` and the GPU's index for constants, with no guard.

    A guard would ask again from PyTorch's own code, which is told that there is no GPU.
    """
    _dynamo.utils.common_constant_types.add(properties)
    patches.callback(_dynamo.utils.common_constant_types.discard, properties)
    functions, name = _module("_dynamo.variables.torch"), "constant_fold_functions_need_guards"
    about_gpu = ("torch.cuda", "torch.accelerator")
    guarded = [one for one in getattr(functions, name) if one.__module__ not in about_gpu]
    patches.set(functions, name, guarded)


def on_node(patches: Patches, around: Function) -> None:
    """Each new node will be tried through `around(original, tracer, node, args, kwargs, _)`."""
    patches.wrap(_dynamo.utils, "run_node", around)


def treat_as_constant(function: Function) -> None:
    """Have Dynamo call this function while it traces, and not look into it."""
    _dynamo.assume_constant_result(function)


def prime_tables() -> None:
    """Dynamo lists PyTorch's functions once, by identity, so it must not find ours there."""
    _dynamo.trace_rules.get_torch_obj_rule_map()
