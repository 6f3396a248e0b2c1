"""Each tool first counts a tiny model, which pays for lazy imports, then the case's model once."""

import timeit

import torch
import transformers as hf
from fvcore.nn import FlopCountAnalysis
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker
from torch.distributed.fsdp import fully_shard
from torch.utils.flop_counter import FlopCounterMode

import pytest_flops
from benchmarks.measure import footprint, overhead, race, seconds
from pytest_flops import count, spec

LLAMA_70B = {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "num_hidden_layers": 80,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
}
TINY = {"hidden_size": 64, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 8}
LLAMA_405B = {
    "hidden_size": 16384,
    "intermediate_size": 53248,
    "num_attention_heads": 128,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
}


def ours(model, tokens):
    return seconds(lambda: count(model, spec(1, tokens, dtype="int64")))


def flop_counter_mode(model, tokens):
    def run():
        with FlopCounterMode(display=False):
            logits = model(torch.zeros(1, tokens, dtype=torch.long, device=model.device)).logits
            logits.backward(torch.ones_like(logits))

    return seconds(run)


def mem_tracker(tokens, **config):
    """Building the model on fake tensors is not timed."""

    def run():
        tracker = MemTracker()
        tracker.track_external(model)
        with tracker:
            logits = model(torch.zeros(1, tokens, dtype=torch.long)).logits
            logits.backward(torch.ones_like(logits))

    with FakeTensorMode():
        model = hf.LlamaForCausalLM(hf.LlamaConfig(**config))
        return seconds(run)


class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens):
        return self.model(tokens, use_cache=False).logits


def fvcore(model, tokens):
    analysis = FlopCountAnalysis(Logits(model), torch.zeros(1, tokens, dtype=torch.long))
    return seconds(analysis.unsupported_ops_warnings(False).uncalled_modules_warnings(False).total)


def llama(**config):
    with torch.device("meta"):
        return hf.LlamaForCausalLM(hf.LlamaConfig(**config))


def tiny_llama():
    return llama(**TINY)


def gpt2():
    tiny = hf.GPT2LMHeadModel(hf.GPT2Config(n_embd=24, n_layer=1))
    model = hf.GPT2LMHeadModel(hf.GPT2Config())
    _, taken = ours(tiny, 8), ours(model, 512)
    _, theirs = flop_counter_mode(tiny, 8), flop_counter_mode(model, 512)
    _, traced = fvcore(tiny, 8), fvcore(model, 512)
    case = "GPT-2 small, 512 tokens"
    return [
        race(case, taken, "FlopCounterMode, real tensors", theirs, 50),
        race(case, taken, "fvcore, forward alone", traced),
    ]


def llama_7b():
    """The best of five turns each, on new models: these runs are short enough for noise to show."""
    ours(tiny_llama(), 8), flop_counter_mode(tiny_llama(), 8)
    turns = [(ours(llama(), 2048), flop_counter_mode(llama(), 2048)) for _ in range(5)]
    taken, theirs = map(min, zip(*turns, strict=True))
    mem_tracker(8, **TINY)
    tracked = min(mem_tracker(2048) for _ in range(2))
    case = "Llama 7B, 2,048 tokens"
    return [
        race(case, taken, "FlopCounterMode, meta device", theirs, 5),
        race(case, taken, "MemTracker, fake tensors", tracked, 50),
    ]


def three_layers():
    """A count's fixed costs show here. Each tool's time is its best of a hundred turns."""

    def theirs():
        with FlopCounterMode(display=False):
            model(torch.zeros(8, 64)).sum().backward()

    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))
    turns = [
        [timeit.timeit(run, number=1) for run in (lambda: count(model, spec(8, 64)), theirs)]
        for _ in range(100)
    ]
    taken, peer = map(min, zip(*turns, strict=True))
    return [overhead("a model of three layers", taken, "FlopCounterMode, real tensors", peer, 2.5)]


class Recurrent(torch.nn.Linear):
    def forward(self, x, steps):
        for _ in range(steps):
            x = torch.tanh(x @ self.weight)
        return x


def python_loop():
    model = Recurrent(64, 64, bias=False)
    count(model, spec(8, 64), 2)
    case = "a Python loop of 100,000 steps, each a product and a tanh"
    return [footprint(case, lambda: count(model, spec(8, 64), 100_000))]


def llama_405b():
    _ = hf.LlamaForCausalLM  # imports it
    case = "Llama 405B, 131,072 tokens, built and counted"
    return [footprint(case, lambda: ours(llama(num_hidden_layers=126, **LLAMA_405B), 131072))]


def llama_70b_sharded():
    def build_and_count():
        model = llama(**LLAMA_70B)
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh)
        report = count(model, spec(1, 8192, dtype="int64"))
        assert report.params > 70e9
        assert report.collectives["reduce_scatter"] == 81

    _ = hf.LlamaForCausalLM  # imports it
    case = "Llama 70B, 8,192 tokens, FSDP2 on 256 ranks, built, sharded and counted"
    with pytest_flops.fake_mesh(256) as mesh:
        return [footprint(case, build_and_count)]
