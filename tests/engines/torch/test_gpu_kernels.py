"""A count takes the kernels that PyTorch takes on the GPU."""

import contextlib
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import pytest_flops
from pytest_flops import FlopsError, spec

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="these are for a CPU runner")
aten, BF16 = torch.ops.aten, torch.bfloat16
X, N = spec(64, 256, dtype="bfloat16"), 64 * 256
HEADS = (2, 8, 64, 64)
ATTENTION = 4 * 2 * 8 * 64**3


def on(device, **options):
    return pytest_flops.count.using(device=device, framework="torch", **options)


def attend(device, query=HEADS, key=None, value=None, dtype="bfloat16", mask=None, **options):
    def call(*operands):
        return F.scaled_dot_product_attention(*operands, **options)

    operands = [spec(*shape, dtype=dtype) for shape in (query, key or query, value or key or query)]
    masks = [] if mask is None else [spec(*mask, dtype="bool", fill=1)]
    return on(device, input_grads=True)(call, *operands, *masks)


def since(version, newer, older):
    return newer if torch.__version__ >= version else older


# The kernels are those that PyTorch's CUDA builds choose when the driver describes such a GPU.
@pytest.mark.parametrize(
    ("device", "call", "kernel"),
    [
        ("a100", {}, "flash"),
        ("rtx5090", {"is_causal": True}, "flash"),
        ("h100", {}, since("2.11", "cudnn", "flash")),
        ("h100", {"mask": (64, 64)}, since("2.11", "cudnn", "efficient")),
        ("h100", {"mask": (8, 64, 64)}, "efficient"),
        ("a100", {"mask": (64, 64)}, "efficient"),
        ("a100", {"dtype": "float32"}, "efficient"),
        ("a100", {"value": (2, 8, 64, 32)}, "efficient"),
        ("a100", {"key": (2, 8, 32, 64), "is_causal": True}, "efficient"),
        ("a100", {"query": (2, 8, 64, 30)}, "flash"),
        ("a100", {"query": (2, 8, 64, 224)}, "flash"),
        ("rtx4090", {"query": (2, 8, 64, 224)}, "efficient"),
        ("a100", {"key": (2, 2, 64, 64), "enable_gqa": True}, "flash"),
        (
            "a100",
            {"key": (2, 2, 64, 64), "enable_gqa": True, "mask": (64, 64)},
            since("2.14", "efficient", "math"),
        ),
        ("a100", {"query": (8, 64, 64)}, since("2.14", "flash", "math")),
        ("a100", {"key": (1, 8, 64, 64)}, "math"),
        ("h100", {"dtype": "float64"}, "math"),
    ],
)
def test_the_attention_kernel(device, call, kernel):
    report = attend(device, **call)
    assert report.attention_kernels == {kernel: 1}
    assert report.total == attend(None, **call).total


def test_math_attention_keeps_what_it_really_keeps(count):
    storages = {}

    def pack(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    def call(q, k, v):
        with sdpa_kernel(SDPBackend.MATH):
            return F.scaled_dot_product_attention(q, k, v)

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        call(*(torch.zeros(HEADS, dtype=BF16, requires_grad=True) for _ in range(3)))
    operands = [spec(*HEADS, dtype="bfloat16") for _ in range(3)]
    report = count.using(device="a100", input_grads=True)(call, *operands)
    assert report.activation_bytes == sum(storage.nbytes() for storage in storages.values())
    assert report.matmul_by_dtype == {"float32": 3 * ATTENTION}


@pytest.mark.parametrize("name", ["EFFICIENT", "CUDNN"])
def test_attention_may_ask_for_a_kernel_that_the_cpu_lacks(count, name):
    def call(q):
        with sdpa_kernel(getattr(SDPBackend, f"{name}_ATTENTION")):
            return F.scaled_dot_product_attention(q, q, q)

    report = count.using(device="a100", input_grads=True)(call, spec(*HEADS, dtype="bfloat16"))
    assert (report.attention_kernels, report.matmul.total) == ({name.lower(): 1}, 3 * ATTENTION)


def test_a_causal_bias_at_the_end_is_counted(count):
    def call(q, k):
        return F.scaled_dot_product_attention(q, k, k, causal_lower_right(32, 64))

    q, k = spec(2, 8, 32, 64, dtype="bfloat16"), spec(*HEADS, dtype="bfloat16")
    assert (
        count.using(device="a100", input_grads=True)(call, q, k).matmul.total == 3 * ATTENTION / 2
    )


def test_compiled_attention_takes_as_long_as_eager_attention():
    def call(q):
        return F.scaled_dot_product_attention(q, q, q, is_causal=True)

    q, counter = spec(2, 32, 8192, 128, dtype="bfloat16"), on("a100", input_grads=True)
    eager, compiled = counter(call, q), counter(torch.compile(call), q)
    assert (compiled.attention_kernels, compiled.notes) == ({"flash": 1}, [])
    assert compiled.seconds == pytest.approx(eager.seconds, rel=0.1)


def test_attention_without_any_kernel_is_an_error():
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION), pytest.raises(FlopsError, match="has a mask"):
        attend("a100", mask=(64, 64))


def test_a_causal_kernel_skips_half_of_its_work_and_a_mask_does_not():
    shape = (4, 16, 8192, 128)
    dense, causal = attend("a100", shape), attend("a100", shape, is_causal=True)
    assert causal.total == dense.total
    assert causal.seconds == pytest.approx(dense.seconds / 2, rel=0.2)
    assert attend("a100", shape, mask=(8192, 8192)).seconds >= dense.seconds


@pytest.mark.parametrize(("saved", "recompute"), [("flash", ATTENTION), ("efficient", 0)])
def test_a_selective_checkpoint_saves_only_the_kernel_that_runs(count, saved, recompute):
    kernel = getattr(aten, f"_scaled_dot_product_{saved}_attention").default
    contexts = functools.partial(create_selective_checkpoint_contexts, [kernel])

    def block(q):
        return F.scaled_dot_product_attention(q, q, q).sin()

    def call(q):
        return checkpoint(block, q, use_reentrant=False, context_fn=contexts)

    report = count.using(device="a100", input_grads=True)(call, spec(*HEADS))
    assert report.matmul.recompute == recompute


@pytest.mark.skipif(not hasattr(aten, "_fused_rms_norm_backward"), reason="it is not fused yet")
@pytest.mark.parametrize("device", [None, "cuda"])
def test_rms_norm_keeps_its_input_and_one_statistic(count, device):
    report = count.using(device=device, input_grads=True)(nn.RMSNorm(256, dtype=BF16), X)
    assert report.activation_bytes == 2 * N + 4 * 64


@pytest.mark.parametrize("softmax", [torch.softmax, torch.log_softmax])
def test_softmax_of_float16_makes_no_float32_copy(count, softmax):
    def call(x):
        return softmax(x, -1, dtype=torch.float32)

    x, count = spec(64, 256, dtype="float16"), count.using(framework="torch")
    assert count.using(backward=False)(call, x).peak_bytes == (2 + 4) * N
    assert count.using(input_grads=True)(call, x).activation_bytes == 4 * N


@pytest.mark.parametrize(("in_place", "kept"), [(False, 1), (True, 2)])
def test_dropout_is_fused_unless_it_is_in_place(count, in_place, kept):
    report = count.using(input_grads=True)(nn.Dropout(0.1, in_place), X)
    assert report.activation_bytes == kept * N


# By derivatives.yaml, each keeps its input, its state and both products. An LSTM also keeps two
# cell states and a workspace of four gates, and a GRU keeps a workspace of five.
@pytest.mark.parametrize(("cell", "gates", "kept"), [(nn.LSTMCell, 4, 16), (nn.GRUCell, 3, 13)])
@pytest.mark.parametrize("bias", [False, True])
def test_a_recurrent_cell_is_two_products_and_one_kernel(cell, gates, kept, bias):
    state = (X, spec(64, 256, dtype="bfloat16")) if cell is nn.LSTMCell else X
    x, layer = spec(64, 256, dtype="bfloat16"), cell(256, 256, bias, dtype=BF16)
    assert on("a100", backward=False)(layer, x, state).launches == 3
    report = on("a100", input_grads=True)(layer, x, state)
    assert (report.matmul.total, report.uncounted) == (3 * 2 * 2 * N * gates * 256, [])
    assert report.activation_bytes == kept * 2 * N


def test_log_sigmoid_keeps_only_its_input(count):
    assert count.using(input_grads=True)(nn.LogSigmoid(), X).activation_bytes == 2 * N


@pytest.mark.parametrize("dtype", [torch.float32, BF16])
def test_watching_does_not_change_what_these_kernels_compute(dtype):
    layers = nn.Linear(8, 8), nn.Dropout(0.3), nn.LayerNorm(8), nn.BatchNorm1d(8), nn.LogSigmoid()
    model, x = nn.Sequential(*layers).to(dtype), torch.randn(16, 8, dtype=dtype)

    def gradient(block):
        torch.manual_seed(0)
        with block:
            return torch.autograd.grad(model(x).sin().sum(), model[0].weight)[0]

    assert torch.equal(
        gradient(pytest_flops.count.watch(model)), gradient(contextlib.nullcontext())
    )


UNDER_AUTOCAST = {
    "square": torch.square,
    "norm": torch.linalg.norm,
    "softmin": lambda x: F.softmin(x, -1),
    "prod": torch.prod,
    "layer_norm": lambda x: F.layer_norm(x, (2,)),
    "rms_norm": lambda x: F.rms_norm(x, (2,)),
    "area": lambda x: F.interpolate(x, 2, mode="area"),
    "nearest": lambda x: F.interpolate(x, 2),
    "cat": lambda x: torch.cat([x, x.half()]),
    "addcmul": lambda x: torch.addcmul(x, x, x.float()),
    "einsum": lambda x: torch.einsum("abcd,abed->abce", x.float(), x.float()),
    "mse_loss": lambda x: F.mse_loss(x, x),
    "reflection": lambda x: F.pad(x, (1, 1, 1, 1), "reflect"),
}


@pytest.mark.parametrize("name", UNDER_AUTOCAST)
def test_autocast_gives_the_dtype_that_fake_cuda_tensors_get(name):
    def call(x):
        with torch.autocast("cuda", BF16):
            return UNDER_AUTOCAST[name](x)

    before = torch.get_autocast_dtype("cuda")
    with FakeTensorMode(), contextlib.ExitStack() as stack:
        stack.callback(torch.set_autocast_dtype, "cuda", before)
        stack.callback(torch.set_autocast_enabled, "cuda", False)
        torch.set_autocast_dtype("cuda", BF16)
        torch.set_autocast_enabled("cuda", True)
        expected = UNDER_AUTOCAST[name](torch.empty(2, 4, 4, 2, dtype=BF16, device="cuda")).dtype
    report = on("cuda", input_grads=True)(call, spec(2, 4, 4, 2, dtype="bfloat16"))
    assert f"torch.{report.outputs[0].dtype}" == str(expected)


def test_autocast_reaches_the_parts_of_cross_entropy():
    def call(x, target):
        with torch.autocast("cuda", BF16):
            return F.cross_entropy(x, target)

    report = on("cuda", input_grads=True)(call, X, spec(64, dtype="int64"))
    assert report.activation_bytes == (2 + 4) * N + 8 * 64 + 4  # The last are targets and a weight.


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize("execute", ["auto", "always"])
def test_autocast_runs_a_recurrent_layer_in_float16(layer, execute):
    def call(model, x):
        with torch.autocast("cuda", BF16):
            return model(x)[0]

    model, counter = layer(32, 32, 2), on("a100", execute=execute, input_grads=True)
    report = counter(call, model, spec(8, 4, 32))
    in_half = counter(model.half(), spec(8, 4, 32, dtype="float16"))
    assert report.outputs[0].dtype == "float16"
    assert report.matmul_by_dtype == {"float16": in_half.matmul.total}


def test_compiled_code_gets_the_same_autocast():
    def call(x):
        with torch.autocast("cuda", BF16):
            return torch.cat([x, x.float()]).bfloat16().softmax(-1)

    report = on("a100", input_grads=True)(torch.compile(call), X)
    assert (report.outputs[0].dtype, report.notes) == ("float32", [])


@pytest.mark.parametrize(("is_cached", "casts"), [(True, 1), (False, 3)])
def test_autocast_casts_a_weight_once(is_cached, casts):
    def call(layer, x):
        with torch.autocast("cuda", BF16, cache_enabled=is_cached):
            return layer(layer(layer(x)))

    report = on("a100", input_grads=True)(call, nn.Linear(256, 256, bias=False), X)
    assert report.activation_bytes == 3 * 2 * N + casts * 2 * 256 * 256


def mlp(device="meta"):
    return nn.Sequential(*(nn.Linear(256, 256, bias=False, device=device) for _ in range(16)))


# Each has the weights, their gradients, its state, and whole temporaries of the foreach kernels.
@pytest.mark.parametrize(("name", "copies"), [("AdamW", 5), ("RMSprop", 4), ("Adagrad", 5)])
def test_optimizers_take_the_foreach_kernels(name, copies):
    def step(model, optimizer, x):
        model(x).sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()

    model = mlp()
    optimizer = getattr(torch.optim, name)(model.parameters())
    report = on("h100", step=True)(step, model, optimizer, spec(1, 256))
    assert report.peak_bytes / report.weight_bytes == pytest.approx(copies, rel=0.01)
    assert (report.host_syncs, report.host_bytes, report.retained_bytes) == (0, 0, 0)


@pytest.mark.parametrize(("fused", "syncs"), [(False, 1), (True, 0)])
def test_a_gradient_scaler_waits_unless_the_optimizer_is_fused(fused, syncs):
    def step(model, optimizer, x):
        scaler = torch.amp.GradScaler("cuda")
        scaler.scale(model(x).sum()).backward()
        scaler.step(optimizer)
        scaler.update()

    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    report = on("a100", step=True)(step, model, optimizer, spec(1, 256))
    assert report.host_syncs == syncs
    assert report.peak.by_kind["optimizer_state"] >= 2 * report.weight_bytes


@pytest.fixture
def precision():
    yield torch.set_float32_matmul_precision
    torch.set_float32_matmul_precision("highest")


def test_tf32_follows_the_flags(precision):
    model = nn.Sequential(nn.Conv1d(8, 8, 1, bias=False), nn.Linear(4, 4, bias=False))
    convolution, product = 2 * 8 * 8 * 4, 2 * 8 * 4 * 4

    def by_dtype(device):
        return on(device, backward=False)(model, spec(1, 8, 4)).matmul_by_dtype

    assert by_dtype("a100") == {"tf32": convolution, "float32": product}
    precision("high")
    assert by_dtype("a100") == {"tf32": convolution + product}
    assert by_dtype("cuda") == {"float32": convolution + product}
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert by_dtype("a100") == {"float32": convolution, "tf32": product}


def assign(x, index, value):
    x = x.clone()
    x[index] = value
    return x


WAITS = {
    "synchronize": lambda x: torch.cuda.synchronize(),
    "accelerator": lambda x: torch.accelerator.synchronize(),
    "stream": lambda x: torch.cuda.current_stream().synchronize(),
    "event": lambda x: torch.cuda.Event().synchronize(),
    "inverse": torch.linalg.inv,
    "cholesky": torch.linalg.cholesky,
    "svd": torch.linalg.svd,
    "to_host": lambda x: x.cpu(),
    "into_host": lambda x: torch.empty(4, 4).copy_(x),
    "from_host": lambda x: torch.ones(4).to(x.device),
    "literal": lambda x: torch.tensor([1.0], device="cuda"),
    "list_of_indices": lambda x: x[:, [0, 2]],
    "masked_assignment": lambda x: assign(x, x[0] > 0, x[0]),
    "constant": lambda x: torch.arange(4, device=x.device).sum().item(),
}
NO_WAITS = {
    "inverse_ex": torch.linalg.inv_ex,
    "non_blocking": lambda x: x.to("cpu", non_blocking=True),
    "pinned": lambda x: torch.ones(4).pin_memory().cuda(non_blocking=True),
    "empty_literal": lambda x: torch.tensor([], device="cuda"),
    "full": lambda x: torch.full((1,), 1.0, device="cuda"),
    "masked_fill": lambda x: assign(x, x > 0, 0.0),
    "number": lambda x: assign(x, 0, 1.0),
    "on_host": lambda x: torch.arange(4).sum().item(),
    "wait_stream": lambda x: torch.cuda.current_stream().wait_stream(torch.cuda.Stream()),
}


@pytest.mark.parametrize("name", WAITS | NO_WAITS)
def test_calls_that_wait_for_the_gpu(name):
    report = on("h100", backward=False)((WAITS | NO_WAITS)[name], torch.eye(4))
    assert report.host_syncs == (name in WAITS)


@pytest.mark.parametrize("pin_memory", [False, True])
def test_offloaded_activations_move_to_the_host(count, pin_memory):
    def step(model, x):
        with torch.autograd.graph.save_on_cpu(pin_memory):
            loss = model(x).sum()
        loss.backward()

    model, size = nn.Sequential(nn.Linear(256, 256), *(nn.Tanh() for _ in range(8))), 4 * N
    report = count.using(device="h100", step=True)(step, model, spec(64, 256))
    assert report.host_bytes == 9 * size  # These are the input and each result of tanh.
    assert report.activation_bytes <= size
    # Older versions wait for the copy to pinned memory too, but not for the copy back.
    assert report.host_syncs in ((0, 9) if pin_memory else (2 * 9,))


def test_work_on_the_host_launches_nothing():
    def call(x):
        return x.sin().cpu().cos().exp()

    report = on("h100", backward=False)(call, X)
    assert (report.launches, report.moved_bytes) == (1, 3 * 2 * N)
    assert (report.peak_bytes, report.forward) == (2 * 2 * N, 3 * N)


def test_a_tensor_without_a_device_that_meets_the_gpu_counts_there():
    report = on("h100", backward=False)(lambda x: x + torch.ones(64, 256, dtype=BF16), X)
    assert (report.peak_bytes, report.host_bytes) == (3 * 2 * N, 0)


def test_a_copy_on_a_side_stream_overlaps():
    def call(layer, x, stream):
        with torch.cuda.stream(stream and torch.cuda.Stream()):
            copy = x.to("cpu", non_blocking=True)
        return layer(x), copy

    layer, x = (
        nn.Linear(16384, 16384, device="meta", dtype=BF16),
        spec(8192, 16384, dtype="bfloat16"),
    )
    alone = on("h100", backward=False)(layer, x).seconds
    inline, aside = (
        on("h100", backward=False)(call, layer, x, one).seconds for one in (None, True)
    )
    assert inline - alone >= x.nbytes / pytest_flops.Device("h100").host_link
    assert aside < inline - (inline - alone) / 2


def test_a_tpu_is_refused():
    with pytest.raises(FlopsError, match="only for JAX"):
        on("tpu-v5e")(nn.Linear(4, 4), spec(1, 4))
