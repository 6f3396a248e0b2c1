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
from pytest_flops.baseline import codec, store
from pytest_flops.baseline.codec import UnreadableBaseline
from pytest_flops.baseline.entry import Entry, Key, Line

FORMATS = Path(__file__).with_name("formats")
SAMPLE = (FORMATS / "1.json").read_bytes()
MLP = Entry(
    inputs=((2, 8),),
    training=True,
    params=144,
    rules=1,
    libraries={"torch": "2.13"},
    reads_values=False,
    depth=None,
    modules={
        "": Line("Sequential", 544, 816, 512, 768),
        "10": Line("Linear", 272, 544, 256, 512),
        "2": Line("Linear", 272, 272, 256, 256),
    },
)
DECODE = Entry(
    inputs=((1, 128), ()),
    training=None,
    params=0,
    rules=1,
    libraries={"jax": "0.10", "flax": "0.12"},
    reads_values=True,
    depth=0,
    modules={"": Line("", 10**20 + 1, None, 4, None)},
)
ENTRIES = {Key("test_mlp", "model"): MLP, Key("TestNet::test_x[é]", "decode"): DECODE}


@pytest.mark.parametrize("version", range(1, codec.FORMAT + 1))
def test_every_released_format_opens_whole(version):
    assert store.read(FORMATS / f"{version}.json").entries == ENTRIES


def test_writing_gives_the_current_sample():
    assert codec.encode(ENTRIES) == (FORMATS / f"{codec.FORMAT}.json").read_bytes()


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
    "newer": (b'{"format": 2, "other": 1}', "newer format 2.*Upgrade"),
    "no format": (b'{"tests": {}}', "lacks 'format'"),
    "deep": (b"[" * 10**6, "nested too deeply"),
    "long number": (b"9" * 10**6, "thousands of digits"),
    "float": (SAMPLE.replace(b"544,", b"544.0,"), "'test_mlp' > 'model' > modules > '' > forward"),
    "negative": (SAMPLE.replace(b"144", b"-144"), "params is not a whole number"),
    "bool": (SAMPLE.replace(b"144", b"true"), "params is not a whole number"),
    "unknown key": (SAMPLE.replace(b'"params"', b'"mine": 1, "params"'), "unknown key 'mine'"),
    "repeated key": (SAMPLE.replace(b'"10"', b'"2"'), "'2' stands twice"),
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
            MLP, modules={"": MLP.root, path: MLP.root._replace(kind=path)}
        )
        for key, path in names.items()
    }
    assert codec.decode(codec.encode(entries)).entries == entries
    assert codec.encode(dict(reversed(entries.items()))) == codec.encode(entries)


@given(st.integers(0, len(SAMPLE)), st.integers(0, 30), st.binary(max_size=4))
def test_a_changed_file_is_refused_or_loses_nothing(start, length, inserted):
    content = SAMPLE[:start] + inserted + SAMPLE[start + length :]
    with contextlib.suppress(UnreadableBaseline):
        assert json.loads(codec.encode(codec.decode(content).entries)) == json.loads(content)
