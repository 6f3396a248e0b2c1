"""The table of known accelerators, with the source of each figure."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from pytest_flops.devices.calibration import Calibration, calibration_of

_GIB, _GB, _MHZ = 1 << 30, 10**9, 10**6


@dataclass(frozen=True)
class Hardware:
    """The figures of one accelerator. Rates are per second, and those of links per direction."""

    name: str
    label: str  # Messages call the device by this.
    platform: Literal["cuda", "tpu"]
    kind: str  # The framework's runtime reports this as the device's name.
    memory: int
    driver_bytes: int  # The driver and the runtime keep this much of the memory for themselves.
    bandwidth: int
    flops: Mapping[str, int] = field(hash=False)  # These are the peak rates of products, by dtype.
    link: int  # This is the rate to another device of the same node, or of the same TPU slice.
    network: int  # This is the rate to a device of another node.
    host_link: int
    node_size: int = 8
    capability: tuple[int, int] = (0, 0)  # This is CUDA's compute capability.
    multiprocessors: int = 0
    clock: int = 0  # This is a GPU's boost clock.
    tile: int = 64  # A product is computed in tiles of this width.

    @property
    def calibration(self) -> Calibration | None:
        """These constants were fitted to measurements of the device, if there are any."""
        return calibration_of(self.name)

    @property
    def fitted_on(self) -> str | None:
        """The estimate of time rests on these measurements. Without any, there is no estimate."""
        return self.calibration.fitted_on if self.calibration else None


def _rates(half: float, **teraflops: float) -> dict[str, int]:
    teraflops |= {"bfloat16": half, "float16": half}
    return {dtype: round(rate * 1e12) for dtype, rate in teraflops.items()}


def _driver(hidden: float) -> int:
    """Add what CUDA's context and libraries take to the GiB that the driver hides from a process.

    The hidden part is read off the "total capacity" in PyTorch's out-of-memory errors. The rest,
    which includes cuDNN's workspace, was fitted to the batches in timm's training table.
    """
    return round((hidden + 1.5) * _GIB)


# The rates of products are NVIDIA's, without sparsity and with float32 accumulation. For the data
# centre GPUs, they and the clocks are as tabulated in compute/accelerator/README.md of
# stas00/ml-engineering. Bandwidths and links are those of systems/*_sxm.yaml in
# ai-dynamo/aiconfigurator. Float64 rates, and the A100 40 GB's bandwidth, are from nvidia/GPU.md in
# lamonoai/gpumap.
_A100 = Hardware(
    name="a100",
    label="A100",
    platform="cuda",
    kind="NVIDIA A100-SXM4-80GB",
    memory=80 * _GIB,
    driver_bytes=_driver(0.75),
    bandwidth=2039 * _GB,
    flops=_rates(312, float64=19.5, float32=19.5, tf32=156, int8=624),
    link=300 * _GB,
    network=25 * _GB,
    host_link=32 * _GB,
    capability=(8, 0),
    multiprocessors=108,
    clock=1410 * _MHZ,
)
_A100_40GB = replace(
    _A100,
    name="a100-40gb",
    label="A100 40 GB",
    kind="NVIDIA A100-SXM4-40GB",
    memory=40 * _GIB,
    driver_bytes=_driver(0.51),
    bandwidth=1555 * _GB,
)
_H100 = Hardware(
    name="h100",
    label="H100",
    platform="cuda",
    kind="NVIDIA H100 80GB HBM3",
    memory=80 * _GIB,
    driver_bytes=_driver(0.82),
    bandwidth=3350 * _GB,
    flops=_rates(989, float64=67, float32=67, tf32=494.5, float8=1979, int8=1979),
    link=450 * _GB,
    network=50 * _GB,
    host_link=64 * _GB,
    capability=(9, 0),
    multiprocessors=132,
    clock=1830 * _MHZ,
)
_H200 = replace(
    _H100,
    name="h200",
    label="H200",
    kind="NVIDIA H200",
    memory=141 * _GIB,
    driver_bytes=_driver(1.2),
    bandwidth=4800 * _GB,
)
_B200 = Hardware(
    name="b200",
    label="B200",
    platform="cuda",
    kind="NVIDIA B200",
    memory=180 * _GIB,
    driver_bytes=_driver(1.65),
    bandwidth=7700 * _GB,
    flops=_rates(2250, float32=80, tf32=1125, float8=4500, int8=4500, float4=9000),
    link=900 * _GB,
    network=100 * _GB,
    host_link=128 * _GB,
    capability=(10, 0),
    multiprocessors=148,
    clock=1965 * _MHZ,
)

# The figures of the RTX 4090 and 5090 are from nvidia/GPU.md in lamonoai/gpumap, and the 4090's
# float8 rate from waredb.com. The 3090's are those of NVIDIA's GA102 whitepaper as
# xiaozheyao/triteia lists them, with tensor cores at twice the float32 rate as on its siblings.
# These cards talk to each other over PCIe, and their network of 100 Gb/s is an assumption.
_RTX_3090 = Hardware(
    name="rtx3090",
    label="RTX 3090",
    platform="cuda",
    kind="NVIDIA GeForce RTX 3090",
    memory=24 * _GIB,
    driver_bytes=_driver(0.32),
    bandwidth=936 * _GB,
    flops=_rates(71.2, float64=0.56, float32=35.6, tf32=35.6, int8=284.7),
    link=32 * _GB,
    network=12_500_000_000,
    host_link=32 * _GB,
    capability=(8, 6),
    multiprocessors=82,
    clock=1695 * _MHZ,
)
_RTX_4090 = replace(
    _RTX_3090,
    name="rtx4090",
    label="RTX 4090",
    kind="NVIDIA GeForce RTX 4090",
    driver_bytes=_driver(0.36),
    bandwidth=1008 * _GB,
    flops=_rates(165.2, float64=1.29, float32=82.6, tf32=82.6, float8=330.3, int8=660.6),
    capability=(8, 9),
    multiprocessors=128,
    clock=2520 * _MHZ,
)
_RTX_5090 = replace(
    _RTX_3090,
    name="rtx5090",
    label="RTX 5090",
    kind="NVIDIA GeForce RTX 5090",
    memory=32 * _GIB,
    driver_bytes=_driver(0.63),
    bandwidth=1792 * _GB,
    flops=_rates(210, float64=1.64, float32=105, tf32=105, float8=419, int8=838),
    link=64 * _GB,
    host_link=64 * _GB,
    capability=(12, 0),
    multiprocessors=170,
    clock=2407 * _MHZ,
)

# The figures of TPUs are from tpus.md in jax-ml/scaling-book, and their kinds and tiles from JAX's
# own tpu_info.py. The link is a ring along one axis, which sends both ways at once. The runtime's
# share is what XLA's out-of-memory errors leave of the memory.
_TPU_V5E = Hardware(
    name="tpu-v5e",
    label="TPU v5e",
    platform="tpu",
    kind="TPU v5 lite",
    memory=16 * _GIB,
    driver_bytes=_GIB // 4,
    bandwidth=820 * _GB,
    flops=_rates(197, int8=394),
    link=90 * _GB,
    network=25 * _GB // 8,
    host_link=15 * _GB,
    node_size=256,
    tile=128,
)
_TPU_V5P = replace(
    _TPU_V5E,
    name="tpu-v5p",
    label="TPU v5p",
    kind="TPU v5",
    memory=96 * _GIB,
    bandwidth=2800 * _GB,
    flops=_rates(459, int8=918),
    link=180 * _GB,
    network=25 * _GB // 4,
    node_size=8960,
)
_TPU_V6E = replace(
    _TPU_V5E,
    name="tpu-v6e",
    label="TPU v6e",
    kind="TPU v6 lite",
    memory=32 * _GIB,
    driver_bytes=3 * _GIB // 4,
    bandwidth=1640 * _GB,
    flops=_rates(920, int8=1840),
    link=180 * _GB,
    host_link=32 * _GB,
    tile=256,
)

_GPUS = _A100, _A100_40GB, _H100, _H200, _B200, _RTX_3090, _RTX_4090, _RTX_5090
TABLE = {row.name: row for row in (*_GPUS, _TPU_V5E, _TPU_V5P, _TPU_V6E)}
