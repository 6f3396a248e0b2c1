"""PyTorch counts at 1 and 10 times a size. Each time is the best of three new models."""

import torch
from torch import nn

from benchmarks.measure import growth, peak_megabytes, seconds
from benchmarks.speed_torch import LLAMA_405B, llama
from pytest_flops import Cost, count, register_cost, spec

ROWS = spec(4, 8)


def compare(case, build, size, x=ROWS, **target):
    def best(size):
        models = [build(size) for _ in range(3)]
        return min(seconds(lambda model=model: count(model, x)) for model in models)

    small, large = best(size), best(10 * size)
    return [growth(f"{case}: {size:,} and {10 * size:,}", small, large, **target)]


def layers():
    def build(size):
        return llama(num_hidden_layers=size, **LLAMA_405B)

    return compare("layers of Llama 405B", build, 12, spec(1, 131072, dtype="int64"))


def custom_operators():
    @torch.library.custom_op("benchmarks::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    double.register_fake(torch.empty_like)
    double.register_autograd(lambda context, gradient: 2 * gradient)
    register_cost("benchmarks::double")(lambda x: Cost(other=x.size, backward=Cost(other=x.size)))

    class Doubled(nn.Linear):
        def forward(self, x):
            return double(super().forward(x))

    def build(size):
        return nn.Sequential(*(Doubled(8, 8) for _ in range(size)))

    return compare("modules that call a custom operator", build, 200)


def shared_modules():
    def build(size):
        shared = nn.Sequential(nn.Linear(8, 8), nn.ReLU())
        return nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), shared) for _ in range(size)))

    return compare("blocks that share a module", build, 200)


def held_data():
    def build(size):
        model = nn.Linear(8, 8)
        model.examples = [{"tokens": [number]} for number in range(size)]
        return model

    return compare("examples that a model only holds", build, 50_000, target="nearly no time")


class Masked(nn.Linear):
    """Builds a mask of 16 MB from real values in every call."""

    def forward(self, x):
        mask = torch.ones(2048, 2048).tril()
        return super().forward(x) * mask


def masks():
    def megabytes(size):
        count(nn.Sequential(*(Masked(2048, 2048, device="meta") for _ in range(size))), square)
        return peak_megabytes() - before

    square = spec(2048, 2048)
    count(nn.Linear(8, 8), ROWS)
    before = peak_megabytes()
    small, large = megabytes(16), megabytes(160)
    case = "layers that each build a 16 MB mask: 16 and 160"
    return [[case, f"{small:.0f} MB", f"{large:.0f} MB", "", "under 500 MB"]]
