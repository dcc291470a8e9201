"""The page that explains a result to someone who has not seen the script, and the pictures beside it."""

import base64
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np
import pandas as pd

from infdim_bayes.core.dates import written
from infdim_bayes.inference.results import INTERVAL, NOT_CONVERGED, readable
from infdim_bayes.io.plotting import diagnostics, figure
from infdim_bayes.io.plotting.materials import size_word
from infdim_bayes.io.plotting.scene import Scene
from infdim_bayes.io.presentation import common_unit, with_unit
from infdim_bayes.io.results.export import numbers_table
from infdim_bayes.io.results.glossary import INTRODUCTIONS, MATERIALS, MEANINGS
from infdim_bayes.materials.result import Materials, printable

MAX_ROWS = 50
"""The most rows of a table on the page: about one screen."""
WORST_ROWS = 8
"""The number of measurements that are listed as fitting worst."""
HEADINGS = {
    "map": "estimate",
    "mean": "estimate",
    "mean_error": "its sampling error",
    "std": "standard deviation",
    "lower": "95 %: from",
    "upper": "to",
    "residual": "misfit / noise",
    "held_out_mean": "held-out mean",
    "held_out_std": "held-out standard deviation",
    "held_out_residual": "held-out residual",
    "p_value": "p-value",
    "t": "time",
}
"""The headings on the page of the columns that have other names in files."""
UNITS_OF = {
    "length_unit": ("x", "y", "z"),
    "time_unit": ("t",),
    "unit": (
        "measured",
        "predicted",
        "mean",
        "mean_error",
        "std",
        "lower",
        "upper",
        "held_out_mean",
        "held_out_std",
    ),
}
"""The unit in each of these columns holds for those others. If all rows share it, it goes into their headings."""
RESIDUALS = ("residual", "held_out_residual")
"""A table with one of these columns is sorted by its size."""
DIGITS = dict.fromkeys("xyz", 9) | dict.fromkeys(
    [*RESIDUALS, "std", "held_out_std", "mean_error", "p_value"], 3
)
"""The significant digits of the columns that do not get five. Map coordinates need nine."""


class Finding(NamedTuple):
    """A question that a reader asks first, with its answer and a grade: "good", "bad", or another for neither."""

    grade: str
    question: str
    answer: str


def write_report(folder: Path, scene: Scene, about: dict[str, Any]) -> None:
    """Write `report.html`, `overview.png` and, for chains, `traces.png`."""
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters["readable"] = _readable
    template = environment.from_string(Path(__file__).with_name("report.html").read_text(encoding="utf-8"))
    page = template.render(
        about=about,
        introduction=_introduction(about),
        findings=[
            *_findings(scene, about),
            *_findings_of_materials(scene),
            *_findings_of_decisions(_known_numbers(about)),
        ],
        pictures=_write_pictures(folder, scene),
        ranges=scene.ranges,
        arrays=_table(numbers_table(scene.arrays), MAX_ROWS) if scene.arrays else None,
        worst=None if scene.fit is None else _table(_worst_first(scene.fit), WORST_ROWS),
        materials={part: _materials_table(found) for part, found in scene.materials.items()},
        own_title=scene.result.title,
        own_table=None if scene.table is None else _table(_worst_first(scene.table), MAX_ROWS),
        meanings=MEANINGS,
    )
    (folder / "report.html").write_text(page, encoding="utf-8", errors="replace")


def _write_pictures(folder: Path, scene: Scene) -> dict[str, list[tuple[str, str, str]]]:
    """Write the picture files, and return the title, caption and embedded image of each panel, by its kind."""
    pictures: dict[str, list[tuple[str, str, str]]] = {}
    overview = []
    for panel in diagnostics.all_panels(scene):
        image = figure.pixels(figure.compose([panel]))
        pictures.setdefault(panel.kind, []).append((panel.title, panel.caption, _embedded(figure.png(image))))
        if panel.is_overview:
            overview.append(image)
    if overview:
        (folder / "overview.png").write_bytes(figure.png(figure.tiled(overview)))
    if (trace_plot := diagnostics.trace_plot(scene.result)) is not None:
        traces = figure.png(figure.pixels(trace_plot))
        (folder / "traces.png").write_bytes(traces)
        caption = "Some numbers at every draw, with a colour for each chain. The chains should overlap, and not drift."
        pictures["traces"] = [("Traces", caption, _embedded(traces))]
    return pictures


def _introduction(about: dict[str, Any]) -> str:
    """Return the sentences that say what kind of result this is."""
    subject = about["subject"]
    if subject == "map" and not about["summary"]["converged"]:
        return INTRODUCTIONS["last_iterate"]
    if subject == "gaussian" and about["assessment"]:  # a Gaussian that was judged against data
        return ""
    kinds = dict.fromkeys([about["kind"], subject])
    return " ".join(INTRODUCTIONS[kind] for kind in kinds if kind in INTRODUCTIONS)


def _embedded(png: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"


def _readable(value: object, digits: int = 4) -> str:
    """Return a value as the page shows it. Up to seven digits are written out before an exponent is used."""
    if value is None:
        return "default"
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if isinstance(value, pd.Timestamp | pd.Timedelta) or value is pd.NaT:
        return "" if value is pd.NaT else written(value)
    if not isinstance(value, float):
        return readable(value)
    if np.isnan(value):
        return ""
    if abs(value) >= 10**digits:
        digits = max(digits, 7)
    return f"{value + 0.0:.{digits}g}"  # adding zero turns -0 into 0


def _worst_first(table: pd.DataFrame) -> pd.DataFrame:
    """Return the rows by the size of their residuals, if they have any. Rows without names get their numbers."""
    for column in table.columns.intersection(RESIDUALS):
        table = table.sort_values(column, key=np.abs, ascending=False, kind="stable")
    is_named = "candidate" in table or ("name" in table and table["name"].notna().all())
    return table if is_named else table.rename_axis("row (from 0)").reset_index()


def _table(frame: pd.DataFrame, max_rows: int) -> dict[str, Any]:
    """Return the headings and the first rows of a table as texts, and the number of rows that are left out."""
    units = {column: unit for column in UNITS_OF if (unit := common_unit(frame, column))}
    unit_of = {name: unit for column, unit in units.items() for name in UNITS_OF[column]}
    shown = frame.head(max_rows).drop(columns=list(units))
    if {"measured", "censored", "limit"} <= set(shown):
        limits = shown.pop("censored") + shown.pop("limit").map(lambda limit: _readable(limit, 5))
        shown["measured"] = limits.astype(object).where(limits != "", shown["measured"])
    digits = [DIGITS.get(name, 5) for name in shown.columns]
    return {
        "head": [with_unit(HEADINGS.get(name, name), unit_of.get(name)) for name in shown.columns],
        "rows": [list(map(_readable, row, digits)) for row in shown.itertuples(index=False)],
        "left_out": max(len(frame) - max_rows, 0),
    }


def _materials_table(found: Materials) -> dict[str, Any]:
    """Return the table of the materials, without the intervals that no material has."""
    table = found.table().assign(name=list(map(printable, found.names)))
    head = {"name": "material", "presence": "probability that it is present"}
    for name, word in (("value", "value"), ("area", size_word(found))):
        ends = [f"{name}_{side}" for side in INTERVAL]
        if not (table[ends[0]] < table[ends[1]]).any():
            table = table.drop(columns=ends)
        head |= {name: word} | {end: HEADINGS[side] for end, side in zip(ends, INTERVAL, strict=True)}
    table = table.drop(columns=["presence"] * (found.method == "map"))
    return _table(table, len(table)) | {"head": [head[name] for name in table]}


def _findings_of_materials(scene: Scene) -> Iterator[Finding]:
    """Yield for each part with materials whether their probabilities can be trusted."""
    for part, found in scene.materials.items():
        question = f"Can the probabilities of the materials{f' of {part}' * bool(part)} be trusted?"
        if not found.converged:
            yield Finding("bad", question, f"No: {'; '.join(found.description.faults)}.")
        elif found.method in MATERIALS:
            yield Finding("open" if found.method == "map" else "good", question, MATERIALS[found.method])


def _known_numbers(about: dict[str, Any]) -> dict[str, Any]:
    """Return the numbers whose meaning the report knows. In a user's own result, the same names may mean anything."""
    if about["kind"] in INTRODUCTIONS or about["subject"] in INTRODUCTIONS:
        return about["summary"]
    return {name: value for name, value in about["summary"].items() if name in ("converged", "diagnosis")}


def _findings(scene: Scene, about: dict[str, Any]) -> Iterator[Finding]:
    """Yield the findings on the computation, on the fit and on the uncertainty."""
    summary, assessment = _known_numbers(about), about["assessment"] or {}
    question = "Did the computation converge?"
    if summary.get("converged"):
        yield Finding("good", question, "Yes.")
    elif "converged" in summary:
        reason = summary.get("diagnosis", "the search stopped early").removeprefix(f"{NOT_CONVERGED}: ")
        yield Finding("bad", question, f"No: {reason}. Do not rely on this result.")
    elif not scene.result.converged:
        yield Finding("bad", question, "No. Do not rely on this result.")
    if scene.fit is not None:
        yield _fit_finding(scene.fit["residual"].to_numpy())
        if "limit" in scene.fit and "censored" in scene.fit:
            yield _limits_finding(scene.fit[scene.fit["censored"] != ""], len(scene.fit))
    if "effective_dimension" in summary:
        answer = (
            f"The {summary['observations']} measurements determine about {summary['effective_dimension']:.0f} "
            "independent features of the unknown. The rest of the estimate comes from the prior."
        )
        yield Finding("open", "How much do the data tell?", answer)
    if "left_out" in summary:
        answer = "No. The budget ended first, so the spreads shown are upper bounds."
        if "variance_draws" in summary:
            answer = (
                f"Yes, but the spreads shown are estimated from {summary['variance_draws']} draws. Each has a "
                f"standard error of up to {50 * summary['variance_error']:.0f} %."
            )
        yield Finding("open", "Was all information in the data used?", answer)
    question = "Can the uncertainty be trusted?"
    if "grade" in assessment:
        yield Finding(assessment["grade"], question, assessment["verdict"])
    elif "effective_size" in summary and summary["converged"]:
        size = summary["effective_size"]
        answer = (
            f"Yes. The samples follow the posterior itself, and are worth {size:.0f} independent ones. So an estimate "
            f"is within about {1 / np.sqrt(size):.2g} standard deviations of the exact one, and a standard deviation "
            f"within about {100 / np.sqrt(2 * size):.0f} %."
        )
        yield Finding("good", question, answer)
    elif "caveats" in summary:
        yield Finding("open", question, " ".join(["It is approximate.", *summary["caveats"]]))
    elif "rank" in summary:  # only Gaussian approximations have one
        answer = "This was not checked. It is exact for a linear model with Gaussian noise; otherwise assess() tells."
        yield Finding("open", question, answer)


def _findings_of_decisions(summary: dict[str, Any]) -> Iterator[Finding]:
    """Yield the findings of a check of the fit, of a design, and of learned settings."""
    if (suspects := summary.get("suspects")) is not None:
        answer = f"Yes, the worst first: {', '.join(suspects)}." if suspects else "No."
        yield Finding("bad" if suspects else "good", "Do the other measurements contradict any?", answer)
    question = "What would the chosen sensors give?"
    if "information_gain" in summary:
        yield Finding("open", question, f"An expected {summary['information_gain']:.3g} nats of information.")
    if "variance_before" in summary:
        answer = (
            f"The variance would fall from {summary['variance_before']:.3g} to {summary['variance']:.3g}."
        )
        yield Finding("open", question, answer)
    if (undetermined := summary.get("undetermined")) is not None:
        answer = f"No: they do not bound {', '.join(undetermined)} on both sides." if undetermined else "Yes."
        yield Finding("bad" if undetermined else "good", "Do the data determine the settings?", answer)


def _fit_finding(residuals: np.ndarray) -> Finding:
    """Judge the root mean square of the residuals. That of pure noise is 1, with a standard error of 1 / sqrt(2 n).

    It passes within three standard errors, or within 5 %, since a noise level is seldom known better.
    """
    rms, question = np.sqrt(np.mean(residuals**2)), "Does the model fit the data?"
    facts = (
        f"The typical misfit is {rms:.2f} times the stated noise, and {np.sum(np.abs(residuals) > 3)} of "
        f"{len(residuals)} measurements are off by more than 3 times."
    )
    if rms <= 1 + max(3 / np.sqrt(2 * len(residuals)), 0.05):
        return Finding("good", question, f"Yes. {facts}")
    answer = f"Not within the noise. {facts} The model, the prior or the stated noise may be wrong."
    return Finding("bad", question, answer)


def _limits_finding(limits: pd.DataFrame, count: int) -> Finding:
    answer = (
        f"{len(limits)} of the {count} are only known to lie below or above a limit, and count as just that. "
        f"The model contradicts {np.sum(limits['residual'].abs() > 3)} of them by more than 3 times the noise."
    )
    return Finding("open", "Are any measurements detection limits?", answer)
