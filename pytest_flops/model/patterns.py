"""Patterns that select modules or weights by their dotted paths."""

from __future__ import annotations

import re


def module_pattern(pattern: str) -> re.Pattern[str]:
    """Compile a pattern, in which `*` stays within a segment of a path and `**` spans
    any number.
    """
    *leading, last = pattern.split(".")
    parts = [r"(?:[^.]*\.)*" if part == "**" else _segment(part) + r"\." for part in leading]
    return re.compile("".join(parts) + _segment(last), re.DOTALL)


def _segment(part: str) -> str:
    if part == "*":
        return "[^.]+"
    wildcards = {"*": "[^.]*", "**": ".*"}
    return "".join(wildcards.get(piece, re.escape(piece)) for piece in re.split(r"(\*\*?)", part))
