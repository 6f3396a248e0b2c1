import pytest
from flax import nnx
from models.tagger import Tagger

from pytest_flops import spec


@pytest.mark.flops_budget(forward="50M", metric="matmul", max_order={"seq": 1})
def test_tagger(flops):
    model = nnx.eval_shape(lambda: Tagger(nnx.Rngs(0)))
    flops.using(dims={"seq": 128})(model, spec(1, "seq", dtype="int32"))
