"""Driving a model's forward and backward pass, with as little arithmetic as it allows."""

from __future__ import annotations

import contextlib
import functools
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch

from pytest_flops.common import nest
from pytest_flops.common.errors import FlopsError, note_backward_failure
from pytest_flops.engines.torch import active
from pytest_flops.engines.torch.inputs import as_input
from pytest_flops.engines.torch.modules import specs_in
from pytest_flops.engines.torch.rules.registry import is_inexact, is_plain
from pytest_flops.engines.torch.session import NO_LIMIT, RAISED_LIMIT, USUAL_LIMIT, Session
from pytest_flops.engines.torch.values import NeedsValues, Read, model_line
from pytest_flops.engines.torch.weightless import Form
from pytest_flops.model.operation import Phase
from pytest_flops.model.options import Options, bad_loss, bound_method, setup_result
from pytest_flops.model.spec import Spec, describe
from pytest_flops.model.tree import Tree

# How C++ code complains when it reaches for a weightless tensor's memory.
_NO_MEMORY = ("data is not allocated yet", "Cannot access data pointer")
# A meta kernel may lay its result out otherwise than the real one, so only a real run can tell.
_OTHER_LAYOUT = "view size is not compatible"


def count(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], options: Options) -> Tree:
    __tracebackhide__ = True
    limit = NO_LIMIT if options.execute == "always" else USUAL_LIMIT
    read = None
    while True:
        session = Session(model if isinstance(model, torch.nn.Module) else None, options, limit)
        with session.isolated():
            _attempt(session, model, args, kwargs)
        if session.values.first_read is None:
            session.ledger.tree.reads_values = session.executes and read is not None
            return session.ledger.stream.close()
        read = session.values.first_read
        if read.deferred and limit == USUAL_LIMIT:
            limit = RAISED_LIMIT
        elif options.execute == "never" or session.inputs.has_abstract or session.executes:
            raise FlopsError(_cannot_execute(read, session))
        else:
            limit = NO_LIMIT


def _cannot_execute(read: Read, session: Session) -> str:
    remedies = []
    if session.inputs.has_abstract or session.executes:
        remedies.append("use real weights and inputs instead of abstract ones on the meta device")
    if session.options.execute == "never":
        remedies.append("replace execute='never' with execute='auto'")
    return (
        f"The model cannot be counted from shapes alone: {read}\n"
        f"To let it run, {' and '.join(remedies)}. Or declare that module's cost and outputs with "
        "pytest_flops.register_cost."
    )


def _attempt(session: Session, model: Any, args: Any, kwargs: Any) -> None:
    __tracebackhide__ = True
    session.adopt(model)
    args = [session.inputs.argument(str(position), arg) for position, arg in enumerate(args)]
    kwargs = {name: session.inputs.argument(repr(name), arg) for name, arg in kwargs.items()}
    if session.executes and session.inputs.has_abstract:
        raise FlopsError(
            "execute='always' needs values, but the model or its arguments are abstract (on the "
            "meta device). Use real ones, or leave execute at 'auto'."
        )
    tree = session.ledger.tree
    tree.arguments = specs_in((args, sorted(kwargs.items())))
    try:
        with session.counting():
            if session.options.setup is not None:
                args, kwargs = _set_up(session, model, args, kwargs)
                tree.arguments += specs_in((args, sorted(kwargs.items())))
            output = _forward(session, model, args, kwargs)
            if session.options.backward and torch.is_grad_enabled():
                _backward(session, output)
    except (NeedsValues, Exception) as error:
        can_run = session.options.execute == "auto" and not session.inputs.has_abstract
        symptoms = (*_NO_MEMORY, _OTHER_LAYOUT) if can_run else _NO_MEMORY
        if not session.executes and any(text in str(error) for text in symptoms):
            line = model_line(traceback.extract_tb(error.__traceback__))
            session.values.first_read = Read("code outside PyTorch", "", line, deferred=False)
        if session.values.first_read is None:
            raise


def _set_up(session: Session, model: Any, args: Any, kwargs: Any) -> Any:
    __tracebackhide__ = True
    assert session.options.setup is not None
    with session.aside(), torch.no_grad():
        result = setup_result(session.options.setup(model, *args, **kwargs))
    session.inputs.change_checks.clear()  # changing the arguments is what setup is for
    with session.aside():
        result = nest.mapped(functools.partial(session.inputs.argument, ""), result, Spec)
        session.inputs.change_checks.clear()
        if session.options.input_grads:
            result = nest.mapped(_asking_for_gradient, result, torch.Tensor)
    return result


def _asking_for_gradient(tensor: torch.Tensor) -> torch.Tensor:
    return as_input(tensor.detach()) if is_inexact(tensor) and not tensor.requires_grad else tensor


def _forward(session: Session, model: Any, args: Any, kwargs: Any) -> Any:
    __tracebackhide__ = True
    tree = session.ledger.tree
    inputs = specs_in((args, kwargs))
    output = bound_method(model, session.options.method)(*args, **kwargs)
    tree.root.calls, tree.root.inputs, tree.root.outputs = 1, inputs, specs_in(output)
    tree.result = _as_specs(output)
    for label, has_changed in session.inputs.change_checks.items():
        if has_changed():
            tree.note_undone_change(label)
    return output


def _as_specs(output: Any) -> Any:
    """So that a report keeps no tensor alive."""
    try:
        return nest.mapped(lambda tensor: specs_in(tensor)[0], output, torch.Tensor, nest.is_data)
    except Exception:  # an object that cannot be copied, or that holds itself
        return list(specs_in(output))


def _holds_outputs(item: Any) -> bool:
    return (nest.is_data(item) or hasattr(item, "__dataclass_fields__")) and not nest.is_cache(item)


def _backward(session: Session, output: Any) -> None:
    __tracebackhide__ = True
    if session.options.loss is not None:
        with session.aside():
            output = session.options.loss(output)
        if not is_inexact(output) or output.numel() != 1:
            found = describe(output) if isinstance(output, torch.Tensor) else type(output).__name__
            raise bad_loss(found)
    tensors = nest.leaves(output, torch.Tensor, _holds_outputs)
    outputs = list({id(tensor): tensor for tensor in tensors if tensor.requires_grad}.values())
    session.ledger.tree.has_backward = True
    if not outputs:
        return
    seeds = [
        torch.ones_like(tensor)
        if session.executes or not is_plain(tensor)
        else Form.dense(tensor.shape, tensor.dtype, tensor.device).tensor()
        for tensor in outputs
    ]
    with note_backward_failure(), session.ledger.changed(gradient_phase=Phase.BACKWARD):
        # The graph may reach back into one that the user built and still needs.
        torch.autograd.backward(outputs, seeds, retain_graph=True)


@contextlib.contextmanager
def watch(model: Any, options: Options) -> Iterator[Tree]:
    """The tree is complete once the block ends."""
    if active.local.session is not None:
        raise FlopsError("watch cannot start inside another watch or count. End that one first.")
    root = model if isinstance(model, torch.nn.Module) else None
    session = Session(root, options, NO_LIMIT, is_watching=True)
    tree = session.ledger.tree
    with session.counting():
        yield tree
    tree.has_backward = options.backward and session.ledger.saw_backward
    tree.arguments = tree.root.inputs
    session.ledger.stream.close()


def ambient_state() -> Callable[[], contextlib.AbstractContextManager[Any]]:
    """A way to count again later, under the gradient mode that holds now."""
    is_inference, has_grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
    casts = {
        device: torch.get_autocast_dtype(device)
        for device in ("cpu", "cuda")
        if torch.is_autocast_enabled(device)
    }

    @contextlib.contextmanager
    def as_now() -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.inference_mode(is_inference))
            stack.enter_context(torch.set_grad_enabled(has_grad))
            for device, dtype in casts.items():
                stack.enter_context(torch.autocast(device, dtype))
            yield

    return as_now
