"""The two versions of a JSON file that git left with merge markers."""

from __future__ import annotations

import re

_OPENING = re.compile(r"^<{7,}(?=\s|$)", re.MULTILINE)
# This maps each part of a conflict to the markers that may end it, and to the part that follows.
_NEXT = {
    "ours": {"|": "base", "=": "theirs"},
    "base": {"=": "theirs"},
    "theirs": {">": "both"},
}


def sides(text: str) -> tuple[str, str] | None:
    """Return our version and theirs, or None for a file without conflict markers."""
    if "<<<<<<<" not in text or not _OPENING.search(text):
        return None
    ours, theirs = [], []
    part, size, opened_at = "both", 0, 0
    for number, line in enumerate(text.split("\n"), start=1):
        marker = line.partition(" ")[0].rstrip()
        if part == "both" and _OPENING.match(line):
            part, size, opened_at = "ours", len(marker), number
        elif part != "both" and marker == line[:1] * size and line[:1] in _NEXT[part]:
            part = _NEXT[part][line[0]]
        # The other side's lines become blank, so that a JSON error names the right line.
        is_marker = marker == line[:1] * size and line[:1] in "<|=>"
        ours.append(line if part in ("both", "ours") and not is_marker else "")
        theirs.append(line if part in ("both", "theirs") and not is_marker else "")
    if part != "both":
        raise ValueError(f"the merge conflict that starts at line {opened_at} has no end marker")
    return _with_commas_mended(ours), _with_commas_mended(theirs)


def _with_commas_mended(lines: list[str]) -> str:
    """Repair the commas: git merges by line, so a member may have gained or lost its own."""
    mended, following = [], "}"
    for line in reversed(lines):
        text = line.rstrip().removesuffix(",")
        if text.strip():
            needs_comma = text[-1] not in "{[:" and following not in "}]"
            text, following = text + "," * needs_comma, text.lstrip()[0]
        mended.append(text)
    return "\n".join(reversed(mended))
