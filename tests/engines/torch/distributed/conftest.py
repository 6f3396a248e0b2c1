import pytest

import pytest_flops


@pytest.fixture
def mesh():
    with pytest_flops.fake_mesh(4) as mesh:
        yield mesh
