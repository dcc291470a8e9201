"""Units in the names of columns, and in rows of their own. They are labels, and no number is converted by them."""

import re

from infdim_bayes.core.dates import length_of
from infdim_bayes.io.observations.entries.dates import ZONES

_PREFIXED = (
    r"[pnµμumcdhkg]?(?:m|g|l|s|pa|bar|hz|mol|bq|ci|eq|gal|ohm\.?m?|Ω\.?m?|met(?:er|re)s?|gram|lit(?:er|re))"
)
_WORDS = (
    r"[nµμumk][vatwnj]|ft|feet|foot|inch(?:es)?|mi|d|days?|h|hrs?|hours?|min|minutes?|sec|seconds?|yr|years?|weeks?"
    r"|%|‰|percent|pp[mbt]|psi|psu|cfs|gpm|[nf][tn]u|cfu|mpn|°[cfk]?|deg(?:rees?)?[cfk]?|celsius|kelvin"
    r"|[mc]+h2o|(?:m|ft)(?:am?sl|bg[ls]|a?od|ahd|nap|nh?n)"
)
_FACTOR = re.compile(rf"(?:{_PREFIXED}|{_WORDS})(?:\^?-?\d|⁻?[¹²³])?", re.IGNORECASE)
_BRACKETED = re.compile(r"(.*?)[\s_,]*(?:\[([^\[\]]*)\]|\(([^()]*)\))")
_SEPARATOR = re.compile(r"\s*[,/_]\s*|\s+(?:in\s+)?")
_OF_DATES = re.compile(
    r"(utc|gmt)\b.*|(dd|mm|tt|jj|yy|jjjj|yyyy)[-/.].*|hh:mm.*|ts|\w+ since \d.*"
    r"|local( time)?|iso[ -]?8601|months",
    re.IGNORECASE,
)

MAX_NAME = 200
"""No unit is sought in a longer text. It is a generous bound on the name of a column."""


def is_unit(text: str) -> bool:
    """Return whether a text is a product or a quotient of usual units, such as "mg/L"."""
    return all(map(_FACTOR.fullmatch, re.split(r"[/*·\s]+", text)))


def starts_with_unit(text: str) -> bool:
    """Return whether a text starts with a usual unit, as "m a.s.l." and "cfu/100 mL" do."""
    return bool(_FACTOR.fullmatch(re.split(r"[/*·\s]", text)[0]))


def describes_time(unit: str) -> bool:
    """Return whether this is a unit of time, a time zone, or a pattern of dates such as "dd/mm/yyyy"."""
    is_zone = len(unit) > 1 and unit.isupper() and unit.lower() in ZONES
    return length_of(unit) is not None or is_zone or bool(_OF_DATES.fullmatch(unit))


def without_brackets(text: str) -> str:
    """Return the entry of a row of units without the brackets around it. A dash stands for no unit."""
    text = text[1:-1].strip() if text[:1] + text[-1:] in ("()", "[]") else text
    return "" if text in ("-", "--") else text


def split_unit(name: str, is_time: bool = False) -> tuple[str, str]:
    """Return the name of a column without its unit, and that unit or else "".

    Anything in closing brackets is a unit. Otherwise it must be a usual one, as in "x_km" or "Temp, °C". A unit of
    time then counts only if the column `is_time`, since "level_min" is a minimum.
    """
    if len(name) > MAX_NAME:
        return name, ""
    stem, unit = name, ""
    if (match := _BRACKETED.fullmatch(name)) and match[1]:
        stem, unit = match[1], without_brackets((match[2] or match[3] or "").strip())
        if starts_with_unit(unit):
            return stem, unit
    for separator in _SEPARATOR.finditer(stem, 1):
        rest = stem[separator.end() :].replace("_per_", "/").replace("_", "/")
        if describes_time(rest) if is_time else is_unit(rest) and length_of(rest) is None:
            return stem[: separator.start()], rest
    return stem, unit
