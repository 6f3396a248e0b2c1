"""The package's exceptions and warnings."""

from __future__ import annotations

import contextlib
import difflib
from collections.abc import Iterable, Iterator


class FlopsError(Exception):
    """The base of every error that pytest-flops raises."""

    __module__ = "pytest_flops"


class ArgumentError(FlopsError, ValueError, TypeError):
    """An argument, option or amount that cannot be used."""


class UnknownModuleError(FlopsError, KeyError):
    """A path that names no module of the report."""

    def __str__(self) -> str:
        return str(self.args[0])  # KeyError would print the message in quotes.


class UncountedWarning(UserWarning):
    """The count leaves out operations whose cost is unknown."""

    __module__ = "pytest_flops"


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that names the closest choice, or nothing if none is close."""
    close = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def reject_unknown(given: Iterable[str], known: Iterable[str], what: str) -> None:
    choices = list(known)
    for name in given:
        if name not in choices:
            raise ArgumentError(
                f"{name!r} is not {what}.{did_you_mean(str(name), choices)} "
                f"The choices are: {', '.join(choices)}."
            )


@contextlib.contextmanager
def note_backward_failure() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(
            "This was raised while counting the backward pass. To count the forward pass alone, "
            "use .using(backward=False)."
        )
        raise
