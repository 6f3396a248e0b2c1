"""Under `fake_device`, code that is written for a GPU is imported and built as it is there."""

import copy
import subprocess
import sys
import textwrap
import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.cuda import is_available
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

from pytest_flops import Device, FlopsError, count, fake_device, fake_mesh, spec

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="these are for a CPU runner")
WIDE = 4096  # A square weight of this width is too large to be given values.
CUDA = torch.device("cuda", 0)


@pytest.fixture
def h100():
    with fake_device("h100", count=8):
        yield


def test_the_runtime_describes_the_device():
    with fake_device(Device("h100", memory="94 GiB"), count=8):
        assert (is_available(), torch.cuda.device_count()) == (True, 8)
        assert torch.cuda.get_device_capability() == (9, 0)
        assert torch.cuda.get_device_properties(0).total_memory == 94 << 30
        assert isinstance(torch.cuda.Stream(), torch.cuda.Stream)
        with fake_device("rtx4090"):
            assert "4090" in torch.cuda.get_device_name()
        assert "H100" in torch.cuda.get_device_name()
    assert not is_available()


def test_a_script_may_check_versions_and_log_its_memory(h100):
    assert dist.is_nccl_available()
    assert torch.cuda.nccl.version() >= (2, 10)
    assert torch.backends.cudnn.version() >= 90000
    assert "sm_90" in torch.cuda.get_arch_list()
    assert torch.cuda.memory_stats()["active_bytes.all.peak"] == 0
    assert torch.cuda.initial_seed() == torch.initial_seed()


@pytest.mark.parametrize("name", ["CUDAGraph", "graph_pool_handle", "make_graphed_callables"])
def test_capturing_a_cuda_graph_is_refused(h100, name):
    with pytest.raises(FlopsError, match="count the function that it captures"):
        getattr(torch.cuda, name)()


def test_small_tensors_keep_their_values_and_know_their_device(h100):
    host, made = torch.arange(4), torch.arange(4, device="cuda")
    on_gpu = made, made * 2, host.cuda(), made.new_zeros(2), torch.tensor([1], device="cuda")
    assert {one.device for one in (*on_gpu, copy.deepcopy(made))} == {CUDA}
    assert {one.device.type for one in (host, host + 1, made.cpu(), torch.tensor([1]))} == {"cpu"}
    assert (made * host.cuda()).tolist() == [0, 1, 4, 9]
    assert torch.empty(2, device="meta").device.type == "meta"


def by_moving():
    return nn.Linear(WIDE, WIDE).cuda()


def by_default():
    torch.set_default_device("cuda")
    return nn.Linear(WIDE, WIDE)


def in_a_block():
    with torch.device("cuda"):
        return nn.Linear(WIDE, WIDE)


def with_own_initializer():
    layer = nn.Linear(WIDE, WIDE, device="meta")
    layer.weight, layer.bias = nn.Parameter(torch.empty(WIDE, WIDE)), nn.Parameter(torch.ones(WIDE))
    layer.weight.data.normal_()
    return layer.cuda()


def from_meta():
    layer = nn.Linear(WIDE, WIDE, device="meta").to_empty(device="cuda")
    nn.init.trunc_normal_(layer.weight)
    return layer


@pytest.mark.parametrize(
    "build", [by_moving, by_default, in_a_block, with_own_initializer, from_meta]
)
def test_a_model_that_is_built_there_is_counted_for_it(h100, build):
    layer = build().bfloat16()
    assert (layer.weight.device, type(layer.weight)) == (CUDA, nn.Parameter)
    report = count(layer, torch.ones(2, WIDE, device="cuda", dtype=torch.bfloat16))
    assert (report.matmul.total, report.launches > 0) == (4 * 2 * WIDE**2, True)
    assert report.weight_bytes == 2 * WIDE * (WIDE + 1)


def test_tied_weights_stay_tied(h100):
    model = nn.Sequential(nn.Embedding(WIDE, WIDE), nn.Linear(WIDE, WIDE, bias=False))
    model[1].weight = model[0].weight
    assert count(model.to("cuda"), spec(2, dtype="int64")).params == WIDE**2


def test_missing_values_are_not_made_up_in_silence(h100):
    layer = by_moving()
    with pytest.warns(UserWarning, match="no values"):
        layer.weight.sum().item()
    with pytest.raises(FlopsError, match="execute='sample'"):
        count(lambda layer, x: layer(x).nonzero(), layer, spec(1, WIDE))


def test_a_step_is_watched_after_another_has_run(h100):
    layer, x = by_moving(), torch.ones(2, WIDE, device="cuda")
    optimizer = torch.optim.AdamW(layer.parameters())

    def step():
        with torch.autocast("cuda", torch.bfloat16):
            layer(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    with count.watch(layer) as watched:
        step()
    assert watched.report.matmul_by_dtype == {"bfloat16": 4 * 2 * WIDE**2}
    assert watched.report.peak.by_kind["optimizer_state"] >= 2 * 4 * WIDE**2


def test_what_is_made_before_a_count_works_inside_it(h100):
    wait, stream, cast = torch.cuda.synchronize, torch.cuda.Stream(), torch.autocast("cuda")

    @cast
    def call(layer, x):
        with torch.cuda.stream(stream):
            wait()
            return layer(x)

    report = count(call, by_moving(), spec(2, WIDE))
    assert (report.host_syncs, list(report.matmul_by_dtype)) == (1, ["float16"])


def test_weights_that_were_taken_off_the_gpu_are_on_the_host(h100):
    def call(model, x):
        return model[0](x) @ model[1].weight.to(x.device, non_blocking=True)

    model = nn.Sequential(by_moving(), by_moving().cpu())
    report = count.using(backward=False)(call, model, spec(2, WIDE))
    assert report.host_bytes == 4 * WIDE * (WIDE + 1)


def test_a_mesh_is_one_of_gpus(h100):
    with fake_mesh(8) as mesh:
        assert mesh.device_type == "cuda"
        layer = fully_shard(nn.Linear(WIDE, WIDE, bias=False, device="meta"), mesh=mesh)
        layer.to_empty(device="cuda").reset_parameters()
        assert layer.weight.device == CUDA
        assert count(layer, spec(2, WIDE)).weight_bytes == 4 * WIDE**2 // 8


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
def test_the_first_fsdp_counts_a_small_model_and_refuses_a_large_one(h100):
    with fake_mesh(8):
        small = FullyShardedDataParallel(nn.Linear(64, 64).cuda(), device_id=0)
        assert count(small, torch.ones(2, 64)).matmul.forward == 2 * 2 * 64 * 64
        with pytest.raises(FlopsError, match="needs real weights.* fully_shard"):
            FullyShardedDataParallel(nn.Linear(WIDE, WIDE).cuda(), device_id=0)


def test_context_parallelism_is_counted_in_both_passes(h100):
    experimental = pytest.importorskip("torch.distributed.tensor.experimental")

    def step(q, tokens):
        with experimental.context_parallel(mesh, buffers=[tokens], buffer_seq_dims=[1]):
            nn.functional.scaled_dot_product_attention(q, q, q, is_causal=True).sum().backward()

    q = torch.ones(1, 2, 128, 64, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    with fake_mesh(2) as mesh:
        report = count.using(step=True)(step, q, torch.ones(1, 256, device="cuda"))
    # A rank attends to its own keys, and to the half of the other's that the mask leaves it.
    forward = 4 * 2 * 128 * (128 + 64) * 64
    assert (report.matmul.forward, report.matmul.backward) == (forward, 2 * forward)


def test_compiled_code_runs_eagerly_between_counts(h100):
    model = torch.compile(nn.Sequential(nn.Linear(8, 8), nn.GELU()).cuda())
    assert model(torch.ones(2, 8, device="cuda")).device == CUDA
    assert count(model, spec(2, 8)).notes == []


def test_a_script_starts_its_own_ranks():
    with fake_device("a100", count=4):
        dist.init_process_group("nccl", device_id=CUDA)
        assert init_device_mesh("cuda", (2, 2)).size() == dist.get_world_size() == 4
        model = nn.parallel.DistributedDataParallel(by_moving(), device_ids=[0])
        assert count(model, spec(2, WIDE)).collective_bytes == 2 * 4 * WIDE * (WIDE + 1)
    assert not dist.is_initialized()


def test_other_threads_and_counts_for_no_device_see_no_gpu(h100):
    def call(x):
        with torch.autocast("cpu", torch.bfloat16):
            seen.append((is_available(), x.is_cuda, x.bfloat16().exp().dtype))
        return x

    seen, x = [], torch.ones(2, device="cuda")
    thread = threading.Thread(target=call, args=[x])
    thread.start()
    thread.join()
    count.using(device="cpu", backward=False)(call, x)
    call(x)
    assert seen == [(False, False, torch.bfloat16)] * 2 + [(True, True, torch.float32)]


def test_everything_is_put_back():
    owners = torch, torch.Tensor, torch.cuda, torch.cuda.Stream, torch.autocast, torch.version
    with fake_device("h100"):  # PyTorch patches itself when it is first used.
        count(by_moving(), spec(1, WIDE))
    before = [dict(vars(owner)) for owner in owners]
    with pytest.raises(ZeroDivisionError), fake_device("h100"), torch.autocast("cuda"):
        raise ZeroDivisionError(by_default())
    assert [dict(vars(owner)) for owner in owners] == before
    assert not torch.overrides.has_torch_function((torch.ones(1),))
    with torch.autocast("cpu"):
        assert torch.ones(2, dtype=torch.bfloat16).exp().dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"device": "h10"}, "h100"),
        ({"device": 0}, "a name such as"),
        ({"device": "h100", "count": 0}, "1 or more"),
        ({"device": "h100", "stand_ins": ["flash"]}, "flash_attn"),
    ],
)
def test_bad_arguments(arguments, said):
    with pytest.raises(FlopsError, match=said), fake_device(**arguments):
        pass
    assert not is_available()


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the memory that Linux reports")
def test_eight_billion_weights_are_built_in_under_a_gigabyte():
    script = """
        import pytest_flops
        with pytest_flops.fake_device("h100"):
            import torch
            from torch import nn
            assert torch.cuda.is_available()
            model = nn.Sequential(*(nn.Linear(8192, 8192) for _ in range(120))).cuda()
            optimizer = torch.optim.Adagrad(model.parameters())
            model(torch.ones(4096, 8192, device="cuda")).sum().backward()
            optimizer.step()
            pytest_flops.count(model[0], pytest_flops.spec(1, 8192))
        from pytest_flops.engines.torch.compat import has_cuda
        assert not has_cuda()
        print(next(line for line in open("/proc/self/status") if "VmHWM" in line).split()[1])
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    assert int(subprocess.run(command, capture_output=True, check=True).stdout) < 1_000_000
