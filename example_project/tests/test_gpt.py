import pytest
from models.gpt import GPT, Cache, Config

from pytest_flops import spec


@pytest.mark.flops_budget(forward="5G", params="10M", modules={"layers.*.attn": "250M"})
def test_training(flops):
    flops(GPT(Config()), spec(1, 256, dtype="int64"))


@pytest.mark.flops_budget(peak_bytes="512 MiB", depth=2)
def test_training_memory(flops):
    flops(GPT(Config(checkpointed=True)), spec(8, 512, dtype="int64"))


@pytest.mark.flops_budget(max_order={"seq": 1}, depth=0)
def test_a_window_keeps_long_texts_linear(flops):
    masked = flops.using(attention="masked", dims={"seq": 64}, backward=False)
    masked(GPT(Config(window=32)), spec(1, "seq", dtype="int64"))


def prefill(model, prompt):
    cache = Cache()
    model(prompt, cache)
    return (spec(1, 1, dtype="int64"), cache), {}


@pytest.mark.flops_budget(forward="30M", max_order={"context": 1}, depth=1)
def test_decoding_one_token(flops):
    step = flops.using(setup=prefill, dims={"context": 2048}, backward=False)
    step(GPT(Config()).eval(), spec(1, "context", dtype="int64"))
