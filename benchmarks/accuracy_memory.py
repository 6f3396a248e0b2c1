"""Each tool's bytes as a multiple of the closed form for what a GPU's kernels hold.

MemTracker runs on fake CPU tensors. Its activations are what it finds alive, beyond the weights,
once the forward pass has ended and the input and the output have been let go.
"""

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker
from torch.utils.checkpoint import checkpoint

from benchmarks.accuracy import cell
from pytest_flops import count, spec

CPU = torch.device("cpu")


def mlp(middle=nn.GELU):
    return nn.Sequential(nn.Linear(64, 256), middle(), nn.Linear(256, 64))


class Autocast(nn.Sequential):
    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            return super().forward(x)


class Checkpointed(nn.Sequential):
    def forward(self, x):
        for layer in self:
            x = checkpoint(layer, x, use_reentrant=False)
        return x


class Attention(nn.Linear):
    def __init__(self, dropout):
        super().__init__(64, 192)
        self.dropout = dropout

    def forward(self, x):
        q, k, v = super().forward(x).unflatten(2, (3, 4, 16)).permute(2, 0, 3, 1, 4)
        return nn.functional.scaled_dot_product_attention(q, k, v, dropout_p=self.dropout)


class Inference(nn.Sequential):
    """Under no_grad and not frozen, since MemTracker raises on frozen weights."""

    def __init__(self):
        super().__init__(*(nn.Linear(48, 48, bias=False) for _ in range(6)))

    @torch.no_grad()
    def forward(self, x):
        return super().forward(x)


def mem_tracker(build, shape):
    with FakeTensorMode():
        model, tracker = build(), MemTracker()
        tracker.track_external(model)
        weights = tracker.get_tracker_snapshot()[CPU]["Total"]
        with tracker:
            loss = model(torch.empty(shape)).sum()
            alive = tracker.get_tracker_snapshot()[CPU]["Total"] - loss.element_size()
    return {
        "weight_bytes": weights,
        "activation_bytes": alive - weights,
        "peak_bytes": tracker.get_tracker_snapshot("peak")[CPU]["Total"],
    }


def memory():
    rows, tokens, saved = (32, 64), (1, 128, 64), "activation_bytes"
    # The input, then q, k and v, the output, and one number for each query of each head.
    attention = 4 * 128 * (64 + 192 + 64 + 4)
    cases = [
        ("MLP", mlp, rows, "weight_bytes", 4 * (2 * 64 * 256 + 256 + 64)),
        ("MLP", mlp, rows, saved, 4 * 32 * (64 + 256 + 256)),
        ("MLP with ReLU", lambda: mlp(nn.ReLU), rows, saved, 4 * 32 * (64 + 256)),
        ("MLP with dropout", lambda: mlp(nn.Dropout), rows, saved, 32 * (4 * 64 + 5 * 256)),
        ("MLP under autocast", lambda: Autocast(mlp()), rows, saved, 2 * (32 * 576 + 256 * 64)),
        (
            "four checkpointed MLPs",
            lambda: Checkpointed(*(mlp() for _ in range(4))),
            rows,
            saved,
            4 * 4 * 32 * 64,
        ),
        ("fused attention", lambda: Attention(0.0), tokens, saved, attention),
        ("fused attention with dropout", lambda: Attention(0.1), tokens, saved, attention),
        ("six layers, no gradients", Inference, (1000, 48), "peak_bytes", 4 * 48 * (6 * 48 + 3000)),
    ]
    table = []
    for case, build, shape, quantity, right in cases:
        report = count.using(backward=build is not Inference)(build(), spec(*shape))
        ours = getattr(report, quantity)
        theirs = mem_tracker(build, shape)[quantity]
        table.append([case, f"`{quantity}`", f"{right:,}", cell(ours, right), cell(theirs, right)])
    return table
