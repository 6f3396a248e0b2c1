"""Each tool first counts a tiny model, which pays for lazy imports, then the case's model once."""

import torch
import transformers as hf
from fvcore.nn import FlopCountAnalysis
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.measure import footprint, race, seconds
from pytest_flops import count, spec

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
    return llama(hidden_size=64, intermediate_size=8, num_hidden_layers=1, vocab_size=8)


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
    return [race("Llama 7B, 2,048 tokens", taken, "FlopCounterMode, meta device", theirs, 5)]


def llama_405b():
    _ = hf.LlamaForCausalLM  # imports it
    case = "Llama 405B, 131,072 tokens, built and counted"
    return [footprint(case, lambda: ours(llama(num_hidden_layers=126, **LLAMA_405B), 131072))]


def ten_times_the_layers():
    ours(tiny_llama(), 8)
    few, many = (ours(llama(num_hidden_layers=n, **LLAMA_405B), 131072) for n in (12, 120))
    case, ratio = "405B's layers, 120 of them", f"{many / few:.1f}x as long"
    return [[case, f"{many:.2f} s", f"12 layers: {few:.2f} s", ratio, "about 10x at most"]]
