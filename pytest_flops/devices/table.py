"""The table of known accelerators."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

_GIB, _GB, _TERA = 1 << 30, 10**9, 10**12


@dataclass(frozen=True)
class Hardware:
    """The figures of one accelerator. Rates are per second, and those of links per direction."""

    name: str
    label: str  # Messages call the device by this.
    platform: Literal["cuda", "tpu"]
    kind: str  # The framework's runtime reports this as the device's name.
    memory: int
    bandwidth: int
    flops: Mapping[str, int] = field(hash=False)  # These are the peak rates of products, by dtype.
    link: int  # This is the rate to another device of the same node.
    network: int  # This is the rate to a device of another node.
    host_link: int
    node_size: int = 8
    capability: tuple[int, int] = (0, 0)  # This is CUDA's compute capability.
    multiprocessors: int = 0


def _rates(**teraflops: float) -> dict[str, int]:
    return {dtype: round(rate * _TERA) for dtype, rate in teraflops.items()}


def _gpu(
    name: str,
    label: str,
    kind: str,
    gibibytes: int,
    rates: tuple[int, int, int, int],
    flops: dict[str, int],
    capability: tuple[int, int],
    multiprocessors: int,
) -> Hardware:
    bandwidth, link, network, host = (rate * _GB for rate in rates)
    figures = gibibytes * _GIB, bandwidth, flops, link, network, host
    return Hardware(name, label, "cuda", kind, *figures, 8, capability, multiprocessors)


def _tpu(name: str, kind: str, gibibytes: int, bandwidth: int, link: int, peak: float) -> Hardware:
    flops, label = _rates(bfloat16=peak), f"TPU {name.removeprefix('tpu-')}"
    rates = link * _GB, 6 * _GB, 16 * _GB
    return Hardware(name, label, "tpu", kind, gibibytes * _GIB, bandwidth * _GB, flops, *rates, 256)


_A100 = _rates(float32=19.5, tf32=156, bfloat16=312, float16=312)
_H100 = _rates(float32=67, tf32=495, bfloat16=989, float16=989, float8=1979)
_B200 = _rates(float32=75, tf32=1100, bfloat16=2250, float16=2250, float8=4500)
_3090 = _rates(float32=35.6, tf32=35.6, bfloat16=71, float16=71)
_4090 = _rates(float32=82.6, tf32=82.6, bfloat16=165.2, float16=165.2, float8=330.3)
_5090 = _rates(float32=104.8, tf32=104.8, bfloat16=209.5, float16=209.5, float8=419)
TABLE = {
    row.name: row
    for row in (
        _gpu("a100", "A100", "NVIDIA A100-SXM4-80GB", 80, (2039, 300, 25, 32), _A100, (8, 0), 108),
        _gpu(
            "a100-40gb",
            "A100 40 GB",
            "NVIDIA A100-SXM4-40GB",
            40,
            (1555, 300, 25, 32),
            _A100,
            (8, 0),
            108,
        ),
        _gpu("h100", "H100", "NVIDIA H100 80GB HBM3", 80, (3350, 450, 50, 64), _H100, (9, 0), 132),
        _gpu("h200", "H200", "NVIDIA H200", 140, (4800, 450, 50, 64), _H100, (9, 0), 132),
        _gpu("b200", "B200", "NVIDIA B200", 179, (8000, 900, 50, 64), _B200, (10, 0), 148),
        _gpu(
            "rtx3090",
            "RTX 3090",
            "NVIDIA GeForce RTX 3090",
            24,
            (936, 32, 12, 32),
            _3090,
            (8, 6),
            82,
        ),
        _gpu(
            "rtx4090",
            "RTX 4090",
            "NVIDIA GeForce RTX 4090",
            24,
            (1008, 32, 12, 32),
            _4090,
            (8, 9),
            128,
        ),
        _gpu(
            "rtx5090",
            "RTX 5090",
            "NVIDIA GeForce RTX 5090",
            32,
            (1792, 64, 12, 64),
            _5090,
            (12, 0),
            170,
        ),
        _tpu("tpu-v5e", "TPU v5 lite", 16, 819, 90, 197),
        _tpu("tpu-v5p", "TPU v5", 95, 2765, 180, 459),
        _tpu("tpu-v6e", "TPU v6 lite", 32, 1640, 180, 918),
    )
}
