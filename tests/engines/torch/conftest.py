import pytest

import pytest_flops


@pytest.fixture(params=["auto", "always"])
def count(request):
    """`count`, once from shapes and once with the arithmetic run."""
    return pytest_flops.count.using(execute=request.param)
