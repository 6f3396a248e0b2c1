"""Which declared costs hold for a count."""

import pytest

from pytest_flops import Cost, FlopsError
from pytest_flops.costs.registry import Rules


def rule(*args):
    return Cost()


def test_a_cost_for_a_package_that_is_not_installed_is_left_out():
    rules = Rules({"not_installed_here.ops.attend": rule, "json.dumps": rule}, None)
    assert [found.target for found in rules.functions()] == ["json.dumps"]


def test_a_misspelt_function_of_an_installed_package_is_an_error():
    with pytest.raises(FlopsError, match="'json.dunps', but that cannot be found"):
        Rules({"json.dunps": rule}, None).functions()
