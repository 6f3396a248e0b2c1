"""Models under `torch.compile`, counted for a named device."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.utils.checkpoint import checkpoint

from pytest_flops import Cost, count, spec
from tests.engines.torch.saved_by_partitioner import really_saved

pytestmark = pytest.mark.filterwarnings("error:torch.compile could not be followed")
on_gpu = count.using(device="h100")
ROWS, WIDTH = 256, 32
X = spec(ROWS, WIDTH)
PRODUCT = 2 * ROWS * WIDTH * 4 * WIDTH


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    yield
    torch._dynamo.reset()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(F.relu(self.up(self.norm(x))).square())


def blocks(number=3, block=Block):
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), *(block() for _ in range(number)))


def figure(report, name):
    return report._tree.root.whole.get(name, 0)


def said(report):
    return " ".join(report.remarks)


def each_in_place(model):
    for block in model[1:]:
        block.compile(fullgraph=True)
    return model


def each_wrapped(model):
    return nn.Sequential(model[0], *map(torch.compile, model[1:]))


@pytest.mark.parametrize(
    ("compile_it", "graphs"), [(torch.compile, 1), (each_in_place, 2), (each_wrapped, 2)]
)
def test_every_module_keeps_its_row_and_its_flops(compile_it, graphs):
    eager, compiled = on_gpu(blocks(2), X), on_gpu(compile_it(blocks(2)), X)
    assert (figure(compiled, "compiled_graphs"), compiled.graph_breaks) == (graphs, 0)
    assert list(compiled) == list(eager)
    for path in eager:
        rows = [
            (r[path].forward, r[path].backward, r[path].calls, r[path].outputs)
            for r in (eager, compiled)
        ]
        assert rows[0] == rows[1]
    assert compiled["2.up"].matmul.total == 3 * PRODUCT
    # Each block's own products are real kernels in its own rows, in both passes.
    assert compiled["1.down"].launches >= 3
    assert compiled["2.down"].launches >= 3
    assert compiled.launches < eager.launches
    assert compiled.moved_bytes < eager.moved_bytes
    assert "recompiles" not in said(compiled)


def test_equal_blocks_are_compiled_once(monkeypatch):
    from torch._functorch import partitioners

    calls, partition = [], partitioners.min_cut_rematerialization_partition
    monkeypatch.setattr(
        partitioners,
        "min_cut_rematerialization_partition",
        lambda *args, **kwargs: calls.append(1) or partition(*args, **kwargs),
    )
    report = on_gpu(each_in_place(blocks(12)), X)
    assert (len(calls), figure(report, "compiled_graphs")) == (1, 12)
    assert report["12"].activation_bytes == report["5"].activation_bytes > 0


class SquashedHead(nn.Linear):
    def forward(self, x, labels):
        return F.cross_entropy(super().forward(x).float().mul(0.1).tanh().mul(10), labels)


def test_activations_are_what_the_partitioner_saves():
    head = SquashedHead(64, 4096, bias=False, dtype=torch.bfloat16)
    args = torch.ones(128, 64, dtype=torch.bfloat16), torch.zeros(128, dtype=torch.int64)
    compiled = on_gpu(torch.compile(head), *args).activation_bytes
    assert compiled == pytest.approx(really_saved(head, *args), rel=0.001)
    assert compiled < on_gpu(head, *args).activation_bytes / 3


def test_the_float32_gradient_of_a_cross_entropy_is_never_stored():
    head = SquashedHead(8, 8192, bias=False, dtype=torch.bfloat16)
    x, labels = spec(4096, 8, dtype="bfloat16"), spec(4096, dtype="int64")
    logits = 2 * 4096 * 8192  # Only the logits and their gradient are stored, in bfloat16.
    assert 2 * logits < on_gpu(torch.compile(head), x, labels).peak_bytes < 2.1 * logits


def test_a_memory_budget_trades_activations_for_redone_products():
    model, x = blocks(2), torch.ones(ROWS, WIDTH)
    with torch._functorch.config.patch(activation_memory_budget=0):
        report, saved = on_gpu(torch.compile(model), x), really_saved(model, x)
    assert report.activation_bytes == saved == x.nbytes
    assert report["2.up"].matmul.recompute == PRODUCT
    assert report.forward == on_gpu(model, x).forward


class Checkpointed(Block):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


def test_a_checkpoint_inside_compiled_code():
    report = on_gpu(torch.compile(blocks(2, Checkpointed), fullgraph=True), X)
    assert report["2.up"].matmul.recompute == PRODUCT
    assert report.activation_bytes == 3 * X.nbytes


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_compiled_blocks_inside_checkpoints(use_reentrant):
    def forward(model, x):
        x = model[0](x)
        for block in model[1:]:
            x = checkpoint(block, x, use_reentrant=use_reentrant)
        return x

    report = on_gpu(forward, each_in_place(blocks(2)), X)
    assert report["1.up"].matmul.recompute == report["2.down"].matmul.recompute == PRODUCT
    assert report.activation_bytes == 3 * X.nbytes
    assert (figure(report, "compiled_graphs"), report.notes) == (2, [])


def test_an_upcast_that_is_fused_away_costs_nothing():
    def plain(x):
        return F.silu(x) * x

    def careful(x):
        return (F.silu(x.float()) * x.float()).to(x.dtype)

    x = spec(1024, 1024, dtype="bfloat16")
    for function in (plain, careful):
        report = on_gpu.using(backward=False, framework="torch")(torch.compile(function), x)
        assert (report.launches, report.moved_bytes, report.peak_bytes) == (
            1,
            2 * x.nbytes,
            2 * x.nbytes,
        )


class WrittenForGpu(nn.Linear):
    def forward(self, x):
        assert x.is_cuda
        x = x + torch.arange(WIDTH, device="cuda") + torch.ones(WIDTH).to(x.device)
        with torch.autocast(x.device.type, torch.bfloat16):
            assert torch.is_autocast_enabled()
            return super().forward(x + torch.zeros(WIDTH).cuda())


def test_compiled_code_sees_the_gpu_and_its_autocast():
    report = on_gpu(torch.compile(WrittenForGpu(WIDTH, 4 * WIDTH), fullgraph=True), X)
    assert (report.matmul_by_dtype, report.notes) == ({"bfloat16": 2 * PRODUCT}, [])
    assert report.activation_bytes == X.nbytes // 2


@pytest.mark.parametrize(
    "is_right",
    [
        lambda x: torch.cuda.get_device_capability(x.device) == (9, 0),
        lambda x: torch.cuda.get_device_properties(x.device).multi_processor_count == 132,
        lambda x: torch.cuda.current_device() == 0,
        # Only a GPU has a histogram of integers, which mixtures of experts use to count tokens.
        lambda x: torch.histc(x.int(), bins=4, min=0, max=3).dtype == torch.int32,
    ],
)
def test_compiled_code_gets_the_gpus_answers_without_a_break(is_right):
    class Asking(nn.Linear):
        def forward(self, x):
            return super().forward(x) if is_right(x) else x * self.bias[0]

    report = on_gpu(torch.compile(Asking(WIDTH, 4 * WIDTH), fullgraph=True), X)
    assert (report.matmul.forward, figure(report, "compiled_graphs")) == (PRODUCT, 1)


def test_compiled_code_may_wait_for_the_gpu():
    class Waiting(nn.Linear):
        def forward(self, x):
            torch.cuda.synchronize()
            return super().forward(x)

    model = torch.compile(Waiting(WIDTH, 4 * WIDTH))
    report = on_gpu(lambda x: (model(x), model(x)), X)
    # A PyTorch that has no operator for the wait, such as 2.7, leaves it out of the graph.
    waits = 2 if hasattr(torch.ops.streams, "synchronize_device") else 0
    assert (report.matmul.forward, report.host_syncs, report.uncounted) == (2 * PRODUCT, waits, [])
    assert "recompiles" not in said(report)


def test_a_pointwise_scan_that_only_a_gpu_can_run_is_no_break():
    from torch._higher_order_ops import associative_scan

    class Scanning(nn.Linear):
        def forward(self, x):
            return associative_scan(lambda a, b: a + b, super().forward(x), 0)

    compiled = torch.compile(Scanning(WIDTH, 4 * WIDTH), fullgraph=True)
    report = on_gpu.using(backward=False)(compiled, X)
    assert (report.matmul.forward, report.uncounted, report.notes) == (PRODUCT, [], [])


def test_autocast_around_compiled_blocks():
    def forward(model, x):
        with torch.autocast("cuda", torch.bfloat16):
            return model(x)

    mixed = on_gpu(forward, each_in_place(blocks(2)), X)
    assert mixed["2.down"].activation_bytes == (ROWS + WIDTH) * 4 * WIDTH * 2
    assert figure(mixed, "compiled_graphs") == 2


@pytest.mark.parametrize(("dim", "passes"), [(0, 3), (1, 2)])
def test_a_square_matrix_is_read_twice_only_if_its_columns_are_reduced(dim, passes):
    x = spec(512, 512)
    centred = torch.compile(lambda x: x - x.sum(dim, keepdim=True))
    report = on_gpu.using(backward=False, framework="torch")(centred, x)
    assert report.launches == passes - 1
    assert report.moved_bytes == pytest.approx(passes * x.nbytes, rel=0.01)


def test_a_cache_is_updated_in_place():
    class Cached(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("cache", torch.zeros(4096, WIDTH))

        def forward(self, position, value):
            self.cache[position] = value * 2
            return value + 1

    model = Cached()
    report = on_gpu.using(backward=False)(torch.compile(model), torch.tensor([3]), spec(1, WIDTH))
    assert report.moved_bytes < model.cache.nbytes / 100
    assert report.peak_bytes < 1.01 * model.cache.nbytes


@pytest.mark.parametrize("foreach", [False, True])
def test_a_compiled_optimizer_reads_and_writes_its_state_once(foreach):
    model = nn.Linear(512, 512, bias=False)
    optimizer = torch.optim.Adam(model.parameters(), foreach=foreach)

    def step(model, optimizer, x, wrap=lambda update: update):
        model(x).sum().backward()
        wrap(lambda: optimizer.step())()

    counter = on_gpu.using(step=True)
    eager = counter(step, model, optimizer, spec(1, 512))
    compiled = counter(step, model, optimizer, spec(1, 512), torch.compile)
    assert (compiled.total, compiled.notes) == (eager.total, [])
    assert compiled.moved_bytes < eager.moved_bytes / 1.5
    assert not optimizer.state


class Talkative(Block):
    def forward(self, x):
        x = self.norm(x)
        print("shape", x.shape)
        return super().forward(x)


def breaks_in(report):
    records = (
        (node.path, record) for node in report._tree.nodes.values() for record, _ in node.records
    )
    return [(path, one.source, one.reason) for path, one in records if one.is_graph_break]


def test_a_graph_break_counts_once_and_has_its_line_and_reason():
    report = on_gpu(torch.compile(blocks(2, Talkative)), X)
    [(path, source, reason)] = breaks_in(report)
    assert (report.graph_breaks, path) == (1, "1")
    assert source.startswith(f"{__file__}:")
    assert source.endswith('print("shape", x.shape)')
    assert "print" in reason
    assert report["2.up"].matmul.total == 3 * PRODUCT


def test_a_branch_on_a_value_in_a_loop_is_a_break():
    def clipped(x):
        for _ in range(2):
            if x.sum() > 0:
                x = x * 2
        return x

    report = on_gpu.using(backward=False)(torch.compile(clipped), torch.ones(4))
    assert [source.rpartition(": ")[2] for _, source, _ in breaks_in(report)] == ["if x.sum() > 0:"]
    assert report.host_syncs == 2


def test_a_break_under_fullgraph_is_the_users_error():
    with pytest.raises(torch._dynamo.exc.Unsupported, match="print"):
        on_gpu(torch.compile(Talkative(), fullgraph=True), X)


def test_a_recompilation_is_reported():
    def twice(model, x):
        return model(x).sum() + model(x[:8]).sum()

    report = on_gpu(twice, torch.compile(Block()), X)
    assert "recompiles forward" in said(report)
    assert f"has shape [{ROWS}, {WIDTH}]" in said(report)
    assert report["up"].matmul.forward == PRODUCT + PRODUCT * 8 // ROWS


def test_a_real_and_a_weightless_argument_are_no_recompilation():
    model = nn.Sequential(*(torch.compile(Block()) for _ in range(2)))
    assert "recompiles" not in said(on_gpu.using(backward=False)(model, X))


def test_a_declared_cost_holds_in_compiled_code():
    costs = {nn.LayerNorm: lambda module, x: Cost(matmul=7, backward=Cost(matmul=3))}
    report = on_gpu.using(costs=costs)(torch.compile(Block(), fullgraph=True), X)
    assert (report["norm"].matmul.total, report.graph_breaks, report.notes) == (10, 0, [])
    assert "declared cost" in said(report)


def test_a_function_compiles_a_module_that_only_it_knows():
    with torch.device("meta"):
        block = Block()
    report = on_gpu.using(framework="torch")(lambda x: torch.compile(block)(x), X)
    assert (report.matmul.forward, figure(report, "compiled_graphs")) == (2 * PRODUCT, 1)
    assert report.params == sum(weight.numel() for weight in block.parameters())


def test_a_builtin_layer_that_is_compiled_within_the_count():
    report = on_gpu(lambda layer, x: torch.compile(layer)(x), nn.Linear(WIDTH, WIDTH), X)
    assert figure(report, "compiled_graphs") == 1


def test_the_eager_backend_fuses_nothing():
    eager, traced = on_gpu(Block(), X), on_gpu(torch.compile(Block(), backend="eager"), X)
    assert (traced.moved_bytes, traced.activation_bytes) == (
        eager.moved_bytes,
        eager.activation_bytes,
    )
    assert figure(traced, "compiled_graphs") == 1


def test_counting_eagerly_is_said():
    model = torch.compile(Block())
    with count.watch(model) as watched:
        model(torch.ones(2, WIDTH))
    for report in (count(model, X), count.using(device="cuda")(model, X), watched.report):
        assert "counted as if it ran eagerly" in said(report)
    assert "compile" not in said(count(Block(), X))


def test_compilation_that_the_user_has_turned_off_is_not_followed():
    with torch.compiler.set_stance("force_eager"):
        assert figure(on_gpu(torch.compile(Block()), X), "compiled_graphs") == 0


def test_a_failure_of_the_compiler_is_a_note(monkeypatch):
    def fail(*args, **kwargs):
        raise RuntimeError("no cut")

    monkeypatch.setattr("torch._functorch.partitioners.min_cut_rematerialization_partition", fail)
    with torch._dynamo.config.patch(suppress_errors=True), pytest.warns(match="no cut"):
        report = on_gpu(torch.compile(Block()), X)
    assert "figures of the eager model" in report.notes[0]
    assert report.moved_bytes == on_gpu(Block(), X).moved_bytes


def test_the_users_compiled_code_is_neither_used_nor_spoilt():
    backend = CompileCounter()
    model, x = torch.compile(blocks(1, Talkative), backend=backend), torch.ones(ROWS, WIDTH)
    before = on_gpu(model, x)
    assert backend.frame_count == 0
    expected = model(x)
    frames, counters = backend.frame_count, copy.deepcopy(torch._dynamo.utils.counters)
    assert frames > 0
    with torch._dynamo.config.patch(recompile_limit=1):
        after = on_gpu(model, x)
    on_gpu(model, x[:8])
    assert (after.moved_bytes, after.graph_breaks) == (before.moved_bytes, 1)
    assert torch._dynamo.utils.counters == counters
    assert torch.equal(model(x), expected)
    assert backend.frame_count == frames


def test_a_count_leaves_the_tracer_no_kernel_of_its_own():
    model, x = nn.Conv1d(2, 2, 1), torch.ones(1, 2, 3)
    on_gpu(torch.compile(model), x)
    torch.compile(model, backend="aot_eager")(x).sum().backward()
    assert torch.equal(model.weight.grad, torch.full((2, 2, 1), 3.0))


@pytest.mark.parametrize(
    ("dtype", "kernel"), [("float16", "flash"), ("float32", "efficient"), ("float64", "math")]
)
def test_attention_keeps_the_kernel_that_the_gpu_picks(dtype, kernel):
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x, is_causal=True)

    counter, x = count.using(device="a100", input_grads=True), spec(1, 2, 512, 64, dtype=dtype)
    eager, compiled = (
        counter.using(framework="torch")(f, x) for f in (attend, torch.compile(attend))
    )
    assert (compiled.attention_kernels, compiled.total) == ({kernel: 1}, eager.total)
    assert (compiled.activation_bytes > 2 * 512 * 512 * 4) == (kernel == "math")


def test_a_count_that_executes_follows_attention_too():
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x).sin()

    counter, x = on_gpu.using(input_grads=True), torch.ones(1, 2, 64, 64, dtype=torch.float16)
    shapes, values = (
        counter.using(execute=how)(torch.compile(attend), x) for how in ("auto", "always")
    )
    assert (values.moved_bytes, values.attention_kernels) == (
        shapes.moved_bytes,
        shapes.attention_kernels,
    )


def test_a_compiled_loss_is_fused_and_is_no_part_of_the_model():
    def loss(logits):
        return logits.float().logsumexp(-1).mean()

    head, x = nn.Linear(8, 4096, dtype=torch.bfloat16), spec(4096, 8, dtype="bfloat16")
    eager, compiled = (on_gpu.using(loss=one)(head, x) for one in (loss, torch.compile(loss)))
    assert (compiled.total, compiled.activation_bytes) == (eager.total, x.nbytes)
    logits = 2 * 4096 * 4096  # The logits and their gradient are all that is stored.
    assert 2 * logits < compiled.peak_bytes < 2.1 * logits < eager.peak_bytes


def test_flex_attention_is_one_kernel_in_each_pass():
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    mask = create_block_mask(lambda b, h, q, k: q >= k, None, None, 512, 512, device="cpu")
    slopes = torch.ones(2)

    def attend(x):
        return flex_attention(x, x, x, lambda s, b, h, q, k: s + slopes[h], block_mask=mask)

    counter, x = on_gpu.using(input_grads=True, framework="torch"), spec(1, 2, 512, 64)
    eager, compiled = counter(attend, x), counter(torch.compile(attend, fullgraph=True), x)
    assert (compiled.total, compiled.notes) == (eager.total, [])
    assert compiled.activation_bytes < 2.1 * x.nbytes
    assert compiled.peak_bytes < 8 * x.nbytes
    assert compiled.attention_kernels == {"flash": 1}
    assert figure(eager, "compiled_graphs") == 0
