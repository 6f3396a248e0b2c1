"""The `fake_mesh` and `fake_device` fixtures."""

import pytest

from tests.project import says

pytest.importorskip("torch")
# Imported here, because PyTorch cannot be loaded again after pytester has unloaded it.
from torch import distributed

import pytest_flops


@pytest.fixture(autouse=True, scope="module")
def loaded_for_good():
    with pytest_flops.fake_mesh(dp=2, tp=2):
        pass


def test_each_test_gets_its_own_world(project):
    project.write("""
        from torch import distributed

        def test_plain(fake_mesh):
            assert (fake_mesh(256).size(), distributed.get_world_size()) == (256, 256)

        def test_failing(fake_mesh):
            fake_mesh(3)
            raise ValueError

        def test_named(fake_mesh):
            mesh = fake_mesh(dp=4, tp=2)
            assert (mesh["dp"].size(), mesh["tp"].size()) == (4, 2)
            assert fake_mesh(8).shape == (8,)

        def test_unused(fake_mesh):
            assert not distributed.is_initialized()
    """)
    result = project.run()
    result.assert_outcomes(passed=3, failed=1)
    says(result, "test_failing - ValueError")
    assert not distributed.is_initialized()


def test_bad_sizes_name_the_fix(fake_mesh):
    with pytest.raises(pytest_flops.FlopsError, match="a number of ranks, 1 or more"):
        fake_mesh(dp=0)
    assert not distributed.is_initialized()


def test_a_fake_device_lasts_for_its_test_and_overrides_the_ini_file(project):
    (project.path / "conftest.py").unlink()
    project.write("""
        import torch

        @budget(fits=True, baseline=False)
        def test_on_the_device(fake_mesh, fake_device, flops):
            fake_device("h100")
            assert torch.cuda.get_device_capability() == (9, 0)
            assert fake_mesh(8).device_type == "cuda"
            # With its gradient this takes 32 GiB, which an RTX 3090 does not have.
            flops(torch.nn.Linear(2**16, 2**16, device="cuda"), spec(1, 2**16))

        def test_afterwards():
            assert not torch.cuda.is_available()
    """)
    project.spawn("-o", "flops_device=rtx3090").assert_outcomes(passed=2)
