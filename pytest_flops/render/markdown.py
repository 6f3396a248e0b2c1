"""Changes as Markdown, for a pull request."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence

from pytest_flops.baseline.entry import PASSES
from pytest_flops.common.text import printable
from pytest_flops.gate.change import Change, Result
from pytest_flops.gate.movers import MOST_ROWS
from pytest_flops.render.changes import FIGURES, overview, tally

_MOST_EXPLAINED = 25  # a comment on a pull request holds 65,536 characters


def markdown(changes: Sequence[Change], results: Sequence[Result] = ()) -> str:
    moved, still = overview(changes)
    blocks = ["## FLOPs", tally(changes, sum(result.has_failed for result in results))]
    if moved:
        blocks.append(_measurements(moved))
    explained = [change for change in moved if change.status == "changed"]
    for change in explained[:_MOST_EXPLAINED]:
        blocks.extend(_explanation(change))
    if listed := [line for result in results for line in _findings(result)]:
        blocks += ["### Findings", "\n".join(listed)]
    if still:
        summary = f"<details><summary>{len(still)} without a change</summary>"
        blocks += [summary, _measurements(still), "</details>"]
    return "\n\n".join(blocks) + "\n"


def _measurements(changes: Iterable[Change]) -> str:
    rows = [
        (_code(change.title), change.status, *map(change.described, FIGURES)) for change in changes
    ]
    return _table(("test", "status", *FIGURES), rows, text_columns=2)


def _explanation(change: Change) -> Iterator[str]:
    rows = []
    for which in PASSES:
        movers = change.movers(which)
        rows += [(_code(row.label), which, *row.cells()) for row in movers[:MOST_ROWS]]
        if len(movers) > MOST_ROWS:
            rows.append((f"and {len(movers) - MOST_ROWS} more", which, "", "", ""))
    remarks = [f"- {_text(remark)}" for remark in change.remarks()]
    if rows or remarks:
        yield f"### {_code(change.title)}"
    if remarks:
        yield "\n".join(remarks)
    if rows:
        yield _table(("module", "pass", "before", "after", "change"), rows, text_columns=2)


def _findings(result: Result) -> Iterator[str]:
    title = _code(result.change.title)
    for finding in result.findings:
        yield f"- {title}: {'note' if finding.is_note else '**failed**'}: {_text(finding.headline)}"
    if not result.findings:  # what the marker allows is still missing from the figures
        for op in dict.fromkeys(item["op"] for item in result.document["uncounted"]):
            yield f"- {title}: leaves out {_code(op)}"


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int) -> str:
    rule = [":--"] * text_columns + ["--:"] * (len(headings) - text_columns)
    return "\n".join(f"| {' | '.join(row)} |" for row in (headings, rule, *rows))


def _code(name: str) -> str:
    """In a code span nothing is markup, a link or a mention. A few characters would end it."""
    name = printable(name)
    if re.search(r"[`|<>&\\]|\]\(|^ | $", name):
        return f"<code>{_entities(name, r'[^A-Za-z0-9 ]')}</code>"
    return f"`{name}`"


def _text(sentence: str) -> str:
    """Our own words around users' names: any word that could be markup becomes code."""
    words = printable(sentence).split(" ")
    is_plain = re.compile(r"->|[(+-]*[A-Za-z0-9%,'?-]*(?:[0-9.,]*[0-9]%?)?[).,:]*").fullmatch
    return " ".join(word if is_plain(word) else _code(word) for word in words)


def _entities(text: str, pattern: str) -> str:
    return re.sub(pattern, lambda match: f"&#{ord(match[0])};", text)
