"""Text files that hold nothing but numbers, which are the default input and output of a separate program."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

import numpy as np

from infdim_bayes.core.models.callable import Values
from infdim_bayes.runtime.checks import Array

_NUMBER = re.compile(
    r"(?:([1-9]\d{0,6})\*)?([+-]?(?!\d+[+-])(?:\d+\.?\d*|\.\d+))(?:[edq]([+-]?\d+)|([+-]\d{3}))?",
    re.IGNORECASE | re.ASCII,
)
"""Fortran writes 1.5D+02, leaves out the letter before an exponent of three digits, and may write 3*0.5 for three."""
_TOUCHING = re.compile(r"(?<=[\d.])(?=[+-]\d*\.)")
"""In columns of a fixed width, a sign may take the place of the space between two numbers."""
_TEXT = rb"[\t\r\n -~]*"
_COMMENT = re.compile(r"(^|\s)#.*")
"""A # within a word starts none: some compilers print an overflow as 1.#INF."""


def flattened(parameter: Values) -> Array:
    """Return all numbers of a parameter, part after part."""
    parts = parameter.values() if isinstance(parameter, Mapping) else [parameter]
    return np.concatenate([np.ravel(part) for part in parts])


def write_numbers(parameter: Values, path: Path) -> None:
    """Write one number on each line, with all its digits."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{number!r}\n" for number in flattened(parameter).tolist()))


def read_numbers(*paths: Path) -> Array:
    """Return all numbers of these files, line by line. What follows a # is a comment.

    Raises:
        ValueError: If there is anything else, or an empty field, or a comma that may be a decimal mark.
    """
    numbers = []
    for path in paths:
        lines = path.read_text(encoding="utf-8-sig", errors="replace").splitlines()
        lines = [_COMMENT.sub("", line).strip().rstrip(",; \t") for line in lines]
        text = "".join(lines)
        commas_separate = "." in text and ";" not in text
        separator = re.compile(r"\s*,\s*|\s+" if commas_separate else r"\s*;\s*|\s*,\s+|\s+")
        for row, line in enumerate(lines, 1):
            for word in separator.split(_TOUCHING.sub(" ", line)) if line else ():
                if (match := _NUMBER.fullmatch(word.strip('"'))) is None:
                    raise ValueError(
                        f"line {row} of {path.name} has {word[:40]!r}, which is not a number. A file with more than "
                        "numbers, or with decimal commas, needs a function as read="
                    )
                numbers += [float(f"{match[2]}e{match[3] or match[4] or 0}")] * int(match[1] or 1)
    return np.array(numbers)


def ending(path: Path) -> Literal["line", "number", "other"]:
    """Return whether a file is text that ends with a whole line, or with what may be the first part of a number."""
    with path.open("rb") as stream:
        stream.seek(max(path.stat().st_size - 64, 0))
        tail = stream.read()
    if re.fullmatch(_TEXT + rb"\n", tail):
        return "line"
    return "number" if re.fullmatch(_TEXT + rb"[\d.][EeDd]?[+-]?", tail) else "other"
