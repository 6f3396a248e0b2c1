import pytest
from models.convnet import ConvNet, FusedPool

from pytest_flops import Cost, register_cost, spec

IMAGE = spec(1, 3, 224, 224)


@register_cost(FusedPool)
def _(module, x):
    products = 4 * len(module.queries) * x.size  # the scores, then the weighted sum
    backward = Cost(matmul=2 * products)
    return Cost(matmul=products, backward=backward, outputs=spec(*x.shape[:2]), saves=[x])


@pytest.mark.flops_budget(forward="0.5 GMACs")
def test_classifier(flops):
    flops(ConvNet(), IMAGE)


@pytest.mark.flops_budget(modules={"pool": "10M"}, depth=1)
def test_classifier_with_the_gpu_kernel(flops):
    flops(ConvNet(fused_pool=True), IMAGE)
