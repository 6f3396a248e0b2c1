"""An independent count of matrix products: the model really runs, on PyTorch's plainest kernels."""

import collections
import contextlib
import math

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.engines.sizes import WIDTH, matmul


def _convolution(source, weight, output, transposed):
    visited = source if transposed else output
    return 2 * len(source) * math.prod(visited.shape[2:]) * weight.numel()


def _flops(name, args, result):
    if name in ("mm", "bmm", "addmm", "baddbmm"):
        return 2 * result.numel() * args["add" in name].shape[-1]
    if name == "_grouped_mm":
        groups = len(args[0]) if args[0].ndim == args[1].ndim == 3 else 1
        return 2 * groups * math.prod(args[0].shape[-2:]) * args[1].shape[-1]
    if name == "convolution":
        return _convolution(args[0], args[1], result, args[6])
    if name == "convolution_backward":
        return sum(args[-1][:2]) * _convolution(args[1], args[2], args[0], args[7])
    return 0


class _Products(TorchDispatchMode):
    """Adds up products under the path of the innermost module that is being called."""

    def __init__(self):
        super().__init__()
        self.flops, self.calling = collections.Counter(), [""]

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__.rstrip("_")
        self.flops[self.calling[-1]] += _flops(name, args, result)
        return result

    @contextlib.contextmanager
    def following(self, model):
        def leave(*_):
            self.calling.pop()

        with contextlib.ExitStack() as hooks, self:
            for path, module in getattr(model, "named_modules", list)():
                enter = lambda *_, path=path: self.calling.append(path)  # noqa: E731
                hooks.enter_context(module.register_forward_pre_hook(enter, prepend=True))
                hooks.enter_context(module.register_forward_hook(leave))
            yield self


@contextlib.contextmanager
def _plain_kernels():
    was_on = torch.backends.mkldnn.enabled
    torch.backends.mkldnn.enabled = False
    try:
        with sdpa_kernel(SDPBackend.MATH), torch.random.fork_rng():
            torch.manual_seed(0)
            yield
    finally:
        torch.backends.mkldnn.enabled = was_on


def _executed(model, args, kwargs):
    """The forward FLOPs of each module without its children, and the model's backward FLOPs."""
    with _plain_kernels():
        with _Products().following(model) as forward:
            output = model(*args, **kwargs)
        leaves = [leaf for leaf in tree_leaves(output) if getattr(leaf, "requires_grad", False)]
        with _Products() as backward:
            torch.autograd.backward(leaves, [torch.ones_like(leaf) for leaf in leaves])
    return +forward.flops, backward.flops.total()


def executed_matmul(model, *args, **kwargs):
    """Forward and backward FLOPs."""
    forward, backward = _executed(model, args, kwargs)
    return forward.total(), backward


def assert_counted_exactly(report, model, *args, **kwargs):
    """What every model of a zoo must satisfy. The reference shows that it still runs, too."""
    assert report.uncounted == []
    assert report.params == sum(weight.numel() for weight in model.parameters())
    forward, backward = _executed(model, args, kwargs)
    assert forward
    own = {path: module.own.matmul.forward for path, module in report.modules.items()}
    assert {path: flops for path, flops in own.items() if flops} == forward
    assert matmul(report) == (forward.total(), backward)


needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="no TorchScript")


class Call(torch.nn.Module):
    """A function of its inputs and of the given children and weights."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def linear():
    return torch.nn.Linear(WIDTH, WIDTH, bias=False)
