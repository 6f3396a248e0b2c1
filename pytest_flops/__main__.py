"""`python -m pytest_flops diff`, which needs no framework."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from pytest_flops.baseline import codec, history
from pytest_flops.common.errors import FlopsError
from pytest_flops.common.text import plural, printable
from pytest_flops.gate.change import Change
from pytest_flops.render.changes import plain
from pytest_flops.render.markdown import markdown


def _main() -> int:
    parser = argparse.ArgumentParser(prog="python -m pytest_flops")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    summary = "Print what changed in this repository's baselines since a commit."
    diff = commands.add_parser("diff", help=summary, description=summary)
    diff.add_argument("ref", nargs="?", default="HEAD", metavar="GIT_REF", help="default: HEAD")
    diff.add_argument("--markdown", action="store_true", help="format it for a pull request")
    arguments = parser.parse_args()
    try:
        files, left_out = history.since(arguments.ref, Path.cwd())
    except FlopsError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        return 2
    changes = [
        Change(f"{test_file}::{key.test}", key.name, before.get(key), after.get(key))
        for test_file, before, after in files
        for key in codec.in_order(before | after)
    ]
    text = markdown(changes) if arguments.markdown else plain(changes)
    for path, reason in sorted(left_out.items()):
        print(printable(f"warning: {path} is left out: {reason}"), file=sys.stderr)
    if left_out:  # Whoever reads the output may never see the warnings, which go to stderr.
        places = plural(len(left_out), "link or submodule", "links or submodules")
        text += f"\n{places} could not be compared. The command's warnings say why.\n"
    encoding = "utf-8" if arguments.markdown else sys.stdout.encoding
    sys.stdout.buffer.write(text.encode(encoding, "backslashreplace"))
    return 0


if __name__ == "__main__":
    sys.exit(_main())
