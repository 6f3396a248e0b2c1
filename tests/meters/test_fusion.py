"""The fusion pass, on small traces that no framework has made."""

import random

import pytest

from pytest_flops.meters.fusion import CompiledGraph, fuse
from pytest_flops.meters.liveness import follow_memory
from pytest_flops.model.operation import Kernel, Operation, Phase, Work
from pytest_flops.model.peak import MemoryKind
from pytest_flops.model.spec import Spec
from pytest_flops.model.trace import Block, Free, OpCall, Trace
from pytest_flops.model.tree import Tree

SHAPE, ROWS, COLUMNS = (8, 32), (8, 1), (1, 32)
WHOLE, ROW, COLUMN = 8 * 32 * 4, 8 * 4, 32 * 4


class Program:
    """Writes a trace in which each block is freed after its last use, unless it is returned."""

    def __init__(self, is_redone=True, **rules):
        self.trace, self.calls, self.specs = Trace(Tree("fake")), [], {}
        self.graph = CompiledGraph(lambda *sizes: is_redone, **rules)

    def given(self, shape=SHAPE):
        block = self.trace.existing(Spec(shape, "float32").nbytes, MemoryKind.INPUTS)
        self.specs[block] = Spec(shape, "float32")
        return block

    def call(self, *reads, kernel=Kernel.POINTWISE, shape=SHAPE, into=None):
        result, root = Spec(shape, "float32"), self.trace.tree.root
        block = into or Block(result.nbytes, MemoryKind.TEMPORARIES, root, Phase.FORWARD)
        self.specs[block] = result
        operands = tuple(self.specs[read] for read in reads)
        moved = sum(spec.nbytes for spec in (*operands, result))
        work = Work(other=result.size)
        operation = Operation("op", operands, (result,), work, moved_bytes=moved, kernel=kernel)
        self.calls.append(OpCall(operation, root, Phase.FORWARD, 1, reads, (block,), 0, self.graph))
        return block

    def fused(self, *returned):
        last = {block: call for call in self.calls for block in (*call.reads, *call.writes)}
        for call in self.calls:
            self.trace.events += [block for block in call.writes if not block.is_given]
            self.trace.events.append(call)
            for block in dict.fromkeys((*call.reads, *call.writes)):
                if last[block] is call and not block.is_given and block not in returned:
                    self.trace.free(block)
        self.trace.returned.update(returned)
        return fuse(self.trace)


def operations(trace):
    return [event.operation for event in trace.events if isinstance(event, OpCall)]


def traffic(trace):
    """Return the bytes that each launched kernel moves."""
    return [operation.moved_bytes for operation in operations(trace) if operation.launches]


def peak(trace):
    return follow_memory(trace, ()).peak.bytes


def test_a_pointwise_chain_is_one_kernel_whose_intermediates_take_no_memory():
    program = Program()
    x = program.given()
    trace = program.fused(program.call(program.call(program.call(x), x)))
    assert (traffic(trace), peak(trace)) == ([2 * WHOLE], 2 * WHOLE)


def test_eager_calls_and_calls_of_different_graphs_stay_apart():
    program = Program()
    first = program.call(program.given())
    program.graph = Program().graph
    second = program.call(first)
    program.graph = None
    assert traffic(program.fused(program.call(program.call(second)))) == [2 * WHOLE] * 4


def test_a_product_takes_nothing_in():
    program = Program()
    product = program.call(program.call(program.given()), kernel=Kernel.PRODUCT)
    assert traffic(program.fused(program.call(product))) == [2 * WHOLE] * 3


@pytest.mark.parametrize(
    ("kept", "expected"), [(ROWS, [2 * WHOLE]), (COLUMNS, [WHOLE + COLUMN, 2 * WHOLE + COLUMN])]
)
def test_a_norm_is_one_kernel_only_if_it_reduces_rows(kept, expected):
    program = Program()
    x = program.given()
    total = program.call(program.call(x), kernel=Kernel.REDUCTION, shape=kept)
    assert traffic(program.fused(program.call(x, total))) == expected


@pytest.mark.parametrize(
    ("kept", "merges_columns", "expected"),
    [
        (ROWS, False, [3 * WHOLE]),
        (COLUMNS, False, [2 * WHOLE, WHOLE + COLUMN, 2 * WHOLE + COLUMN]),
        (COLUMNS, True, [2 * WHOLE + COLUMN] * 2),
    ],
)
def test_a_reduction_may_join_the_kernel_that_stores_its_operand(kept, merges_columns, expected):
    program = Program(merges_columns=merges_columns)
    stored = program.call(program.given())
    total = program.call(stored, kernel=Kernel.REDUCTION, shape=kept)
    assert traffic(program.fused(stored, program.call(stored, total))) == expected


def test_kernels_that_read_the_same_block_read_it_once():
    program = Program()
    x = program.given()
    assert traffic(program.fused(program.call(x), program.call(x))) == [3 * WHOLE]


@pytest.mark.parametrize(("is_redone", "expected"), [(True, [2, 2, 3]), (False, [3, 2, 3])])
def test_a_result_is_redone_or_stored_for_a_reader_behind_a_product(is_redone, expected):
    program = Program(is_redone)
    shared = program.call(program.given())
    product = program.call(program.call(shared), kernel=Kernel.PRODUCT)
    trace = program.fused(program.call(shared, product))
    assert traffic(trace) == [blocks * WHOLE for blocks in expected]


def test_a_look_up_reads_only_the_rows_that_it_takes():
    program = Program()
    rows = program.call(program.given((1000, 32)), program.given(ROWS), kernel=Kernel.LOOK_UP)
    assert traffic(program.fused(program.call(rows))) == [2 * WHOLE + ROW]


def test_an_update_in_place_reads_and_writes_its_block_once():
    program = Program()
    weight, gradient = program.given(), program.given()
    program.call(program.call(weight, program.call(gradient)), into=weight)
    trace = program.fused()
    assert (traffic(trace), peak(trace)) == ([3 * WHOLE], 2 * WHOLE)


@pytest.mark.parametrize("seed", range(200))
def test_any_program_keeps_its_work_and_uses_only_blocks_that_are_alive(seed):
    choose = random.Random(seed)
    program = Program(seed % 2 == 0, merges_columns=seed % 5 > 0, redoes_stored=seed % 3 == 0)
    blocks = [program.given(), program.given()]
    kinds = [(Kernel.POINTWISE, SHAPE)] * 4 + [(Kernel.PRODUCT, SHAPE)]
    kinds += [(Kernel.REDUCTION, ROWS), (Kernel.REDUCTION, COLUMNS)]
    for kernel, shape in choose.choices(kinds, k=25):
        reads = choose.sample(blocks[-6:], choose.randint(1, 2))
        blocks.append(program.call(*reads, kernel=kernel, shape=shape))
    returned = {blocks[-1], choose.choice(blocks[2:])}
    trace = program.fused(*returned)

    alive, written = set(trace.given), set(trace.given)
    for event in trace.events:
        if isinstance(event, Block):
            assert event not in alive
            alive.add(event)
        elif isinstance(event, Free):
            alive.remove(event.block)
        else:
            assert alive & written >= set(event.reads)
            assert alive >= set(event.writes)
            written.update(event.writes)
    assert alive == alive & written == returned | set(trace.given)
    work = [sum(one.work.other for one in operations(t)) for t in (trace, program.trace)]
    assert work[0] == work[1]
