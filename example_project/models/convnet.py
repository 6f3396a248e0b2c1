"""A PyTorch image classifier, whose attention pooling is a kernel that needs a GPU."""

import torch
from torch import Tensor, nn


class Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.depthwise = nn.Conv2d(channels, channels, 5, padding=2, groups=channels)
        self.norm = nn.BatchNorm2d(channels)
        self.expand = nn.Conv2d(channels, 4 * channels, 1)
        self.project = nn.Conv2d(4 * channels, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.project(self.expand(self.norm(self.depthwise(x))).relu())


class FusedPool(nn.Module):
    """Pools an image's positions by attending to them from a few learnt queries."""

    def __init__(self, channels: int, queries: int = 8) -> None:
        super().__init__()
        self.queries = nn.Parameter(torch.randn(queries, channels))

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.example_cuda.attention_pool(x, self.queries)


class ConvNet(nn.Module):
    def __init__(self, channels: int = 64, depth: int = 4, fused_pool: bool = False) -> None:
        super().__init__()
        self.stem = nn.Conv2d(3, channels, 4, stride=4)
        self.blocks = nn.Sequential(*(Residual(channels) for _ in range(depth)))
        self.pool = FusedPool(channels) if fused_pool else nn.AdaptiveAvgPool2d(1)
        self.head = nn.Linear(channels, 100)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.pool(self.blocks(self.stem(images))).flatten(1))
