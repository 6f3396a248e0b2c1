"""Compiled Hugging Face and timm models, against real runs with PyTorch's partitioner."""

import pytest
import torch

from pytest_flops import count
from tests.engines.torch.saved_by_partitioner import really_saved

pytestmark = pytest.mark.slow

HUGGING_FACE = "gpt2 gpt_neox bloom falcon llama qwen3 gemma2 mistral bert t5 swin whisper mamba"
TIMM = "vit_tiny_patch16_224"


def check(model, *args, **kwargs):
    torch._dynamo.reset()
    on_gpu = count.using(device="h100")
    eager, report = (on_gpu(one, *args, **kwargs) for one in (model, torch.compile(model)))
    assert (report.notes, report.forward) == (eager.notes, eager.forward)
    assert report.activation_bytes == pytest.approx(really_saved(model, *args, **kwargs), rel=0.05)


@pytest.mark.parametrize("name", HUGGING_FACE.split())
def test_hugging_face(name):
    """Attention is spelt out, since a CPU's kernels save other tensors than a GPU's."""
    zoo = pytest.importorskip("tests.engines.torch.test_zoo_hugging_face")
    check(zoo.build(name, attn_implementation="eager"), **zoo.ZOO[name][2]())


@pytest.mark.parametrize("name", TIMM.split())
def test_timm(name):
    check(pytest.importorskip("timm").create_model(name), torch.randn(2, 3, 224, 224))
