"""Changes as Markdown, for a pull request."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence

from pytest_flops.baseline.figures import ALWAYS_RECORDED, RECORDED
from pytest_flops.common.text import printable
from pytest_flops.gate.attribution import MOST_ROWS
from pytest_flops.gate.change import Change
from pytest_flops.render.changes import (
    ESTIMATES,
    Result,
    explanations,
    overview,
    recorded_estimate,
    tally,
)

# A comment on a pull request holds 65,536 characters, and a step's summary holds more.
LARGEST_REPORT = 65_000  # This limit is in bytes.
_MOST_EXPLAINED = 25
_LONGEST_NAME = 300
_LONGEST_SENTENCE = 1000


def markdown(changes: Sequence[Change], results: Sequence[Result] = ()) -> str:
    """Return the whole report if it fits a comment, and otherwise its most important rows."""
    moved, still = overview(changes)
    heading = ["## FLOPs", tally(changes, sum(result.has_failed for result in results))]
    findings = _findings(results)
    estimates = _estimates(moved, results)
    # No row is shorter than 30 bytes, so it is no use to try more rows than this.
    most = min(max(len(changes), len(findings)), LARGEST_REPORT // 30)
    while True:
        blocks = list(heading)
        if estimates:
            shown = min(most, _MOST_EXPLAINED)  # A long list must not bury the failures.
            blocks += ["\n".join(estimates[:shown]), *_left_out(len(estimates) - shown)]
        if findings:
            blocks += ["\n".join(findings[:most]), *_left_out(len(findings) - most)]
        blocks += _moved(moved, most)
        if still:
            # Unchanged measurements are left out first, since they have nothing to review.
            room = max(most - len(moved), 0)
            summary = f"<details><summary>{len(still)} without a change</summary>"
            blocks += [summary, *_measurements(still, room), "</details>"]
        text = "\n\n".join(blocks) + "\n"
        if len(text.encode("utf-8", "backslashreplace")) <= LARGEST_REPORT or not most:
            return text
        most = most * 3 // 4


def _estimates(moved: Sequence[Change], results: Sequence[Result]) -> list[str]:
    """List the time and the memory of each measurement on a named device, failures first."""
    ranked = sorted(results, key=Result.rank)
    counted = [(result.change, result.document["estimate"]) for result in ranked]
    pairs = counted or [(change, recorded_estimate(change)) for change in moved]
    return [f"- {_code(change.title)}: {_text(text)}" for change, text in pairs if text]


def _left_out(number: int) -> list[str]:
    advice = "The HTML and JSON reports, and `diff` without `--markdown`, have no limit."
    return [f"{number} more did not fit. {advice}"] if number > 0 else []


def _moved(changes: Sequence[Change], most: int) -> Iterator[str]:
    yield from _measurements(changes, most)
    explained = [change for change in changes if change.status == "changed"]
    for change in explained[: min(most, _MOST_EXPLAINED)]:
        yield from _explanation(change)


def _measurements(changes: Sequence[Change], most: int) -> Iterator[str]:
    shown = changes[:most]
    if shown:
        present = {name for change in shown for name in change.quantities}
        columns = [
            name
            for name in sorted(RECORDED, key=lambda name: name != "seconds")
            if name in present
            and (name in ALWAYS_RECORDED or any(any(change.figures(name)) for change in shown))
        ]
        rows = [
            (_code(change.title), change.status, *(_text(change.described(n)) for n in columns))
            for change in shown
        ]
        headings = [f"{name} (estimate)" if name in ESTIMATES else name for name in columns]
        yield _table(("test", "status", *headings), rows, text_columns=2)
        if zero := [f"`{name}`" for name in RECORDED if name in present and name not in columns]:
            yield f"These are 0 throughout: {', '.join(zero)}."
    yield from _left_out(len(changes) - most)


def _explanation(change: Change) -> Iterator[str]:
    rows = []
    for name, modules in explanations(change).items():
        rows += [(_code(row.label), _text(name), *row.cells()) for row in modules[:MOST_ROWS]]
        if len(modules) > MOST_ROWS:
            rows.append((f"and {len(modules) - MOST_ROWS} more", _text(name), "", "", ""))
    remarks = [f"- {_text(remark)}" for remark in change.remarks()]
    if rows or remarks:
        yield f"### {_code(change.title)}"
    if remarks:
        yield "\n".join(remarks)
    if rows:
        yield _table(("module", "quantity", "before", "after", "change"), rows, text_columns=2)


def _findings(results: Sequence[Result]) -> list[str]:
    """List failures before notes, so that they are the last to be left out."""
    failures, notes = [], []
    for result in results:
        title = _code(result.change.title)
        for finding in result.findings:
            if finding.is_note:
                notes.append(f"- {title}: note: {_text(finding.headline)}")
            else:
                failures.append(f"- {title}: **failed**: {_text(finding.headline)}")
        told = " ".join(finding.headline for finding in result.findings)
        for op in dict.fromkeys(item["op"] for item in result.document["uncounted"]):
            # An operation that the marker allows has no finding, but the figures still lack it.
            if f"{op} in " not in told:
                notes.append(f"- {title}: leaves out {_code(op)}")
    return [*failures, *notes]


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int) -> str:
    rule = [":--"] * text_columns + ["--:"] * (len(headings) - text_columns)
    return "\n".join(f"| {' | '.join(row)} |" for row in (headings, rule, *rows))


def _code(name: str) -> str:
    """Put a name in a code span, where nothing is markup, a link or a mention.

    Some characters would end the span or the table's cell, so such a name is written in entities.
    """
    name = printable(name)
    if len(name) > _LONGEST_NAME:
        name = f"{name[: _LONGEST_NAME // 2]}...{name[-_LONGEST_NAME // 2 :]}"
    if re.search(r"[`|<>&\\]|\]\(|^ | $", name):
        return f"<code>{_entities(name, r'[^A-Za-z0-9 ]')}</code>"
    return f"`{name}`"


def _text(sentence: str) -> str:
    """Write a sentence that holds users' names. Any word that could be markup becomes code."""
    words = printable(sentence)[:_LONGEST_SENTENCE].split(" ")
    is_plain = re.compile(r"->|[(+-]*[A-Za-z0-9%,'?-]*(?:[0-9.,]*[0-9]%?)?[).,:;]*").fullmatch
    return " ".join(word if is_plain(word) else _code(word) for word in words)


def _entities(text: str, pattern: str) -> str:
    return re.sub(pattern, lambda match: f"&#{ord(match[0])};", text)
