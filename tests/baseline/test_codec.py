"""The baseline file's format. `formats/` keeps a sample of each released one."""

import contextlib
import dataclasses
import errno
import fcntl
import json
import os
import stat
from pathlib import Path

import filelock
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_flops import FlopsError
from pytest_flops.baseline import codec, schema, store, update
from pytest_flops.baseline.codec import UnreadableBaseline
from pytest_flops.baseline.entry import Entry, Key, Line
from pytest_flops.baseline.routing import Routing

FORMATS = Path(__file__).with_name("formats")
RELEASED, SAMPLE = ((FORMATS / f"{version}.json").read_bytes() for version in (1, 2))
FLOPS = "forward", "backward", "matmul_forward", "matmul_backward"
PER_DEVICE = [f"per_device.{name}" for name in FLOPS]


def line(kind, *flops, names=FLOPS, sum_of=0, **more):
    figures = dict(zip(names, flops, strict=True)) | more
    return Line(kind, {name: figure for name, figure in figures.items() if figure}, sum_of)


def unsharded(kind, *flops, **more):
    return line(kind, *flops, *flops, names=[*FLOPS, *PER_DEVICE], **more)


MLP = Entry(
    inputs=((2, 8),),
    training=True,
    rules=1,
    libraries={"torch": "2.13"},
    reads_values=False,
    depth=None,
    modules={
        "": line("Sequential", 544, 816, 512, 768, params=144),
        "10": line("Linear", 272, 544, 256, 512),
        "2": line("Linear", 272, 272, 256, 256),
    },
    known=frozenset({*FLOPS, "params"}),
)
DECODE = Entry(
    inputs=((1, 128), ()),
    training=None,
    rules=1,
    libraries={"jax": "0.10", "flax": "0.12"},
    reads_values=True,
    depth=0,
    modules={"": line("", 10**20 + 1, 0, 4, 0)},
    known=frozenset({"forward", "matmul_forward", "params"}),
    unknown=frozenset({"backward", "matmul_backward"}),
)
WHOLE = {
    "params": 192,
    "trainable_params": 64,
    "weight_bytes": 384,
    "activation_bytes": 96,
    "peak_bytes": 700,
    "moved_bytes": 1500,
    "host_syncs": 1,
    "matmul_by_dtype": 2304,
}
DTYPES = {"matmul_by_dtype.bfloat16": 2000, "matmul_by_dtype.float32": 304}
LAYER = {"activation_bytes": 32, "matmul_by_dtype": 384, "matmul_by_dtype.bfloat16": 384}
EXPERTS = Entry(
    inputs=((2, 8),),
    input_dtypes=("bfloat16",),
    training=True,
    rules=2,
    libraries={"torch": "2.13"},
    reads_values=True,
    routing=Routing("0a1b2c3d", "4e5f6a7b"),
    depth=None,
    modules={
        "": unsharded("Net", 768, 1536, 768, 1536, **WHOLE, **DTYPES, **{PER_DEVICE[0]: 640}),
        "experts_*": unsharded("Linear", 256, 512, 256, 512, sum_of=40, host_syncs=1),
        **{f"layers_{i}": unsharded("Linear", 128, 256, 128, 256, **LAYER) for i in (0, 1, 7)},
        "{0..1}": unsharded("Linear", 128, 256, 128, 256, **{PER_DEVICE[0]: 0}),
    },
    known=frozenset({*FLOPS, *PER_DEVICE, *WHOLE, "recompute", "matmul_recompute"}),
    unknown=frozenset({"collective_bytes", "collectives"}),
)
OLD = {Key("TestNet::test_x[é]", "decode"): DECODE}
ENTRIES = OLD | {Key("test_experts", "model"): EXPERTS}
ATTENTION = {"seconds.arithmetic": 3000, "attention_kernels": 1, "attention_kernels.flash": 1}
ON_DEVICE = {
    **{"params": 64, "launches": 9, "compiled_graphs": 1, "retained_bytes": 4},
    **{"uncounted_calls": 2, "uncounted_bytes": 128, "seconds": 3500, "slowdowns": 1000},
}
PARTS = {
    **{"uncounted_calls.lib::fused.scan": 2, "uncounted_bytes.lib::fused.scan": 128},
    **{"seconds.launches": 500, "slowdowns.alignment": 1000},
}
STEP = Entry(
    inputs=((2, 8),),
    input_dtypes=("int64",),
    training=True,
    device="h100, memory=100931731456",
    rules=3,
    estimate="0a1b2c3d",
    libraries={"torch": "2.13"},
    reads_values=False,
    depth=None,
    modules={
        "": line("Net", 768, 1536, 768, 1536, **ON_DEVICE, **PARTS, **ATTENTION),
        "attn": line("Attention", 768, 1536, 768, 1536, launches=4, seconds=3000, **ATTENTION),
    },
    known=frozenset({*FLOPS, *ON_DEVICE, "attention_kernels", "graph_breaks", "host_bytes"}),
    unknown=frozenset({"reserved_bytes"}),
)
NEW = {Key("test_step", "model"): STEP}
SAMPLES = {1: OLD | {Key("test_mlp", "model"): MLP}, 2: ENTRIES, 3: OLD | NEW}


@pytest.mark.parametrize("version", range(1, codec.FORMAT + 1))
def test_every_released_format_opens_whole(version):
    assert store.read(FORMATS / f"{version}.json").entries == SAMPLES[version]


@pytest.mark.parametrize("version", [2, 3])
def test_writing_gives_the_oldest_format_that_holds_the_entries(version):
    assert codec.encode(SAMPLES[version]) == (FORMATS / f"{version}.json").read_bytes()


def test_a_file_moves_to_format_3_and_back_with_the_entry_that_needs_it(tmp_path):
    path = tmp_path / "test_a.json"
    path.write_bytes(SAMPLE)
    update.apply(path, NEW, dead=())
    assert json.loads(path.read_bytes())["format"] == 3
    assert store.read(path).entries == ENTRIES | NEW
    update.apply(path, {}, dead=NEW)
    assert path.read_bytes() == SAMPLE


def test_new_counting_rules_alone_rewrite_no_entry(tmp_path):
    path = tmp_path / "test_a.json"
    path.write_bytes(SAMPLE)
    recounted = {key: dataclasses.replace(entry, rules=9) for key, entry in ENTRIES.items()}
    assert not update.apply(path, recounted, dead=()).is_written
    assert path.read_bytes() == SAMPLE


def with_labels(labels, entries=1):
    entry = json.loads(SAMPLE)["tests"]["test_experts"]["model"]
    entry["modules"] |= dict.fromkeys(labels, entry["modules"][""])
    tests = {f"test_{index}": {"model": entry} for index in range(entries)}
    return json.dumps({"format": 2, "tests": tests}).encode()


@pytest.mark.parametrize(
    ("labels", "entries"),
    [
        (["x" * 5000 + ".{0..999999}"], 1),
        (["l.{0..1999990}"], 40),
        ([f"l{index}x.{{0..99999}}" for index in range(100)], 1),
        ([".{0..9}" * 5000], 1),
        (["{0..999999999}.{5..1}"], 1),
    ],
    ids=["long paths", "many entries", "many labels", "many runs", "an empty run"],
)
def test_a_small_file_that_stands_for_gigabytes_is_refused_unopened(labels, entries, monkeypatch):
    monkeypatch.delattr(schema, "unfolded")
    with pytest.raises(UnreadableBaseline, match="past the limit of 256 MiB.*depth="):
        codec.decode(with_labels(labels, entries))


def test_files_that_are_held_together_share_the_limit():
    content = with_labels(["l.{0..999}"])
    room = codec.LARGEST_UNFOLDED - codec.decode(content).size
    assert len(codec.decode(content, taken=room).entries) == 1
    with pytest.raises(UnreadableBaseline, match="with those of the files before it"):
        codec.decode(content, taken=room + 1)


def test_a_format_1_entry_keeps_its_lines_in_a_newer_file():
    rewritten = codec.encode(codec.decode(RELEASED).entries)
    assert rewritten == RELEASED.replace(b'"format": 1', b'"format": 2')


def test_braces_in_a_format_1_path_are_no_run():
    (entry,) = (
        entry
        for entry in codec.decode(RELEASED.replace(b'"10"', b'"{3..5}"')).entries.values()
        if entry.training
    )
    assert set(entry.modules) == {"", "2", "{3..5}"}


def conflict(ours, theirs):
    return b"<<<<<<< ours\n" + ours + b"=======\n" + theirs + b">>>>>>> theirs\n"


def test_a_conflict_between_formats_keeps_both_sides():
    baseline = codec.decode(conflict(RELEASED, SAMPLE))
    assert (baseline.entries, baseline.disputed) == (SAMPLES[1] | SAMPLES[2], set())
    assert baseline.needs_repair


def repeated(start, end, change=(b"", b"")):
    """The sample with one stretch twice, as a merge without a conflict can leave it."""
    first = SAMPLE.index(start)
    stretch = SAMPLE[first : SAMPLE.index(end, first)]
    return SAMPLE[:first] + stretch.replace(*change) + SAMPLE[first:]


@pytest.mark.parametrize(
    ("content", "disputed"),
    [
        (repeated(b'"TestNet', b'"test_experts'), []),
        (repeated(b'"TestNet', b'"test_experts', (b"128", b"64")), list(OLD)),
        (repeated(b'"peak_bytes', b'"moved'), ENTRIES.keys() - OLD),
        (repeated(b'"layers_', b'"{{'), ENTRIES.keys() - OLD),
        (repeated(b'"layers_', b'"{{', (b"{0..1,7}", b"7")), ENTRIES.keys() - OLD),
    ],
    ids=["an equal test", "a test", "a figure", "a line", "a module of a run"],
)
def test_a_repeated_key_disputes_only_its_entry(content, disputed):
    baseline = codec.decode(content)
    assert (baseline.needs_repair, baseline.disputed) == (True, set(disputed))
    assert baseline.entries == {key: ENTRIES[key] for key in ENTRIES if key not in disputed}


@pytest.mark.parametrize(
    "content",
    [
        SAMPLE.replace(b"\n", b"\r\n"),
        b"\xef\xbb\xbf" + SAMPLE.rstrip(),
        SAMPLE.decode().encode("utf-16"),
        json.dumps(json.loads(SAMPLE), sort_keys=True).encode(),
        json.dumps(json.loads(SAMPLE), indent="\t").encode(),
    ],
    ids=["crlf", "bom", "utf-16", "one sorted line", "tabs"],
)
def test_a_resaved_file_reads_the_same(content):
    assert codec.decode(content).entries == ENTRIES


DAMAGE = {
    "empty": (b"", "line 1, column 1"),
    "truncated": (SAMPLE[:300], "not valid JSON at line"),
    "not text": (SAMPLE.replace("é".encode(), b"\xe9"), "not valid text"),
    "a list": (b"[]", "the top level is not an object"),
    "newer": (b'{"format": 4, "other": 1}', "newer format 4.*Upgrade"),
    "no format": (b'{"tests": {}}', "lacks 'format'"),
    "deep": (b"[" * 10**6, "nested too deeply"),
    "long number": (b"9" * 10**6, "thousands of digits"),
    "float": (
        RELEASED.replace(b"544,", b"544.0,"),
        "'test_mlp' > 'model' > modules > '' > forward",
    ),
    "negative": (RELEASED.replace(b"144", b"-144"), "params is not a whole number"),
    "bool": (RELEASED.replace(b"144", b"true"), "params is not a whole number"),
    "unknown key": (SAMPLE.replace(b'"params"', b'"mine": 1, "params"'), "unknown key 'mine'"),
    "format 2 as 1": (SAMPLE.replace(b'"format": 2', b'"format": 1'), "unknown key 'input_dtypes'"),
    "format 3 as 2": (codec.encode(NEW).replace(b'"format": 3', b'"format": 2'), "key 'device'"),
    "text for bytes": (SAMPLE.replace(b"700", b'"1 GiB"'), "peak_bytes is not a whole number"),
    "unknown part": (SAMPLE.replace(b'{"forward": 0}', b'{"up": 0}'), "per_device is not an obj"),
    "endless run": (SAMPLE.replace(b"0..1,7", b"0..999999999"), "too many modules"),
    "backward run": (SAMPLE.replace(b"0..1,7", b"7..1"), "7..1} that goes backwards"),
    "no root": (SAMPLE.replace(b'"": {', b'"x": {'), "lacks the whole model's line"),
    "open conflict": (b"<<<<<<< HEAD\n" + SAMPLE, "starts at line 1 has no end"),
    "broken side": (b"<<<<<<< a\n" + SAMPLE + b"=======\n{\n>>>>>>> b\n", "one side of its merge"),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_damage_is_refused_with_its_place(name):
    content, said = DAMAGE[name]
    with pytest.raises(UnreadableBaseline, match=said):
        codec.decode(content)


def test_a_huge_file_or_a_pipe_is_refused(tmp_path):
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(1 << 40)
    with pytest.raises(UnreadableBaseline, match="64 MiB"):
        store.read(tmp_path / "huge")
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(UnreadableBaseline, match="not a regular file"):
        store.read(tmp_path / "pipe")


def test_nothing_is_written_that_could_not_be_read(tmp_path, monkeypatch):
    path = tmp_path / "test_a.json"
    path.write_bytes(SAMPLE)
    monkeypatch.setattr(codec, "LARGEST_FILE", len(SAMPLE))
    with pytest.raises(FlopsError, match="could not be read back.*depth="):
        store.replace(path, ENTRIES | {Key("test_more", "model"): MLP})
    assert path.read_bytes() == SAMPLE


def test_a_write_keeps_links_and_permissions(tmp_path):
    real, link = tmp_path / "real.json", tmp_path / "link.json"
    real.write_text("old")
    real.chmod(0o640)
    link.symlink_to(real)
    store.replace(link, ENTRIES)
    assert (link.is_symlink(), real.read_bytes(), real.stat().st_mode & 0o777) == (
        True,
        SAMPLE,
        0o640,
    )


def test_a_file_system_that_cannot_lock_a_folder(tmp_path, monkeypatch):
    def files_only(descriptor, operation):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EBADF, "Bad file descriptor")
        flock(descriptor, operation)

    flock = fcntl.flock
    monkeypatch.setattr(fcntl, "flock", files_only)
    with store.locked(tmp_path / "test_a.json"), pytest.raises(filelock.Timeout):
        filelock.FileLock(tmp_path / ".lock").acquire(timeout=0)


@given(st.dictionaries(st.tuples(st.text(), st.text()), st.text(min_size=1), max_size=4))
def test_any_names_survive_in_any_order(names):
    entries = {
        Key(*key): dataclasses.replace(
            MLP, modules={"": MLP.root, **{f"{path}.{i}": line(path, 1, 2, 1, 2) for i in (0, 1)}}
        )
        for key, path in names.items()
    }
    assert codec.decode(codec.encode(entries)).entries == entries
    assert codec.encode(dict(reversed(entries.items()))) == codec.encode(entries)


@given(st.integers(0, len(SAMPLE)), st.integers(0, 30), st.binary(max_size=4))
def test_a_changed_file_is_refused_or_loses_nothing(start, length, inserted):
    content = SAMPLE[:start] + inserted + SAMPLE[start + length :]
    with contextlib.suppress(UnreadableBaseline):
        baseline = codec.decode(content)
        if not baseline.needs_repair:
            assert json.loads(codec.encode(baseline.entries)) == json.loads(content)
