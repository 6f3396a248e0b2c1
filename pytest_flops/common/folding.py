"""Many numbered paths as one label, such as `layers.{0..5}.mlp`, and back."""

from __future__ import annotations

import itertools
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence

from pytest_flops.common.text import natural

_LONGEST_INDEX = 9  # A number with more digits than this is no index.
_RUN = rf"[0-9]{{1,{_LONGEST_INDEX}}}(?:\.\.[0-9]{{1,{_LONGEST_INDEX}}})?"
_BRACES = re.compile(rf"(\{{\{{|\}}\}}|\{{{_RUN}(?:,{_RUN})*\}})")


def folded(paths: Iterable[str]) -> list[tuple[str, list[str]]]:
    """Return labels, each with exactly its paths. A label doubles a path's own braces."""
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
    """Tell whether a number counts repeats, as in `layers.3`. `fc1` and `fc2` are no repeats."""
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


def unfolded(label: str) -> list[str]:
    """Return the paths that a label stands for. `unfolded_size` tells how much that would be."""
    choices = []
    for index, piece in enumerate(_BRACES.split(label)):
        runs = _runs_in(piece) if index % 2 else []
        if not all(numbers for numbers, _ in runs):
            raise ValueError(f"has a run in {piece:.200} that goes backwards")
        spelt = [str(number).zfill(width) for numbers, width in runs for number in numbers]
        choices.append(spelt or [piece[0] if index % 2 else piece])
    return list(map("".join, itertools.product(*choices)))


def unfolded_size(label: str) -> tuple[int, int]:
    """Return how many paths a label stands for, and the most characters that one of them has."""
    paths, length = 1, 0
    for index, piece in enumerate(_BRACES.split(label)):
        if index % 2 and (runs := _runs_in(piece)):
            paths = min(paths * sum(len(numbers) or 1 for numbers, _ in runs), sys.maxsize)
            length += max(max(width, len(str(numbers.stop - 1))) for numbers, width in runs)
        else:
            length += len(piece)
    return paths, length


def _runs_in(braces: str) -> list[tuple[range, int]]:
    """Return the numbers and the width of each run in `{08..11,14}`. A doubled brace has none."""
    if braces in ("{{", "}}"):
        return []
    ends = (text.partition("..") for text in braces[1:-1].split(","))
    return [(range(int(first), int(last or first) + 1), len(first)) for first, _, last in ends]
