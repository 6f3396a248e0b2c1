"""Hugging Face architectures from tiny configs, against a reference that really executes."""

import peft
import pytest
import torch
import transformers as hf

import pytest_flops
from pytest_flops import count, spec
from tests.engines.sizes import matmul
from tests.engines.torch.memory_reference import assert_bytes_agree
from tests.engines.torch.reference import assert_counted_exactly, executed_matmul

SIZES = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 48,
}
TEXT = {**SIZES, "vocab_size": 99, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
GROUPED = {**TEXT, "num_key_value_heads": 2, "head_dim": 8}
EXPERTS = {**GROUPED, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
VISION = {**SIZES, "image_size": 32, "patch_size": 8}
BART = {
    **{"vocab_size": 99, "d_model": 32, "pad_token_id": 0, "decoder_start_token_id": 1},
    **{
        f"{side}_{key}": value
        for side in ("encoder", "decoder")
        for key, value in {"layers": 2, "attention_heads": 4, "ffn_dim": 48}.items()
    },
}
T5 = {"vocab_size": 99, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
SPEECH = {
    **TEXT,
    **{"conv_dim": (8, 8), "conv_stride": (4, 2), "conv_kernel": (8, 3), "layerdrop": 0.0},
    **{"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2, "mask_time_prob": 0.0},
}
MAMBA = {"vocab_size": 99, "hidden_size": 32, "num_hidden_layers": 2, "state_size": 4}


def text():
    mask = torch.ones(2, 12, dtype=torch.long)
    mask[1, 9:] = 0
    return {"input_ids": torch.randint(3, 90, (2, 12)), "attention_mask": mask}


def translation():
    return {**text(), "decoder_input_ids": torch.randint(3, 90, (2, 7))}


def image():
    return {"pixel_values": torch.randn(2, 3, 32, 32)}


def audio():
    return {"input_values": torch.randn(2, 400), "attention_mask": torch.ones(2, 400).long()}


def spectrogram():
    return {"input_features": torch.randn(2, 8, 40), "decoder_input_ids": torch.ones(2, 5).long()}


def captioned():
    return {**text(), **image()}


def interleaved():
    inputs = captioned()
    inputs["input_ids"][:, :4] = 98
    return inputs


CAUSAL, SEQ2SEQ, BASE = "AutoModelForCausalLM", "AutoModelForSeq2SeqLM", "AutoModel"
ZOO = {
    **dict.fromkeys(("gpt2", "gpt_neox", "bloom", "falcon", "phi"), (CAUSAL, TEXT, text)),
    **dict.fromkeys(
        ("llama", "qwen2", "qwen3", "gemma", "gemma2", "olmo2", "phi3", "starcoder2"),
        (CAUSAL, GROUPED, text),
    ),
    "mistral": (CAUSAL, {**GROUPED, "sliding_window": 4}, text),
    "opt": (CAUSAL, {**TEXT, "ffn_dim": 48, "word_embed_proj_dim": 16}, text),
    "gptj": (CAUSAL, {**TEXT, "rotary_dim": 4}, text),
    **dict.fromkeys(
        ("bert", "roberta", "albert", "electra", "deberta-v2", "modernbert", "mpnet"),
        ("AutoModelForMaskedLM", TEXT, text),
    ),
    "fnet": (BASE, TEXT, lambda: {"input_ids": text()["input_ids"]}),
    "t5": (SEQ2SEQ, T5, translation),
    "bart": (SEQ2SEQ, BART, translation),
    "pegasus": (SEQ2SEQ, BART, translation),
    "mixtral": (CAUSAL, {**EXPERTS, "num_local_experts": 4}, text),
    "qwen3_moe": (CAUSAL, {**EXPERTS, "num_experts": 4}, text),
    "olmoe": (CAUSAL, {**EXPERTS, "num_experts": 4}, text),
    "gpt_oss": (CAUSAL, {**EXPERTS, "num_local_experts": 4}, text),
    "switch_transformers": (
        SEQ2SEQ,
        {
            **T5,
            "num_decoder_layers": 2,
            "num_experts": 4,
            "num_sparse_encoder_layers": 1,
            "num_sparse_decoder_layers": 1,
        },
        translation,
    ),
    "mamba": (CAUSAL, MAMBA, text),
    "mamba2": (
        CAUSAL,
        {**MAMBA, "num_heads": 4, "head_dim": 16, "n_groups": 1, "chunk_size": 8},
        text,
    ),
    **dict.fromkeys(("vit", "deit", "dinov2", "beit"), (BASE, VISION, image)),
    "swin": (
        BASE,
        {"image_size": 32, "embed_dim": 8, "depths": [2, 2], "num_heads": [2, 2], "window_size": 2},
        image,
    ),
    "convnext": (BASE, {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1]}, image),
    "resnet": (BASE, {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}, image),
    **dict.fromkeys(("wav2vec2", "hubert", "wavlm"), (BASE, SPEECH, audio)),
    "whisper": (BASE, {**BART, "num_mel_bins": 8, "max_source_positions": 20}, spectrogram),
    **{
        name: (BASE, {"text_config": TEXT, "vision_config": VISION}, captioned)
        for name in ("clip", "siglip")
    },
    "llava": (
        "AutoModelForImageTextToText",
        {
            "text_config": GROUPED,
            "vision_config": {**VISION, "patch_size": 16},
            "image_token_index": 98,
        },
        interleaved,
    ),
}
READS_ROUTING = {"switch_transformers"}


def build(name, **changes):
    auto, config, _ = ZOO[name]
    torch.manual_seed(0)
    return getattr(hf, auto).from_config(hf.AutoConfig.for_model(name, **{**config, **changes}))


@pytest.mark.parametrize("name", ZOO)
def test_architecture(name):
    model, inputs = build(name), ZOO[name][2]()
    report = count(model, **inputs)
    assert report.executed == (name in READS_ROUTING)
    assert_counted_exactly(report, model, **inputs)


@pytest.mark.parametrize("name", ZOO)
def test_bytes(name):
    # For dropout, and for fused attention with a learnt bias, a CPU keeps more than the
    # accelerator that we count for.
    changes = {"attn_implementation": "eager"} if name == "t5" else {}
    model, inputs = build(name, **changes).eval(), ZOO[name][2]()
    assert_bytes_agree(count(model, **inputs), model, **inputs)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant):
    model, inputs = build("llama", use_cache=False), text()
    plain = count(model, **inputs)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    report = count(model, **inputs)
    assert matmul(report) == executed_matmul(model, **inputs)
    assert report.matmul.recompute == report.matmul.backward - plain.matmul.backward > 0


def test_mixtrals_eager_experts_at_real_size():
    config = hf.MixtralConfig(num_hidden_layers=4, experts_implementation="eager")
    with torch.device("meta"):
        model = hf.MixtralForCausalLM(config)
    n, h = 512, config.hidden_size
    report = count.using(execute="sample")(model, spec(1, n, dtype="int64"))
    attention = 2 * n * h * (2 * h + 2 * h // 4) + 4 * n * n * h
    experts = 2 * n * h * (8 + 2 * 3 * config.intermediate_size)
    layers, head = 4 * (attention + experts), 2 * n * h * config.vocab_size
    assert matmul(report) == (layers + head, 2 * (layers + head))


@pytest.mark.parametrize("name", ["llama", "bert", "mixtral"])
def test_on_an_emulated_gpu(name):
    model, inputs = build(name), ZOO[name][2]()
    assert matmul(count.using(device="cuda")(model, **inputs)) == executed_matmul(model, **inputs)


@pytest.mark.filterwarnings("ignore:Dynamo detected a call to a `functools.lru_cache`")
def test_compiled_experts_on_a_named_gpu():
    model, inputs = build("mixtral", num_hidden_layers=1).bfloat16(), ZOO["mixtral"][2]()
    on_gpu = count.using(device="h100")
    eager, compiled = (on_gpu(one, **inputs) for one in (model, torch.compile(model)))
    torch._dynamo.reset()
    assert (compiled.notes, compiled.graph_breaks) == ([], 0)
    assert matmul(compiled) == matmul(eager)
    assert compiled.launches < eager.launches


def test_lora():
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"])
    model, inputs = peft.get_peft_model(build("llama"), config), text()
    report = count(model, **inputs)
    assert report.trainable_params == 2 * 2 * ((32 + 32) + (32 + 16))
    assert_counted_exactly(report, model, **inputs)


@pytest.mark.flops_budget(baseline=False, forward=291_648_307_200, metric="matmul")
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_gpt2_small(flops, device):
    with torch.device("meta"):
        model = hf.GPT2LMHeadModel(hf.GPT2Config())
    model.to_empty(device=device)
    tokens, mask = spec(1, 1024, dtype="int64"), spec(1, 1024, dtype="int64", fill=1)
    report = flops(model, tokens, attention_mask=mask)
    assert (matmul(report), report.executed) == ((291_648_307_200, 583_296_614_400), False)


def llama_flops(tokens, pairs):
    """Two layers of GROUPED's sizes and the head."""
    weights = 2 * (2 * 32 * 32 + 2 * 32 * 16 + 3 * 32 * 48) + 32 * 99
    return 2 * tokens * weights + 2 * 4 * pairs * 32


def prefill(model, prompt):
    cache = model(prompt, use_cache=True).past_key_values
    return (spec(1, 1, dtype="int64"),), {"past_key_values": cache}


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_decoding_step(device):
    import sympy

    counter = count.using(setup=prefill, dims={"context": 100}, backward=False)
    report = counter(build("llama").eval().to(device), spec(1, "context", dtype="int64"))
    assert (report.matmul.forward, report.executed) == (llama_flops(1, 101), False)
    assert report.matmul.formula() == sympy.expand(llama_flops(1, sympy.Symbol("context") + 1))
    assert report.order("context") == 1


def test_a_cache_argument_is_left_as_it_was():
    model = build("llama").eval()
    with torch.no_grad():
        cache = model(torch.ones(1, 9).long()).past_key_values
        with pytest.warns(UserWarning, match="past_key_values.*setup"):
            report = count(model, spec(1, 1, dtype="int64"), past_key_values=cache)
    assert (report.matmul.forward, cache.get_seq_length()) == (llama_flops(1, 10), 9)


def test_losing_a_sliding_window_shows():
    counter = count.using(attention="masked", dims={"seq": 16}, backward=False)
    windowed, full = (
        counter(build("mistral", sliding_window=window), spec(1, "seq", dtype="int64"))
        for window in (4, None)
    )
    assert windowed.matmul.forward == llama_flops(16, 16 * 4 - 6)
    assert full.matmul.forward == llama_flops(16, 16 * 17 // 2)
    assert (windowed.matmul.order("seq"), full.matmul.order("seq")) == (1, 2)


def test_watching_generate():
    model = build("llama").eval()
    with pytest_flops.count.watch(model) as watched:
        model.generate(
            torch.ones(1, 5).long(), min_new_tokens=3, max_new_tokens=3, logits_to_keep=0
        )
    expected = llama_flops(5, 25) + llama_flops(1, 6) + llama_flops(1, 7)
    assert (matmul(watched.report), watched.report.calls) == ((expected, None), 3)
