"""Each test has an entry of its own, and the keys of format 1 stay valid."""

import pytest

from tests.project import PRUNE, UPDATE, says

# As in pytest-describe, each block is a module inside the file's own.
BLOCKS = """
class Block(pytest.Module):
    def _getobj(self):
        module = types.ModuleType(self.name)
        vars(module).update(self.function())
        return module

def pytest_pycollect_makeitem(collector, name, obj):
    if name.startswith("describe_"):
        block = Block.from_parent(collector, path=collector.path, nodeid=f"test_a.py::{name}")
        block.name, block.function = obj.__doc__ or name, obj
        return block
"""
TWO_BLOCKS = """
    def describe_small():
        def test_m(flops): flops({"a": %d})
        return locals()
    def describe_large():
        def test_m(flops): flops({"a": %d})
        return locals()
"""


@pytest.fixture
def nested(project):
    with (project.path / "conftest.py").open("a") as conftest:
        conftest.write(BLOCKS)
    return project


def test_tests_of_one_name_in_two_blocks(nested):
    nested.write(TWO_BLOCKS % (1, 2) + "    def test_m(flops): flops({'a': 3})").record()
    assert nested.recorded() == {
        "describe_small::test_m": 1,
        "describe_large::test_m": 2,
        "test_m": 3,
    }
    nested.run(PRUNE, "--flops-strict").assert_outcomes(passed=3)
    assert len(nested.recorded()) == 3


def test_a_short_key_holds_until_each_of_its_tests_is_recorded(nested):
    nested.write(TWO_BLOCKS % (100, 100)).record_in_format_1(test_m=100)
    assert (nested.run(PRUNE, "--flops-strict").ret, nested.recorded()) == (0, {"test_m": 100})
    result = nested.write(TWO_BLOCKS % (100, 200)).run()
    result.assert_outcomes(passed=1, failed=1)
    says(result, f"{UPDATE} 'test_a.py::describe_large::test_m'")
    nested.record(PRUNE, "-k", "large")
    assert nested.recorded() == {"describe_large::test_m": 200, "test_m": 100}
    nested.record()
    assert nested.recorded() == {"describe_large::test_m": 200, "describe_small::test_m": 100}


def test_a_nested_test_does_not_borrow_the_entry_of_a_plain_one(nested):
    nested.write(TWO_BLOCKS % (1, 1) + "    def test_m(flops): flops({'a': 1})")
    nested.record_in_format_1(test_m=1).run().assert_outcomes(passed=1, failed=2)


def test_blocks_of_one_name_are_numbered(nested):
    nested.write((TWO_BLOCKS % (1, 2)).replace("():\n", "():\n        'net'\n")).record()
    assert nested.recorded() == {"net::test_m": 1, "net#2::test_m": 2}
    assert nested.run("--flops-strict").ret == 0


def test_files_that_share_a_baseline_cannot_share_an_entry(project):
    project.write("def test_m(flops): flops({'a': 1})").record()
    project.write("def test_m(flops): flops({'a': 2})", "sub/test_a.py")
    (project.path / "sub/__flops__").symlink_to("../__flops__")
    result = project.run(UPDATE, "--import-mode=importlib")
    says(result, "Not recorded: sub/test_a.py::test_m, test_a.py::test_m", "Rename one")
    assert (result.ret, project.recorded()) == (1, {"test_m": 1})
