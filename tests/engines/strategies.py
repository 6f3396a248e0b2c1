"""Random shapes for the property tests of both engines, in PyTorch's layouts."""

from typing import NamedTuple

from hypothesis import strategies as st

side = st.integers(1, 5)


@st.composite
def products(draw):
    contracted, batch = draw(side), draw(st.lists(side, max_size=2))

    def shape(matrix):
        if draw(st.integers(0, 4)) == 0:
            return (contracted,)
        kept = batch[draw(st.integers(0, len(batch))) :]
        return (*(draw(st.sampled_from([1, size])) for size in kept), *matrix)

    return shape((draw(side), contracted)), shape((contracted, draw(side)))


class Convolution(NamedTuple):
    rank: int
    source: tuple
    weight: tuple
    stride: int
    padding: int
    dilation: int
    groups: int
    transposed: bool


@st.composite
def convolutions(draw):
    small = st.integers(1, 3)
    rank, groups, stride, dilation = draw(small), draw(small), draw(small), draw(st.integers(1, 2))
    inputs, outputs, transposed = draw(small), draw(small), draw(st.booleans())
    kernel = [draw(small) for _ in range(rank)]
    sides = [(width - 1) * dilation + draw(st.integers(3, 6)) for width in kernel]
    channels = (inputs * groups, outputs) if transposed else (outputs * groups, inputs)
    source, padding = (draw(small), inputs * groups, *sides), draw(st.integers(0, 1))
    return Convolution(
        rank, source, (*channels, *kernel), stride, padding, dilation, groups, transposed
    )


class Attention(NamedTuple):
    shapes: tuple
    queries_per_key: int


@st.composite
def attentions(draw):
    batch, heads, group, queries, keys, d_qk, d_v = (draw(side) for _ in range(7))
    shapes = (
        (batch, heads * group, queries, d_qk),
        (batch, heads, keys, d_qk),
        (batch, heads, keys, d_v),
    )
    return Attention(shapes, group)
