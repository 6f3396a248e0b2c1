"""Driving a model's setup, forward pass and backward pass, once."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Iterator

import torch

from pytest_flops.common import nest
from pytest_flops.common.errors import ArgumentError, FlopsError, note_backward_failure
from pytest_flops.engines.shared.interrupts import interruptible
from pytest_flops.engines.torch import activity, compat
from pytest_flops.engines.torch.forms import Form, spec_of, specs_in
from pytest_flops.engines.torch.isolation.substitutes import as_input
from pytest_flops.engines.torch.module_tree import modules_in
from pytest_flops.engines.torch.rules.registry import is_inexact, is_plain
from pytest_flops.engines.torch.run import Run
from pytest_flops.engines.torch.settings import Settings
from pytest_flops.model.operation import Phase
from pytest_flops.model.options import bad_loss, bound_method, setup_result
from pytest_flops.model.spec import Spec, describe

Arguments = tuple[tuple[object, ...], dict[str, object]]


class Step:
    """One call of a model and its gradient, under a run's meters."""

    def __init__(self, run: Run, model: object) -> None:
        self._run = run
        self._model = model
        self._tree = run.tree
        self._context = run.context
        self._meters = run.context.meters
        self._settings = run.context.settings
        self._options = run.context.settings.options
        self._substitutes = run.context.substitutes

    def take(self, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        __tracebackhide__ = True
        first_node = compat.next_sequence_number()
        args, kwargs = self._substituted(args, kwargs)
        self._tree.arguments = specs_in((args, sorted(kwargs.items())))
        with self._run.following(), interruptible():
            if self._options.setup is not None:
                args, kwargs = self._set_up(args, kwargs)
                self._tree.arguments += specs_in((args, sorted(kwargs.items())))
            if not self._run.modules.is_built:
                self._build(args, kwargs)
            before = compat.next_sequence_number()
            has_graph = torch.is_grad_enabled() and not drops_graph(self._model, self._settings)
            with torch.set_grad_enabled(has_graph):
                held = [self._forward(args, kwargs)]
            if self._options.step:
                self._check_step()
            elif has_graph and self._options.backward:
                self._backward(held, first_node)
            elif has_graph and compat.next_sequence_number() > before:
                self._remark_on_graph()
                self._meters.recorder.start_backward(())
            self._let_go(held)
            del args, kwargs  # What `setup` made ends with the step too.

    def _let_go(self, held: list[object]) -> None:
        """Drop the outputs, which frees what was saved by the nodes that no gradient reached."""
        recorder = self._meters.recorder
        # The outputs' own memory stays for now, or it would be taken for something that was saved.
        outputs = self._meters.storages.under([*nest.leaves(held, torch.Tensor, nest.is_data)])
        held.clear()
        if recorder.is_in_backward:
            recorder.end_backward()
        recorder.trace.returned.update(filter(None, (one.block for one in outputs)))

    def _remark_on_graph(self) -> None:
        if not self._settings.needs_graph:
            self._tree.remark(
                "The function builds an autograd graph although backward=False, so its peak holds "
                "the activations that the graph saves. For inference, run it under "
                "torch.no_grad()."
            )

    def _substituted(self, args: tuple[object, ...], kwargs: dict[str, object]) -> Arguments:
        substitutes, modules = self._substitutes, self._run.modules
        roots = _roots(self._model, [*enumerate(args), *kwargs.items()])
        for path, root in roots.items():
            modules.add(root, path)
        for holder in (self._model, *roots.values()):
            substitutes.adopt(holder, modules.modules)

        def substitute(label: str, value: object) -> object:
            if isinstance(value, torch.nn.Module):
                substitutes.adopt(value, value.modules())
                return value
            # An optimizer's tensors are state, and would otherwise be taken for the step's inputs.
            for optimizer in nest.leaves(value, torch.optim.Optimizer, nest.is_data):
                substitutes.adopt(optimizer, ())
            return substitutes.argument(label, value)

        args = tuple(substitute(str(position), arg) for position, arg in enumerate(args))
        kwargs = {name: substitute(repr(name), arg) for name, arg in kwargs.items()}
        if self._settings.executes and self._context.values.has_abstract:
            raise FlopsError(
                "execute='always' needs values, but the model or its arguments are abstract (on "
                "the meta device). Use real ones, or leave execute at 'auto'."
            )
        return args, kwargs

    @contextlib.contextmanager
    def _aside(self, hidden: bool) -> Iterator[None]:
        """Run `setup` or `loss` without values, like the model, but leave its work out of the
        count.
        """
        with self._meters.ownership.changed(muted=True, hidden=hidden, aside=True):
            yield

    def _set_up(self, args: tuple[object, ...], kwargs: dict[str, object]) -> Arguments:
        __tracebackhide__ = True
        assert self._options.setup is not None
        with self._aside(hidden=True):
            with torch.no_grad():
                result = setup_result(self._options.setup(self._model, *args, **kwargs))
            result = nest.mapped(functools.partial(self._substitutes.argument, ""), result, Spec)
            self._substitutes.change_checks.clear()  # `setup` is meant to change the arguments.
            if self._options.input_grads:
                result = nest.mapped(_asking_for_gradient, result, torch.Tensor)
        self._meters.storages.allocations.reveal_as_inputs()
        self._meters.storages.take_inputs(result)
        args, kwargs = result
        return args, kwargs

    def _build(self, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        __tracebackhide__ = True
        with self._aside(hidden=True):
            bound_method(self._model, self._options.method)(*args, **kwargs)
        with activity.paused():
            self._run.modules.read_again()
        self._meters.storages.allocations.reveal_as_inputs()

    def _forward(self, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        __tracebackhide__ = True
        tree, inputs = self._tree, specs_in((args, kwargs))
        output = bound_method(self._model, self._options.method)(*args, **kwargs)
        if (kind := nest.unproduced(output)) is not None:
            getattr(output, "close", lambda: None)()
            raise ArgumentError(
                f"The model returned {kind}, whose work is done only when its items are asked for. "
                "Count a function that takes them all, such as lambda x: list(model(x))."
            )
        tree.root.calls, tree.root.inputs, tree.root.outputs = 1, inputs, specs_in(output)
        self._run.escapes.on_output(output)
        tree.result = _as_specs(output)
        for label, has_changed in self._substitutes.change_checks.items():
            if not self._options.step and has_changed():
                tree.note_undone_change(label)
        return output

    def _check_step(self) -> None:
        __tracebackhide__ = True
        self._tree.has_backward = True
        if not self._meters.ownership.saw_backward:
            raise ArgumentError(
                "step=True is for a function that runs its own backward pass, and this one runs "
                "none. Leave it out, and the count adds the backward pass."
            )

    def _backward(self, held: list[object], first_node: int) -> None:
        """Run the backward pass from the output in `held`, and add the loss and the
        seeds to that.
        """
        __tracebackhide__ = True
        meters = self._meters
        if self._options.loss is not None:
            held.append(self._loss(held[0]))
        self._tree.has_backward = True
        roots = _differentiable(held[-1])
        if not roots:
            self._note_missing_gradient()
            return
        with meters.ownership.changed(muted=True):
            seeds = list(map(self._seed, roots))
        # The graph may reach back into one that the user built and still needs, which must survive.
        nodes = compat.graph_nodes(roots)
        retain = bool(nodes) and compat.sequence_number(nodes[0]) < first_node
        meters.ownership.hold_graph(nodes)
        del nodes
        with note_backward_failure(), meters.ownership.changed(gradient_phase=Phase.BACKWARD):
            torch.autograd.backward(roots, seeds, retain_graph=retain)
        held.append(seeds)

    def _loss(self, output: object) -> torch.Tensor:
        __tracebackhide__ = True
        assert self._options.loss is not None
        # A loss's memory is in the peak, but it is no activation of the model.
        with self._meters.storages.allocations.collecting() as blocks, self._aside(hidden=False):
            loss = self._options.loss(output)
        self._meters.recorder.left_out += blocks
        if not isinstance(loss, torch.Tensor):
            raise bad_loss(type(loss).__name__)
        if not is_inexact(loss) or loss.numel() != 1:
            raise bad_loss(describe(loss))
        return loss

    def _seed(self, tensor: torch.Tensor) -> torch.Tensor:
        # A fused loss may check that its gradient is 1, so a scalar's seed has its value.
        is_real = self._settings.executes or not tensor.ndim
        if is_real or not is_plain(tensor) or compat.inner_tensors(tensor):
            return _ones_like(tensor)
        with compat.modes_paused():  # The seed gets the layout that `ones_like` would give it.
            form = Form.of(torch.empty_like(Form.of(tensor).on("meta")), tensor.device)
        return self._context.values.make(form)

    def _note_missing_gradient(self) -> None:
        weights = (weight for node in self._tree.nodes.values() for weight in node.weights.values())
        if any(weight["trainable_params"] for weight in weights):
            self._tree.remark(
                "No output depends on a trainable weight, so the backward pass is empty. If the "
                "model should have one, return its tensors without detaching them, or pick the "
                "loss with .using(loss=...). Otherwise say .using(backward=False)."
            )


def drops_graph(model: object, settings: Settings) -> bool:
    """Return whether the count runs under `no_grad`. A function is always counted as written."""
    is_inference = not (settings.options.backward or settings.is_step or settings.needs_graph)
    return is_inference and isinstance(model, torch.nn.Module) and torch.is_grad_enabled()


def _roots(model: object, arguments: list[tuple[int | str, object]]) -> dict[str, torch.nn.Module]:
    """Return the modules that get rows, by path. For a function, they are its module arguments."""
    if held := modules_in(getattr(model, "__self__", model)):
        return held
    given = [(key, item) for key, item in arguments if isinstance(item, torch.nn.Module)]
    if len(given) == 1:
        return {"": given[0][1]}
    code = getattr(model, "__code__", None)
    names = dict(enumerate(code.co_varnames[: code.co_argcount] if code else ()))
    return {str(names.get(key, key) if isinstance(key, int) else key): item for key, item in given}


def _asking_for_gradient(tensor: torch.Tensor) -> torch.Tensor:
    return as_input(tensor.detach()) if is_inexact(tensor) and not tensor.requires_grad else tensor


def _as_specs(output: object) -> object:
    """Return the output with a spec for each tensor, so that a report keeps no tensor alive."""
    try:
        return nest.mapped(spec_of, output, torch.Tensor, nest.is_data)
    # The output cannot be copied.
    except (TypeError, AttributeError, RuntimeError, ValueError, copy.Error):
        return list(specs_in(output))


def _holds_outputs(item: object) -> bool:
    return (nest.is_data(item) or hasattr(item, "__dataclass_fields__")) and not nest.is_cache(item)


def _outputs_in(output: object) -> list[torch.Tensor]:
    return list(nest.leaves(output, torch.Tensor, _holds_outputs))


def _differentiable(output: object) -> list[torch.Tensor]:
    return list({id(item): item for item in _outputs_in(output) if item.requires_grad}.values())


def _ones_like(tensor: torch.Tensor) -> torch.Tensor:
    # Sparse tensors have no `ones_like`, and any values will do.
    if "sparse" in str(tensor.layout):
        return tensor.detach().clone()
    return torch.ones_like(tensor)
