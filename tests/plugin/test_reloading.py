"""Counts in several pytest runs of one process."""

import importlib.util

import pytest


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")
def test_counts_go_on_after_pytester_has_unloaded_their_imports(project):
    (project.path / "conftest.py").unlink()
    project.write("""
        import torch
        from pytest_flops import count

        INNER = '''
        import pytest, torch
        from pytest_flops import spec
        @pytest.mark.flops_budget(baseline=False)
        def test_inner(flops):
            assert flops(torch.nn.Linear(4, {0}, bias=False), spec(1, 4)).forward == 2 * 4 * {0}
        '''

        def test_two_runs(pytester):
            for width in (3, 30):
                pytester.makepyfile(test_inner=INNER.format(width))
                pytester.runpytest_inprocess("-p", "pytest_flops.plugin").assert_outcomes(passed=1)

        def test_afterwards():
            assert count(torch.nn.Linear(4, 5, bias=False), spec(1, 4)).forward == 2 * 4 * 5
    """)
    assert project.spawn("-p", "pytester", "test_a.py").ret == 0
