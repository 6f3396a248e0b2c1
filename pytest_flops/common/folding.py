"""Many numbered paths as one label, such as `layers.{0..5}.mlp`, and back."""

from __future__ import annotations

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from pytest_flops.common.text import natural

_LONGEST_INDEX = 9  # digits
_RUN = rf"[0-9]{{1,{_LONGEST_INDEX}}}(?:\.\.[0-9]{{1,{_LONGEST_INDEX}}})?"
_BRACES = re.compile(rf"(\{{\{{|\}}\}}|\{{{_RUN}(?:,{_RUN})*\}})")


def folded(paths: Iterable[str]) -> list[tuple[str, list[str]]]:
    """Labels, each with exactly the paths that it stands for. A path's own braces are doubled."""
    groups = {_split(path): [path] for path in sorted(paths, key=natural)}
    for position in range(max(map(len, groups), default=0) - 2, 0, -2):
        siblings: dict[tuple[str, ...], list[tuple[str, ...]]] = defaultdict(list)
        for parts in groups:
            is_index = position < len(parts) and _is_index(parts, position)
            key = (*parts[:position], "*", *parts[position + 1 :]) if is_index else parts
            siblings[key].append(parts)
        merged = {}
        for members in siblings.values():
            parts = members[0]
            if len(members) > 1:
                numbers = _runs([member[position] for member in members])
                parts = (*parts[:position], f"{{{numbers}}}", *parts[position + 1 :])
            merged[parts] = [path for member in members for path in groups[member]]
        groups = merged
    return [("".join(parts), members) for parts, members in groups.items()]


def _split(path: str) -> tuple[str, ...]:
    return tuple(re.split(r"([0-9]+)", path.replace("{", "{{").replace("}", "}}")))


def _is_index(parts: Sequence[str], position: int) -> bool:
    """`layers.3` and `Dense_3` number repeats; `fc1` and `fc2` are different layers."""
    before, number, after = parts[position - 1 : position + 2]
    stands_apart = not before or before[-1] in "._" or after.startswith(".")
    return stands_apart and len(number) <= _LONGEST_INDEX


def _runs(numbers: list[str]) -> str:
    runs: list[list[str]] = []
    for number in numbers:
        if runs and number == str(int(runs[-1][-1]) + 1).zfill(len(runs[-1][0])):
            runs[-1].append(number)
        else:
            runs.append([number])
    return ",".join(f"{run[0]}..{run[-1]}" if len(run) > 1 else run[0] for run in runs)


def unfolded(label: str, most: int) -> list[str]:
    """The paths that a label stands for. More than `most` of them are a ValueError."""
    pieces = _BRACES.split(label)
    runs = {
        index: [_run(text) for text in piece[1:-1].split(",")]
        for index, piece in enumerate(pieces)
        if index % 2 and piece not in ("{{", "}}")
    }
    if math.prod(sum(len(numbers) for numbers, _ in found) for found in runs.values()) > most:
        raise ValueError("stands for too many modules")
    choices = [
        [str(number).zfill(width) for numbers, width in runs[index] for number in numbers]
        if index in runs
        else [piece[0] if index % 2 else piece]
        for index, piece in enumerate(pieces)
    ]
    return list(map("".join, itertools.product(*choices)))


def _run(text: str) -> tuple[range, int]:
    """The numbers of `08..11`, and their width."""
    first, _, last = text.partition("..")
    numbers = range(int(first), int(last or first) + 1)
    if not numbers:
        raise ValueError(f"has the run {text}, which goes backwards")
    return numbers, len(first)
