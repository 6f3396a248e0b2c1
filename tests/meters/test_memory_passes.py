"""The passes for saved and live memory, on small traces with no framework."""

from pytest_flops import Device
from pytest_flops.meters.measure import measure
from pytest_flops.model.operation import Operation, Phase, Work
from pytest_flops.model.peak import MemoryKind
from pytest_flops.model.trace import BackwardEnd, BackwardStart, OpCall, Trace
from pytest_flops.model.tree import Tree

OP = Operation("op", work=Work(matmul=10), moved_bytes=3)


class Script:
    def __init__(self, device=None):
        self.tree = Tree("fake", device and Device(device), has_backward=True)
        self.trace = Trace(self.tree)
        self.free, self.add = self.trace.free, self.trace.events.append

    def new(self, nbytes, path="", kind=MemoryKind.TEMPORARIES, phase=Phase.FORWARD):
        return self.trace.allocate(nbytes, self.tree.node(path), phase, kind)

    def read(self, path, *blocks, phase=Phase.BACKWARD, **fields):
        self.add(OpCall(OP, self.tree.node(path), phase, reads=blocks, **fields))

    def backward(self, path, *blocks, left_out=()):
        self.add(BackwardStart(left_out))
        self.read(path, *blocks)
        for block in blocks:
            self.free(block)
        self.add(BackwardEnd())

    def own(self, name):
        nodes = measure(self.trace).nodes
        return {path: node.own[name] for path, node in nodes.items() if node.own.get(name)}

    def kinds(self):
        return {kind: n for kind, n in measure(self.trace).peak.by_kind.items() if n}


def test_the_largest_backward_pass_counts_and_not_the_last_or_the_sum():
    script = Script()
    for path, nbytes in (("first", 20), ("second", 300), ("third", 1)):
        script.backward(path, script.new(nbytes))
    assert script.own("activation_bytes") == {"second": 300}


def test_a_block_of_a_smaller_pass_is_still_called_an_activation():
    script = Script()
    script.backward("large", script.new(300))
    small = script.new(20)
    script.free(script.new(1000))
    script.backward("small", small)
    assert script.kinds() == {"activations": 20, "temporaries": 1000}


def test_the_last_reader_has_saved_a_block():
    script = Script()
    block = script.new(8, "maker")
    script.add(BackwardStart())
    script.read("later", block)
    script.read("earlier", block, repeats=0)
    script.free(block)
    script.add(BackwardEnd())
    assert script.own("activation_bytes") == {"earlier": 8}


def test_a_block_that_the_pass_only_frees_was_saved_by_its_maker():
    script = Script()
    unread, kept = script.new(8, "maker"), script.new(100, "maker")
    given = script.trace.existing(1000, MemoryKind.INPUTS)
    script.add(BackwardStart())
    script.free(unread)
    script.free(given)
    script.add(BackwardEnd())
    script.read("optimizer", kept, phase=Phase.FORWARD)
    script.free(kept)
    assert script.own("activation_bytes") == {"maker": 8}


def test_only_the_models_own_older_blocks_are_activations():
    script = Script()
    kinds = MemoryKind.WEIGHTS, MemoryKind.GRADIENTS, MemoryKind.OPTIMIZER_STATE
    state = [script.trace.existing(1000, kind) for kind in kinds]
    given, loss = script.trace.existing(4, MemoryKind.INPUTS), script.new(100)
    script.add(BackwardStart((loss,)))
    script.read("layer", *state, given, loss, script.new(20, phase=Phase.BACKWARD))
    script.add(BackwardEnd())
    assert script.own("activation_bytes") == {"layer": 4}


def test_stacked_modules_share_a_block_and_a_call_to_the_byte():
    script = Script()
    block = script.new(7)
    script.add(BackwardStart())
    script.read("a", block, sharers=(script.tree.node("b"),))
    script.add(BackwardEnd())
    nodes = measure(script.trace).nodes
    figures = ("activation_bytes", "backward", "moved_bytes")
    assert [[nodes[path].own[name] for name in figures] for path in "ab"] == [[4, 5, 2], [3, 5, 1]]


def test_repeats_multiply_and_a_call_without_any_is_free():
    script = Script()
    script.read("loop", repeats=7, phase=Phase.FORWARD)
    script.read("muted", repeats=0, phase=Phase.FORWARD)
    assert script.own("forward") == {"loop": 70}


def test_the_peak_has_only_what_is_alive_then():
    script = Script()
    script.trace.existing(1, MemoryKind.WEIGHTS)
    script.free(script.new(50, "early", MemoryKind.GRADIENTS))
    output = script.new(4)
    script.trace.returned.add(output)
    script.free(script.new(200, "wide", phase=Phase.RECOMPUTE))
    script.new(30, "late", MemoryKind.OPTIMIZER_STATE)
    peak = measure(script.trace).peak
    assert (peak.bytes, peak.module, peak.phase) == (205, "wide", "backward")
    assert {kind: n for kind, n in peak.by_kind.items() if n} == {
        "weights": 1,
        "outputs": 4,
        "temporaries": 200,
    }
    assert [moment.bytes for moment in peak.timeline] == [1, 51, 5, 205, 35]


def test_a_long_timeline_keeps_its_highest_moment():
    script = Script()
    for index in range(5000):
        script.free(script.new(999 if index == 1234 else 1))
    peak = measure(script.trace).peak
    assert (peak.bytes, len(peak.timeline) < 300) == (999, True)


def test_a_predated_block_counts_once_and_from_the_start():
    script = Script()
    script.free(script.new(100))
    script.trace.predate(script.new(10, kind=MemoryKind.OPTIMIZER_STATE))
    script.new(95)
    assert script.kinds() == {"temporaries": 100, "optimizer_state": 10}


def test_the_host_holds_its_blocks_apart_from_the_device():
    script = Script("h100")
    for nbytes in (300, 200):
        offloaded = script.new(nbytes)
        offloaded.is_on_host = True
        script.backward("layer", offloaded, script.new(8))
    figures = measure(script.trace).root.whole
    assert [figures[f"{name}_bytes"] for name in ("host", "peak", "activation")] == [300, 8, 8]


def test_only_temporaries_that_outlive_the_step_are_retained():
    script = Script("h100")
    script.trace.existing(1000, MemoryKind.INPUTS)
    script.new(100, kind=MemoryKind.GRADIENTS)
    script.free(script.new(20))
    script.new(3, "leak")
    assert script.own("retained_bytes") == {"leak": 3}
    assert script.tree.root.whole["retained_bytes"] == 3
