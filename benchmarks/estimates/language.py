"""Published times of language models in PyTorch: llm-foundry, torchtitan and fms-fsdp."""

import collections
import functools

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils import checkpoint

from benchmarks.estimates.runs import Run, lot, markdown_rows
from pytest_flops import Device, count, fake_mesh, spec
from pytest_flops.model.trace import BackwardEnd, OpCall

# These are the width, the heads and the layers of the models in llm-foundry's yamls/pretrain.
MPT = {
    "125m": (768, 12, 12),
    "350m": (1024, 16, 24),
    "760m": (1536, 12, 24),
    "1b": (2048, 16, 24),
    "3b": (2560, 20, 32),
    "7b": (4096, 32, 32),
    "13b": (5120, 40, 40),
    "30b": (7168, 56, 48),
    "70b": (8192, 64, 80),
}
# These are the vocabulary, the heads of keys and the MLP's width. Both have 32 layers of 4096.
_LLAMA = {"llama2-7b": (32000, 32, 11008), "llama3-8b": (128256, 8, 14336)}
# Meta's H100s have slower memory than the usual ones, and more of it.
TITAN_H100 = Device("h100", memory="96 GiB", bandwidth="2400 GB/s")


def _attend(query, key, value):
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        heads = (x.transpose(1, 2) for x in (query, key, value))
        mixed = functional.scaled_dot_product_attention(*heads, is_causal=True)
    return mixed.transpose(1, 2).flatten(2)


class MptBlock(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads, self.norm = heads, nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        up, down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.mlp = nn.Sequential(nn.LayerNorm(width), up, nn.GELU(), down)

    def forward(self, x):
        x = x + self.out(
            _attend(*self.qkv(self.norm(x)).unflatten(2, (3, self.heads, -1)).unbind(2))
        )
        return x + self.mlp(x)


class RmsNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.empty(4096))

    def forward(self, x):
        wide = x.float()
        return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-5)).type_as(
            x
        ) * self.weight


class LlamaBlock(nn.Module):
    def __init__(self, key_heads, hidden):
        super().__init__()
        linear = functools.partial(nn.Linear, bias=False)
        self.norms = nn.ModuleList([RmsNorm(), RmsNorm()])
        self.qkv = nn.ModuleList(linear(4096, 128 * n) for n in (32, key_heads, key_heads))
        self.out, self.down = linear(4096, 4096), linear(hidden, 4096)
        self.gate, self.up = linear(4096, hidden), linear(4096, hidden)

    def forward(self, x, turns):
        def rotated(heads):
            pairs = torch.view_as_complex(heads.float().unflatten(-1, (-1, 2)))
            return torch.view_as_real(pairs * turns).flatten(3).type_as(heads)

        def repeated(heads):
            return heads[:, :, :, None].expand(-1, -1, -1, 32 // heads.shape[2], -1).flatten(2, 3)

        normed = self.norms[0](x)
        query, key, value = (layer(normed).unflatten(2, (-1, 128)) for layer in self.qkv)
        x = x + self.out(_attend(rotated(query), repeated(rotated(key)), repeated(value)))
        normed = self.norms[1](x)
        return x + self.down(functional.silu(self.gate(normed)) * self.up(normed))


class Checkpointed(nn.Module):
    def __init__(self, block, **settings):
        super().__init__()
        self.block, self.settings = block, settings

    def forward(self, *arguments):
        return checkpoint.checkpoint(self.block, *arguments, use_reentrant=False, **self.settings)


def _selective():
    """Torchtitan's policy saves the results of attention and of every other product."""
    seen = collections.Counter()

    def policy(context, op, *args, **kwargs):
        seen[context.is_recompute, op] += 1
        is_saved = "scaled_dot_product" in str(op) or (
            op == torch.ops.aten.mm.default and seen[context.is_recompute, op] % 2
        )
        policies = checkpoint.CheckpointPolicy
        return policies.MUST_SAVE if is_saved else policies.PREFER_RECOMPUTE

    return checkpoint.create_selective_checkpoint_contexts(policy)


class Decoder(nn.Module):
    def __init__(self, vocabulary, width, blocks, length, is_llama):
        super().__init__()
        self.embedding, self.blocks = nn.Embedding(vocabulary, width), nn.ModuleList(blocks)
        self.norm = RmsNorm() if is_llama else nn.LayerNorm(width)
        self.head = nn.Linear(width, vocabulary, bias=False)
        self.is_llama = is_llama
        if is_llama:
            self.register_buffer("turns", torch.empty(length, 1, 64, dtype=torch.complex64))
        else:
            self.positions = nn.Parameter(torch.empty(length, width))
            self.head.weight = self.embedding.weight

    def forward(self, tokens):
        x = self.embedding(tokens) if self.is_llama else self.embedding(tokens) + self.positions
        for block in self.blocks:
            x = block(x, self.turns) if self.is_llama else block(x)
        return self.head(self.norm(x))


def _train(model, loss, shape, device, mesh, reduce_dtype, reshard=True):
    policy = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype)
    for module in model.blocks:
        fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=reshard)
    fully_shard(model, mesh=mesh, mp_policy=policy)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)

    def step(model, tokens):
        loss(model(tokens).flatten(0, 1), tokens.flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()

    return count.using(device=device, method=step, step=True)(model, spec(shape, dtype="int64"))


def mpt(size, layers, length, batch, ranks, is_checkpointed, is_pure, reshard):
    width, heads, _ = MPT[size]
    with fake_mesh(ranks) as mesh:
        with torch.device("meta"):
            blocks = [MptBlock(width, heads) for _ in range(layers)]
            blocks = map(Checkpointed, blocks) if is_checkpointed else blocks
            model = Decoder(50368, width, blocks, length, is_llama=False)
        dtype = torch.bfloat16 if is_pure else torch.float32
        return _train(
            model, functional.cross_entropy, (batch, length), "a100", mesh, dtype, reshard
        )


def llama(name, length, ranks, shards, is_compiled, is_selective):
    vocabulary, *sizes = _LLAMA[name]

    def loss(logits, tokens):
        return functional.cross_entropy(logits.float(), tokens)

    torch.compiler.reset()
    with fake_mesh(replicas=ranks // shards, shards=shards) as mesh:
        with torch.device("meta"):
            blocks = [LlamaBlock(*sizes) for _ in range(32)]
            if is_selective:
                blocks = [Checkpointed(block, context_fn=_selective) for block in blocks]
            blocks = map(torch.compile, blocks) if is_compiled else blocks
            model = Decoder(vocabulary, 4096, blocks, length, is_llama=True)
        mesh = mesh["shards"] if shards == ranks else mesh
        dtype = torch.float32 if is_selective else torch.bfloat16
        return _train(model, loss, (2, length), TITAN_H100, mesh, dtype)


def _split(step):
    """Return the calls of the two passes, and those of the optimizer's step."""
    end = max(i for i, event in enumerate(step.events) if type(event) is BackwardEnd)
    return [
        [e for e in side if type(e) is OpCall] for side in (step.events[:end], step.events[end:])
    ]


def llm_foundry(location, cache):
    text = (location / "llm-foundry/scripts/train/benchmarking/README.md").read_text()
    devices = {"a100_80gb": "a100", "a100_40gb": "a100-40gb", "h100_80gb": "h100"}
    outdated = {f"attention.flash.{way}": f"outdated.{way}" for way in ("forward", "backward")}
    for row in markdown_rows(text):
        if row[0] not in MPT or "fp8" in row[14]:  # The float8 runs need Transformer Engine.
            continue
        if "a100" in row[3] and lot("".join(row)) % 2:  # Half of the A100's many runs are drawn.
            continue
        size, device = row[0], Device(devices[row[3]])
        length, ranks, batch, microbatches = (int(row[column]) for column in (1, 2, 7, 8))
        setting = (
            length,
            batch,
            ranks,
            row[17] == "True",
            row[15] == "PURE",
            row[16] == "FULL_SHARD",
        )
        # All layers are alike, so counts of two and of three layers give the time of any number.
        two, three = (cache.step(mpt, size, layers, *setting) for layers in (2, 3))
        if two and three:
            more = MPT[size][2] - 2
            parts = [
                (calls, weight * repeats)
                for step, weight in ((two, 1 - more), (three, more))
                for calls, repeats in zip(_split(step), (microbatches, 1), strict=True)
            ]
            yield Run(
                f"language-model training, {device.label[:4]}",
                "llm-foundry's training runs",
                f"mpt-{size}",
                f"mpt-{size} {length} x {batch} on {ranks} {device.name}",
                device,
                int(row[13]) / int(row[11]),
                parts,
                outdated=outdated,
            )


def titan_rows(location):
    """Yield the arguments of `llama`, the tokens per second and the reserved GiB of each run."""
    text = (location / "torchtitan/benchmarks/llama3_h100_202412_torchtitan.md").read_text()
    rows = [row for row in markdown_rows(text) if row[0] in ("FSDP", "FSDP + torch.compile")]
    for (technique, rate, gibibytes), ranks in zip(rows, (8, 8, 128, 128), strict=True):
        arguments = "llama3-8b", 8192, ranks, ranks, "compile" in technique, True
        yield arguments, int(rate.replace(",", "")), float(gibibytes)


def llamas(location, cache):
    rows = [("torchtitan", TITAN_H100, *row[:2]) for row in titan_rows(location)]
    text = (location / "fms-fsdp/README.md").read_text()
    *_, a100, h100 = next(row for row in markdown_rows(text) if row[0] == "7b")
    for device, network, ranks, rate in (("a100", 50, 128, a100), ("h100", 100, 96, h100)):
        arguments = "llama2-7b", 4096, ranks, 8, True, False
        rows.append(("fms-fsdp", Device(device, network=f"{network} Gb/s"), arguments, int(rate)))
    for source, device, arguments, rate in rows:
        if step := cache.step(llama, *arguments):
            table, name = f"language-model training, {device.label}", f"{arguments} {source}"
            seconds, parts = 2 * arguments[1] / rate, [(step.calls, 1)]
            yield Run(
                table,
                f"{source}'s Llama runs",
                arguments[0],
                name,
                device,
                seconds,
                parts,
                weight=2,
            )
