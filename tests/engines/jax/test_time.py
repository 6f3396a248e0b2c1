"""The estimate of time on JAX programs."""

import jax
import jax.numpy as jnp
import pytest

from pytest_flops import count, spec
from tests.gate.verdicts import compared


def half(*shape):
    return spec(*shape, dtype="bfloat16")


def counted(function, *arguments, device="h100", **options):
    return count.using(device=device, framework="jax", **options)(function, *arguments)


def vocabulary(is_good):
    weights = {"head": half(768, 50304 if is_good else 50257)}
    return counted(lambda weights, x: x @ weights["head"], weights, half(8192, 768))


def attention(query, **options):
    return jax.nn.dot_product_attention(query, query, query, implementation="cudnn", **options)


def heads(is_good):
    def looped(x):
        return jnp.concatenate([attention(head) for head in jnp.split(x, 16, axis=2)], axis=2)

    return counted(attention if is_good else looped, half(4, 512, 16, 64))


def window(is_good):
    options = {"is_causal": True, "local_window_size": (255, 0) if is_good else None}
    return counted(lambda x: attention(x, **options), half(8, 4096, 16, 64))


def overlap(is_good):
    def step(weight, x):
        summed = jax.lax.psum(x, "ranks")
        return summed + (x if is_good else summed) @ weight

    arguments = half(8192, 8192), half(8192, 8192)
    return counted(step, *arguments, axes={"ranks": 8}, backward=False)


@pytest.mark.parametrize(
    ("count_of", "cause"),
    [
        (vocabulary, "no longer aligned (50257)"),
        (heads, "more and smaller kernels"),
        (window, "skips fewer query-key pairs"),
        (overlap, "no longer overlaps with computation"),
    ],
)
def test_a_regression_fails_on_seconds_and_its_reverse_passes(count_of, cause):
    good, bad = count_of(True)._tree, count_of(False)._tree
    verdict = compared(good, bad)
    assert verdict.fails
    assert cause in verdict.text
    assert not compared(bad, good).fails


def test_a_tpu_pads_a_product_to_its_matrix_unit():
    def seconds(width):
        arguments = half(16384, width), half(16384, 16384)
        return counted(lambda w, x: x @ w, *arguments, device="tpu-v5p", backward=False).seconds

    assert seconds(1032) == pytest.approx(seconds(1152), rel=0.01)
    assert seconds(1032) == pytest.approx(seconds(1024) * 9 / 8, rel=0.02)


def test_a_device_without_measurements_still_says_what_fits():
    report = counted(lambda w, x: x @ w, half(8, 8), half(8, 8), device="tpu-v6e")
    assert (report.seconds, report.fits) == (None, True)
    assert "no public measurements of the TPU v6e" in str(report)
