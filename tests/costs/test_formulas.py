"""Formulas that both engines share, where a model cannot reach every case."""

import itertools

import pytest

from pytest_flops.costs import formulas
from pytest_flops.costs.formulas import Window


@pytest.mark.parametrize("ends_align", [False, True])
def test_a_window_leaves_the_pairs_that_one_can_list(ends_align):
    limits = [None, 0, 1, 3, 9]
    for queries, keys, left, right in itertools.product(range(6), range(6), limits, limits):
        positions = range(keys - queries, keys) if ends_align else range(queries)
        seen = [
            (left is None or key >= position - left) and (right is None or key <= position + right)
            for position in positions
            for key in range(keys)
        ]
        assert Window(left, right, ends_align).pairs(queries, keys) == sum(seen)


@pytest.mark.parametrize("name", ["lu", "cholesky"])
def test_only_an_empty_matrix_is_factorised_for_nothing(name):
    assert formulas.matrix_function(name, (5, 1, 1)).other == 5
    assert formulas.matrix_function(name, (5, 0, 0)).other == 0
