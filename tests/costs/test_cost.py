import pytest

from pytest_flops import Cost, FlopsError, register_cost, spec


def test_costs_add_and_scale():
    first, last = Cost(1, 2, Cost(3), spec(1)), Cost(10, 20, Cost(30, 5), spec(2))
    assert sum([first, 2 * last]) == Cost(21, 42, Cost(63, 10), spec(2))


def test_a_term_without_a_backward_cost_leaves_the_sums_unknown():
    assert (Cost(1, backward=Cost(2)) + Cost(1)).backward is None
    assert (Cost(1, backward=Cost(2)) + Cost()).backward == Cost(2)


@pytest.mark.parametrize(
    "fields", [{"matmul": -1}, {"other": 0.5}, {"matmul": True}, {"backward": 2}]
)
def test_nonsense_costs(fields):
    with pytest.raises(FlopsError, match=next(iter(fields))):
        Cost(**fields)


def test_a_target_must_be_one_of_the_known_kinds():
    with pytest.raises(FlopsError, match="The target is a module class"):
        register_cost(3)


def test_specs():
    array = spec((2, 3), dtype=int)
    assert (array.shape, array.dtype, array.size, array.ndim) == ((2, 3), "int64", 6, 2)
    for bad in (-1, 2.0, True, "two words"):
        with pytest.raises(FlopsError, match="A dim is a size"):
            spec(bad)
    with pytest.raises(FlopsError, match=r"dims=\{'seq'"):
        _ = spec("seq").size
