"""What the engine relies on in PyTorch's private API, so that a change there fails here first."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from pytest_flops.engines.shared.activity import Activity
from pytest_flops.engines.shared.patch_table import Patch, PatchTable
from pytest_flops.engines.shared.patching import Patches
from pytest_flops.engines.torch import compat
from pytest_flops.engines.torch.abstract.weightless import weightless
from pytest_flops.engines.torch.forms import CPU, Form

aten = torch.ops.aten


def test_wrapper_tensors():
    tensor = weightless(Form.dense((2, 3), torch.float16, CPU), None)
    vars(tensor)[compat.PARAMETER_FLAG] = True
    tensor.become(Form.dense((4,), torch.float16, CPU), None)
    assert (tensor.shape, tensor.device.type) == ((4,), "cpu")
    assert isinstance(tensor, nn.Parameter)
    assert not torch.overrides.has_torch_function_unary(tensor)


def test_storages_and_versions():
    tensor, sparse = torch.ones(4), torch.eye(3).to_sparse()
    view, whole, other = (t.untyped_storage() for t in (tensor[1:], tensor, tensor + 1))
    assert compat.storage_id(view) == compat.storage_id(whole) != compat.storage_id(other)
    assert (compat.has_storage(sparse), compat.stored_values(sparse)) == (False, 3)
    assert compat.write_count(tensor.add_(1)) == 1


def test_an_older_graph_is_found():
    older = torch.ones(2, requires_grad=True) * 2
    number = compat.next_sequence_number()
    numbers = map(compat.sequence_number, compat.graph_nodes([older.sum(), older.mean()]))
    assert list(numbers) == [number - 1, number, number + 1]


def test_modes_see_operators_unless_paused():
    seen = []

    class Mode(compat.DispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    x = torch.ones(2, 2)
    with Mode():
        compat.decompose(aten.matmul.default, x, x)
        with compat.modes_paused():
            x.sin()
    assert seen == [aten.mm.default]


def test_schemas_and_kernels():
    assert compat.schema_of(aten.mm.default).name == "aten::mm"
    assert compat.has_kernel(aten.matmul.default, "CompositeImplicitAutograd")
    assert not compat.is_dispatched(aten.add.int)
    has_operators = bool(compat.linear_cross_entropy_operators())
    assert has_operators == hasattr(nn.functional, "linear_cross_entropy")


def test_a_kernel_is_wrapped_above_autograd_and_restored():
    x = torch.ones(2, requires_grad=True)
    library, op = compat.kernel_library("aten"), aten.linalg_vecdot.default
    try:
        compat.wrap_kernel(library, op, lambda run, *args, **kwargs: 3 * run(*args, **kwargs))
        torch.linalg.vecdot(x, x).backward()
    finally:
        library.reset()
    assert (x.grad.tolist(), torch.linalg.vecdot(x, x).item()) == ([6, 6], 2)


def test_the_running_backward_node():
    seen = {}

    class Probe(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, y):
            return x + y

        @staticmethod
        def backward(ctx, gradient):
            node = compat.running_node()
            seen.update(number=compat.sequence_number(node), cls=compat.running_function())
            seen.update(wanted=list(map(compat.is_wanted, edges)), in_task=compat.graph_task() >= 0)
            return gradient, gradient

    x, y = (torch.ones((), requires_grad=True) for _ in range(2))
    edges = [compat.gradient_node(x), compat.gradient_node(y)]
    number, output = compat.next_sequence_number(), Probe.apply(x, y)
    torch.autograd.grad(output, x)
    assert seen == {"number": number, "cls": Probe, "wanted": [True, False], "in_task": True}
    assert (type(edges[0]), compat.graph_task()) == (compat.ACCUMULATE_GRAD, -1)
    assert isinstance(output.grad_fn, compat.PYTHON_NODE)


def test_recomputation_can_be_wrapped():
    def on_frame(original, frame, run, *rest, **more):
        original(frame, lambda *args: redone.append(1) or run(*args), *rest, **more)

    redone, activity = [], Activity()
    with PatchTable(activity) as patches, activity.turned(on=True):
        patches.apply(Patch(compat.CHECKPOINT_FRAME, on_frame))
        output = checkpoint(torch.sin, torch.ones((), requires_grad=True), use_reentrant=False)
    assert redone == []
    output.backward()
    assert redone == [1]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_module_tables():
    layer = nn.Linear(1, 1, bias=False)
    assert compat.children_of(nn.Sequential(layer, layer)) == [("0", layer), ("1", layer)]
    assert compat.own_parameters(layer) == [layer.weight]
    assert [list(table) for table in compat.state_tables(layer)] == [["weight", "bias"], []]


def test_flex_attention_can_be_allowed_a_gradient_on_the_cpu():
    from torch.nn.attention import flex_attention

    q = torch.ones(1, 1, 4, 16, requires_grad=True)
    check = flex_attention._validate_device
    with Patches() as patches:
        compat.allow_flex_attention_anywhere(patches)
        assert flex_attention._validate_device(q, q, q) is None
    assert flex_attention._validate_device is check
    assert callable(compat.higher_order("flex_attention", "math_attention"))
