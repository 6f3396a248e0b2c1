import pytest
from models.vit import ViT

from pytest_flops import spec


@pytest.mark.flops_budget(forward="2.7G", total="8G")
def test_vit(flops):
    report = flops(ViT(), spec(1, 224, 224, 3))
    assert report["layers"].calls == 12
