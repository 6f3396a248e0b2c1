"""Published times of single kernels on data centre GPUs."""

import csv
import math
import re

from pyarrow import parquet

from benchmarks.estimates.runs import Run, lot
from pytest_flops import Device
from pytest_flops.costs.formulas import FUSED
from pytest_flops.model.operation import (
    AttentionKernel,
    Collective,
    Kernel,
    Operation,
    Phase,
    Work,
)
from pytest_flops.model.spec import Spec
from pytest_flops.model.trace import OpCall

_PER_TABLE = 200  # This many rows are drawn by lot from each table.
_WEIGHT = 0.15  # A kernel that is timed alone runs cooler and faster than in a model.


def _runs(table, source, device, timed):
    """Make runs of (name, operation, milliseconds). The host's launch is not in these times."""
    for name, operation, milliseconds in sorted(timed, key=lambda row: lot(row[0]))[:_PER_TABLE]:
        parts = [([OpCall(operation(), None, Phase.FORWARD)], 1)]
        seconds = float(milliseconds) / 1e3
        yield Run(table, source, name, name, device, seconds, parts, weight=_WEIGHT, is_xla=True)


def _operation(kernel, shapes, dtype, work, result_dtype=None, **fields):
    *operands, result = shapes
    specs = *(Spec(shape, dtype) for shape in operands), Spec(result, result_dtype or dtype)
    moved = sum(spec.nbytes for spec in specs)
    return Operation("", specs[:-1], specs[-1:], work, None, dtype, moved, kernel=kernel, **fields)


def _product(batch, rows, columns, depth, dtype):
    shapes = (batch, rows, depth), (batch, columns, depth), (batch, rows, columns)
    work, result = Work(2 * batch * rows * columns * depth), dtype.replace("float8", "bfloat16")
    return lambda: _operation(Kernel.PRODUCT, shapes, dtype, work, result)


def _elementwise(kernel, arrays, shape, dtype, each=1, **details):
    work = Work(other=each * math.prod(shape))
    return lambda: _operation(kernel, [shape] * arrays, dtype, work, details=details)


def _attention(row, kernel):
    """A row is a causal prompt, or one new token after `step` others."""
    batch, heads, width = row["batch_size"], row["num_heads"], row["head_dim"]
    queries, keys = row["isl"], row["isl"] + row["step"]
    query, key = (batch, heads, queries, width), (batch, row["num_key_value_heads"], keys, width)
    fields = {
        "attention": AttentionKernel(kernel, 0.5 if queries > 1 else 1),
        "details": {"queries": queries, "keys": keys, "head_dim": width},
    }
    shapes, work = (query, key, key, query), Work(4 * batch * heads * queries * keys * width)
    return lambda: _operation(Kernel.ATTENTION, shapes, "bfloat16", work, **fields)


def _collective(kind, nbytes, ranks):
    return lambda: Operation("", collective=Collective(kind, nbytes, nbytes, ranks))


def aiconfigurator(location, cache):
    data = location / "aiconfigurator/aic-core/src/aiconfigurator_core/systems/data"
    source = "aiconfigurator's times of kernels and NCCL"
    for name in ("a100", "h100", "h200", "b200"):
        device, version = Device(name), "0.14.0" if name == "a100" else "0.24.0"

        def rows(pattern, name=name):
            return parquet.read_table(max((data / f"{name}_sxm").glob(pattern))).to_pylist()

        products = [
            (f"{dtype} {sizes}", _product(1, *sizes, dtype), row["latency"])
            for row in rows(f"gemm/vllm/{version}/gemm_perf.parquet")
            if (dtype := {"bfloat16": "bfloat16", "fp8": "float8"}.get(row["gemm_dtype"]))
            and max(sizes := (row["m"], row["n"], row["k"])) <= 16384
            and (dtype == "bfloat16" or min(sizes) >= 8192)  # Its float8 times include the cast.
        ]
        yield from _runs("single products", source, device, products)
        # The A100 ran FlashAttention 2. The others ran kernels of their own generation, which stand
        # in for cuDNN's.
        kernel = "flash" if name == "a100" else "cudnn"
        for stage in ("context", "generation"):
            attention = [
                (str(list(row.values())), _attention(row, kernel), row["latency"])
                for row in rows(f"attention/vllm/{version}/{stage}_attention_perf.parquet")
                if row["kv_cache_dtype"] == "bfloat16" and not row.get("window_size")
                if row["head_dim"] <= 128 and "triton" not in row["kernel_source"]
                # Smaller calls mostly time vLLM's own work on its cache.
                if (length := row["isl"] + row["step"]) >= 1024
                and length * row["batch_size"] * row["num_key_value_heads"] >= 1 << 17
                and (stage == "context" or row["batch_size"] * row["num_key_value_heads"] >= 256)
                and row["num_heads"] <= 8 * row["num_key_value_heads"]
            ]
            yield from _runs("single attention kernels", source, device, attention)
        collectives = [
            (f"{kind} {nbytes} {ranks}", _collective(kind, nbytes, ranks), row["latency"])
            for row in rows("comm/nccl/*/nccl_perf.parquet")
            for kind in [row["op_name"].replace("alltoall", "all_to_all")]
            for nbytes, ranks in [(2 * row["message_size"], row["num_gpus"])]
            if row["nccl_dtype"] == "half"
        ]
        yield from _runs("collectives within a node", source, device, collectives)


def transformer_sizing(location, cache):
    """These sweeps go through every size near a vocabulary's and a width's, aligned or not."""
    timed = []
    for path in sorted((location / "TransformerSizing/results").glob("vocab_[vh]_sweep.out")):
        for *sizes, seconds in re.findall(
            r"time for (\d+)x(\d+)x(\d+), b=1: (\S+)", path.read_text()
        ):
            rows, depth, columns = map(int, sizes)
            product = _product(1, rows, columns, depth, "float16")
            timed.append((str(sizes), product, 1e3 * float(seconds)))
    source = "TransformerSizing's times of products"
    return _runs("single products of unaligned sizes, A100", source, Device("a100"), timed)


def _csv(path):
    with path.open() as lines:
        return list(csv.DictReader(lines))


def vidur(location, cache):
    for name in ("a100", "h100"):
        products, sums = [], []
        for path in sorted((location / "vidur/data/profiling/compute" / name).glob("*/*/mlp.csv")):
            for row in _csv(path):
                tokens, width = int(row["num_tokens"]), int(row["n_embd"])
                hidden = int(row["n_expanded_embd"]) // int(row["num_tensor_parallel_workers"])
                product = _product(1, tokens, width, hidden, "float16")
                time = row["time_stats.mlp_down_proj.median"]
                products.append((f"{tokens} {width} {hidden}", product, time))
                addition = _elementwise(Kernel.POINTWISE, 3, (tokens, width), "float16")
                if not 1 << 18 < tokens * width < 1 << 25:  # Sizes between stay in the cache.
                    sums.append((f"{tokens} {width}", addition, row["time_stats.add.median"]))
        source = "Vidur's times of kernels"
        yield from _runs("single products", source, Device(name), products)
        yield from _runs("single kernels without products", source, Device(name), sums)


def neusight(location, cache):
    folder, source = (
        location / "NeuSight/scripts/asplos/data/dataset/test",
        "NeuSight's times of kernels",
    )
    devices = {
        "NVIDIA A100 80GB PCIe": Device("a100", bandwidth="1935 GB/s"),
        "NVIDIA H100 80GB HBM3": Device("h100"),
    }
    for kind, device in devices.items():
        products, others = [], []
        for file in ("linear", "bmm", "elem", "ln", "softmax"):
            for row in (row for row in _csv(folder / f"{file}.csv") if row["Device"] == kind):
                if "M" in row:
                    sizes = [int(row[key]) for key in "BMNK"]
                    if float(row["Latency"]) > 0.2:  # Shorter times are mostly the host's.
                        products.append((str(sizes), _product(*sizes, "float32"), row["Latency"]))
                    continue
                shape, op = (int(row["B"]), int(row["H"])), row["OPName"]
                if family := {"ln": "layer_norm", "softmax": "softmax"}.get(op):
                    details = {"family": family, "rows": shape[0]}
                    made = _elementwise(
                        Kernel.NORM, 2, shape, "float32", FUSED[family].forward, **details
                    )
                elif op in ("add", "mul", "relu", "tanh"):
                    made = _elementwise(
                        Kernel.POINTWISE, 2 + (op in ("add", "mul")), shape, "float32"
                    )
                else:
                    continue
                others.append((f"{op} {shape}", made, row["Latency"]))
        yield from _runs("single products", source, device, products)
        yield from _runs("single kernels without products", source, device, others)
