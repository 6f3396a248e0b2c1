"""timm and torchvision models, which `make zoo` runs in an environment of their own."""

import pytest
import timm
import torch
from torchvision import models

from pytest_flops import count, spec
from tests.engines.sizes import matmul
from tests.engines.torch.memory_reference import assert_bytes_agree
from tests.engines.torch.reference import assert_counted_exactly

CLASSIFIERS = """
    alexnet resnet18 resnext50_32x4d densenet121 mobilenet_v3_small shufflenet_v2_x0_5
    efficientnet_b0 regnet_y_400mf convnext_tiny swin_t swin_v2_t vit_b_32 maxvit_t squeezenet1_1
"""
TIMM = """
    vit_tiny_patch16_224 deit_tiny_distilled_patch16_224 mixer_s32_224 levit_128s mobilevit_xxs
    poolformer_s12 nf_resnet26 ghostnet_050 xcit_nano_12_p16_224 efficientformerv2_s0
    eva02_tiny_patch14_224 coat_lite_tiny resnest14d
"""
DETECTORS = """
    fasterrcnn_mobilenet_v3_large_320_fpn maskrcnn_resnet50_fpn retinanet_resnet50_fpn
    fcos_resnet50_fpn ssdlite320_mobilenet_v3_large
"""


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def check(model, *inputs, executes=False):
    report = count(model, *inputs)
    assert report.executed == executes
    assert_counted_exactly(report, model, *inputs)


@pytest.mark.parametrize("execute", ["auto", "always"])
@pytest.mark.parametrize(
    ("name", "expected"),
    [("resnet50", (8_178_368_512, 16_120_709_120)), ("mobilenet_v2", (601_548_544, 1_181_421_056))],
)
def test_published_figures(name, expected, execute):
    model = models.get_model(name)
    assert matmul(count.using(execute=execute)(model, spec(1, 3, 224, 224))) == expected


@pytest.mark.parametrize("name", CLASSIFIERS.split())
def test_torchvision_classifier(name):
    check(models.get_model(name), torch.randn(2, 3, 224, 224))


@pytest.mark.parametrize("name", TIMM.split())
def test_timm_classifier(name):
    check(timm.create_model(name), torch.randn(2, 3, 224, 224))


@pytest.mark.parametrize("name", TIMM.split())
@pytest.mark.parametrize("training", [False, True], ids=["eval", "train"])
def test_timm_bytes(name, training):
    model, x = timm.create_model(name).train(training), torch.randn(2, 3, 224, 224)
    assert_bytes_agree(count(model, x), model, x)


@pytest.mark.parametrize("name", ["lraspp_mobilenet_v3_large", "deeplabv3_mobilenet_v3_large"])
def test_segmentation(name):
    check(models.get_model(name, weights_backbone=None), torch.randn(2, 3, 64, 64))


def test_video():
    check(models.get_model("r2plus1d_18"), torch.randn(2, 3, 4, 32, 32))


@pytest.mark.parametrize("name", DETECTORS.split())
@pytest.mark.parametrize("training", [False, True], ids=["eval", "train"])
def test_detector(name, training):
    options = {} if name.startswith("ssd") else {"min_size": 64, "max_size": 64}
    if "rcnn" in name:
        options |= {"rpn_post_nms_top_n_test": 10, "box_batch_size_per_image": 8}
    model = models.get_model(name, weights_backbone=None, num_classes=3, **options).train(training)
    target = {
        "boxes": torch.tensor([[4.0, 4, 40, 40]]),
        "labels": torch.tensor([1]),
        "masks": torch.ones(1, 64, 64, dtype=torch.uint8),
    }
    inputs = [torch.rand(3, 64, 64), torch.rand(3, 64, 64)], [target, target] if training else None
    assert_counted_exactly(count(model, *inputs), model, *inputs)
