"""Counts of compiled models, beside what PyTorch's own compiler says of them.

The references run on the CPU. Inductor's traffic is what its scheduler reckons for the fused
kernels of both passes, so no C++ is compiled. The models are in float32 and have no dropout, where
a CPU and a GPU keep nearly the same tensors for attention.
"""

import copy
import statistics

import torch
import transformers as hf
from torch._inductor import compile_fx, config
from torch._inductor.debug import DebugContext
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import pytest_flops
from benchmarks.measure import peak_megabytes, seconds
from pytest_flops import count, spec
from tests.engines.torch.saved_by_partitioner import really_saved

on_gpu = count.using(device="h100")
SIZES = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = {**SIZES, "intermediate_size": 384, "vocab_size": 1000, "pad_token_id": 0}
GROUPED = {**TEXT, "num_key_value_heads": 4, "head_dim": 32}
IMAGES = {**SIZES, "intermediate_size": 384, "image_size": 64, "patch_size": 8}
STAGES = {"hidden_sizes": [32, 64], "depths": [1, 1]}
MODELS = {
    **dict.fromkeys(("gpt2", "gpt_neox"), (hf.AutoModelForCausalLM, TEXT)),
    **dict.fromkeys(("llama", "qwen3", "gemma"), (hf.AutoModelForCausalLM, GROUPED)),
    "bert": (hf.AutoModelForMaskedLM, TEXT),
    "vit": (hf.AutoModel, IMAGES),
    "convnext": (hf.AutoModel, {**STAGES, "num_stages": 2}),
    "resnet": (hf.AutoModel, {**STAGES, "embedding_size": 32}),
}
LLAMA_8B = {
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "use_cache": False,
}


class Scored(torch.nn.Module):
    """Returns one tensor, so that both sides differentiate the same outputs."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        if x.is_floating_point():
            return self.model(x).last_hidden_state
        return self.model(x, labels=x).loss


def cases():
    for name, (auto, sizes) in MODELS.items():
        torch._dynamo.reset()
        model = Scored(auto.from_config(hf.AutoConfig.for_model(name, use_cache=False, **sizes)))
        is_text = "vocab_size" in sizes
        x = torch.randint(1, 1000, (4, 128)) if is_text else torch.randn(8, 3, 64, 64)
        yield name, model.train(name == "resnet"), x


def inductors_traffic(model, x):
    totals = []

    def schedule(graph, inputs, is_inference=False, **options):
        planned = copy.deepcopy(graph)
        compile_fx.view_to_reshape(planned)
        with V.set_fake_mode(compile_fx.fake_tensor_prop(planned, inputs)):
            compile_fx.record_original_output_strides(planned)
            compile_fx._recursive_post_grad_passes(planned, is_inference=is_inference)
            lowering = GraphLowering(planned, inputs, shape_env=V.fake_mode.shape_env)
            with V.set_graph_handler(lowering), DebugContext():
                lowering.run(*inputs)
                lowering.init_wrapper_code()
                lowering._update_scheduler()
                totals.append(lowering.count_bytes()[0])
        return torch._functorch.aot_autograd.make_boxed_func(graph.forward)

    def backend(graph, inputs):
        return compile_fx.compile_fx(graph, inputs, inner_compile=schedule)

    # The count keeps the model's layouts, and the choice of vector instructions needs a compiler.
    changes = {"force_disable_caches": True, "layout_optimization": False, "cpp.vec_isa_ok": False}
    with config.patch(changes):
        output = torch.compile(model, backend=backend)(x)
        output.backward(torch.ones_like(output))
    return sum(totals)


def accuracy():
    rows, errors = [], {"activation_bytes": [], "moved_bytes": []}
    for name, model, x in cases():
        eager, report = on_gpu(model, x), on_gpu(torch.compile(model), x)
        assert not report.notes
        for quantity, reference in zip(errors, (really_saved, inductors_traffic), strict=True):
            right = reference(model, x)
            ratios = [getattr(one, quantity) / right for one in (report, eager)]
            errors[quantity].append(abs(ratios[0] - 1))
            rows.append([name, f"`{quantity}`", f"{right:,}", *(f"{one:.3f}" for one in ratios)])
    rows.sort(key=lambda row: row[1])
    for quantity, found in errors.items():
        summary = f"{statistics.median(found):.1%}, {max(found):.1%}"
        rows.append(["median and worst error", f"`{quantity}`", "", summary, ""])
    return rows


def sharded_llama(mesh, is_compiled, **sizes):
    with torch.device("meta"):
        model = hf.LlamaForCausalLM(hf.LlamaConfig(**sizes))
    for block in model.model.layers if is_compiled else ():
        block.compile(fullgraph=True)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    return model


def compiling_one_block():
    """Return the time that Dynamo and AOTAutograd take, without the run that follows."""
    torch._dynamo.reset()
    torch.set_default_dtype(torch.bfloat16)
    with FakeTensorMode():
        settings = hf.LlamaConfig(**LLAMA_8B, attn_implementation="sdpa")
        block = hf.models.llama.modeling_llama.LlamaDecoderLayer(settings, 0)
        x = torch.empty(1, 8192, 4096, requires_grad=True)
        angles = tuple(torch.empty(1, 8192, 128) for _ in range(2))
        block.compile(backend="aot_eager_decomp_partition", fullgraph=True)
        first, second = (seconds(lambda: block(x, position_embeddings=angles)) for _ in range(2))
    torch.set_default_dtype(torch.float32)
    return first - second


def llama_8b():
    """A tiny model pays for the lazy imports, and each time is the best of three."""
    tokens = spec(1, 8192, dtype="int64")

    def counting(is_compiled):
        model = sharded_llama(mesh, is_compiled, **LLAMA_8B)
        return seconds(lambda: on_gpu(model, tokens))

    with pytest_flops.fake_mesh(8) as mesh:
        on_gpu(sharded_llama(mesh, True, **GROUPED), spec(1, 8, dtype="int64"))
        turns = [(counting(True), counting(False), compiling_one_block()) for _ in range(3)]
    ours, eager, block = map(min, zip(*turns, strict=True))
    return [
        [
            "Llama 8B, 8,192 tokens, compiled blocks under FSDP2",
            f"{ours:.2f} s, {peak_megabytes():.0f} MB for the whole process",
            f"its eager count and one block's compilation: {eager:.2f} s + {block:.2f} s",
            f"{ours / (eager + block):.2f}x as long",
            "at most 1.5x, under 1 GB",
        ]
    ]
