"""The microwave measurements of the Institut Fresnel.

The first series is that of Belkebir and Saillard (2001), and the second that of Geffrin, Sabouroux and Eyraud (2005).
"""

import re
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.constants import speed_of_light

from infdim_bayes.errors import InputError
from infdim_bayes.extend import Array
from infdim_bayes.io.files import FilePath, reading
from infdim_bayes.io.observations.text_table import read_text
from infdim_bayes.physics.scattering.antennas import Complex, LineAntennas

MAX_BYTES = 2**26
COLUMNS = ("source", "receiver", "frequency", "Re total", "Im total", "Re incident", "Im incident")
SOURCE_COUNTS = (36, 18, 8)
NEAREST_ANGLE = np.radians(59.5)
"""No receiver is within 60 degrees of its source."""
IN_CAPITALS = r"(?<![A-Z])T[ME](?![A-Z])"
"""A polarization in a name or a header: as in dielTE_8f, and not in TEST or PLATE."""
IN_ANY_CASE = r"(?i)(?:(?<![^\W\d_])|(?<=diel|rect|lext|lint))t[me](?![a-z])"
"""One in a name whose case was changed: a word of its own, or the end of one of the institute's names."""


class Layout(NamedTuple):
    """The antennas of a series, which are evenly spaced on two circles from the x axis on. Radii are in metres."""

    series: int
    source_radius: float
    receiver_radius: float
    receivers: int
    sources: int


LAYOUTS = [
    Layout(*series, sources)
    for series in ((1, 0.72, 0.76, 72), (2, 1.67, 1.67, 360))
    for sources in SOURCE_COUNTS
]


@dataclass(frozen=True, eq=False)
class ScatteringData:
    """Measured scattered fields, for the time factor exp(-i omega t) and unit line sources.

    Attributes:
        frequencies: In hertz, rising.
        sources: The antennas that send.
        receivers: The antennas that read. For TE they are dipoles along their circle.
        values: A complex array of the shape (frequencies, sources, receivers), with NaN where nothing was measured.
        polarization: "TM" or "TE".
        series: That of the Institut Fresnel: 1 or 2.
        is_polarization_assumed: Whether the polarization is only the `default` of `read_fresnel`.
    """

    frequencies: Array
    sources: LineAntennas
    receivers: LineAntennas
    values: Complex
    polarization: str
    series: int = 1
    is_polarization_assumed: bool = False


def read_fresnel(
    path: FilePath, *, polarization: str | None = None, default: str | None = None
) -> ScatteringData:
    """Read and calibrate a file of the Institut Fresnel's first or second series. It does not communicate.

    The series, and whether it has 8, 18 or 36 sources, follow from the numbers of the receivers of each source.
    For each source and frequency, the data are scaled so that the incident field at the opposite receiver is a line
    source's.

    Args:
        path: The file, with or without its text header, of up to 64 MiB.
        polarization: "TM" or "TE". By default, the one in the file's name, or else in its header.
        default: The polarization of a file that states none. Without it, such a file is refused.

    Returns:
        The scattered fields, with the antennas and the frequencies that `Scattering` and `MediumScattering` take.

    Raises:
        InputError: Naming the line, if the file is damaged or truncated; or if the polarization is not known.
    """
    with reading(path, MAX_BYTES) as file:
        table, lines = _table(text := read_text(file))
        stated = polarization or _stated_polarization(file.name, text.split("\n")[: lines[0] - 1])
        polarization = str(stated or default).upper()
        if polarization not in ("TM", "TE"):
            raise InputError("its name does not show the polarization; pass that, as 'TM' or 'TE'")
        gigahertz, frequency_indices = np.unique(table[:, 2], return_inverse=True)
        if gigahertz[0] <= 0 or gigahertz[-1] > 100 or len(gigahertz) > 1000:
            raise InputError("the frequencies must be in GHz, between 0 and 100, and at most 1000 in number")
        layout = _layout(table[:, :2], lines)
        places = (frequency_indices, *(table[:, :2].T.astype(int) - 1))
        fields = np.full((2, len(gigahertz), layout.sources, layout.receivers), np.nan, complex)
        firsts = np.unique(np.ravel_multi_index(places, fields.shape[1:]), return_index=True)[1]
        if len(repeated := np.delete(lines, firsts)):
            raise InputError(
                f"line {repeated[0]} repeats the source, receiver and frequency of an earlier one"
            )
        fields[:, *places] = (table[:, [3, 5]] - 1j * table[:, [4, 6]]).T  # the file has exp(+i omega t)
        data = _calibrated(1e9 * gigahertz, fields[0], fields[1], polarization, layout)
        return replace(data, is_polarization_assumed=not stated)


def _stated_polarization(name: str, header: list[str]) -> str | None:
    """Return the one that the name states, or else the header. A text that has both states neither."""
    for pattern, text in ((IN_CAPITALS, name), (IN_ANY_CASE, name), (IN_CAPITALS, " ".join(header))):
        if len(found := {word.upper() for word in re.findall(pattern, text)}) == 1:
            return str(found.pop())
    return None


def _table(text: str) -> tuple[Array, np.ndarray]:
    """Return the rows of seven numbers, and the line of each. The header ends at the first of them."""
    rows: list[list[float]] = []
    lines, words = [], []
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip(" \t,;") or line.lstrip().startswith("#"):
            continue
        words = re.split(r"[\s;]+|,\s*(?=.*\.)", line.strip(" \t,;"))
        try:
            values = [float(word.replace(",", ".")) for word in words]
        except ValueError:
            values = []
        if len(values) == len(COLUMNS) and np.isfinite(values).all():
            rows.append(values)
            lines.append(number)
        elif rows or (len(words) == len(COLUMNS) and words[0].isdigit() and words[1].isdigit()):
            raise InputError(
                f"line {number} is damaged or truncated: it must have seven numbers, {', '.join(COLUMNS)}"
            )
    if not rows:
        raise InputError(f"there is no line of seven numbers: {', '.join(COLUMNS)}")
    # A file that is cut within its last number ends in one that is shorter than its neighbour.
    if (
        not text[-1].isspace()
        and "E" in words[-2].upper()
        and len(words[-1].lstrip("+-")) < len(words[-2].lstrip("+-"))
    ):
        raise InputError(f"line {lines[-1]} is truncated")
    return np.array(rows), np.array(lines)


def _layout(numbers: Array, lines: np.ndarray) -> Layout:
    """Return the layout in which these numbers of a source and a receiver, one pair for each line, are at home.

    A file does not state it. Its receivers stand on an arc opposite their source, which only the right one reproduces.
    """

    def strangers(layout: Layout) -> np.ndarray:
        return (numbers % 1 != 0) | (numbers < 1) | (numbers > [layout.sources, layout.receivers])

    def cosines(layout: Layout) -> Array:
        return np.cos(2 * np.pi * (numbers - 1) @ [1 / layout.sources, -1 / layout.receivers])

    possible = [each for each in LAYOUTS if not strangers(each).any()]
    on_arcs = [each for each in possible if cosines(each).max() < np.cos(NEAREST_ANGLE)]
    if LAYOUTS[0] in on_arcs:
        return LAYOUTS[0]
    if on_arcs:  # several, if the file has few of its sources
        return min(on_arcs, key=lambda each: cosines(each).mean())
    if LAYOUTS[0] in possible:
        return LAYOUTS[0]
    if complete := [each for each in possible if each.sources == len(np.unique(numbers[:, 0]))]:
        return complete[0]
    widest = next(each for each in LAYOUTS if each.series == 2)
    row, column = np.argwhere(strangers(LAYOUTS[0] if possible else widest))[0]
    raise InputError(
        f"line {lines[row]} has {COLUMNS[column]} {numbers[row, column]:g}, and the file fits neither series. The "
        "first numbers its receivers from 1 to 72 and the second from 1 to 360, round the whole circle. Both have up "
        "to 36 sources, and no receiver within 60 degrees of its source"
    )


def _calibrated(
    frequencies: Array, total: Complex, incident: Complex, polarization: str, layout: Layout
) -> ScatteringData:
    """Return the total field less the incident one, scaled to the field of unit line sources."""
    outward = [np.exp(2j * np.pi * np.arange(count) / count) for count in (layout.sources, layout.receivers)]
    to_sources, to_receivers, tangents = (
        each.view(float).reshape(-1, 2) for each in (*outward, 1j * outward[1])
    )
    sources = LineAntennas(layout.source_radius * to_sources)
    receivers = LineAntennas(
        layout.receiver_radius * to_receivers, directions=tangents if polarization == "TE" else None
    )
    numbers = np.arange(layout.sources)
    opposite = (
        numbers,
        (numbers * layout.receivers // layout.sources + layout.receivers // 2) % layout.receivers,
    )
    measured = incident[:, *opposite]
    if len(bad := np.argwhere(~(np.abs(measured) > 0) & ~np.isnan(total).all(axis=2))):
        raise InputError(
            f"source {bad[0, 1] + 1} has no incident field at the opposite receiver at "
            f"{frequencies[bad[0, 0]] / 1e9:g} GHz, so it cannot be calibrated; is the file truncated?"
        )
    with np.errstate(invalid="ignore"):  # a source may be at the place of another's receiver
        modelled = np.array(
            [receivers.read(sources, k)[opposite] for k in 2 * np.pi * frequencies / speed_of_light]
        )
        values = (total - incident) * (modelled / measured)[..., None]
    return ScatteringData(frequencies, sources, receivers, values, polarization, layout.series)
