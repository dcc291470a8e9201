"""Models with dates, durations and units, and what results show of them."""

import datetime as dt

import numpy as np
import pandas as pd
import pytest
import ufl
import xarray as xr
from dolfinx import fem, mesh
from numpy.testing import assert_allclose

import infdim_bayes as ib

DAYS = pd.date_range("2021-03-27", periods=5, freq="D")
NOON = pd.Timestamp("2021-03-28 12:00")
AT_NOON = (1.25**-1 + 1.25**-2) / 2  # implicit Euler, between the first step and the second


@pytest.fixture(scope="module")
def decay(comm):
    space = fem.functionspace(mesh.create_unit_interval(comm, 4), ("Lagrange", 1))
    supply = fem.Constant(space.mesh, 0.0)

    def step(u, u_old, m, v, t, dt):
        return ((u - u_old) / dt + 0.25 * ufl.exp(m) * u - supply) * v * ufl.dx

    def decay(times, at, inflow=None, **options):
        sensors = at if isinstance(at, ib.Points) else ib.Points([0.5], times=at)
        options |= {"initial": 1.0, "schedule": None if inflow is None else {supply: inflow}}
        return ib.TransientPDE(step, state=space, parameter=space, times=times, observe=sensors, **options)

    decay.space = space
    return decay


def test_points_take_dates_and_durations_of_any_kind():
    for dates in (
        DAYS,
        DAYS.to_numpy("M8[D]"),
        list(DAYS.date),
        list(DAYS.to_numpy()),
        pd.Series(DAYS, dtype="category"),
        xr.DataArray(DAYS),
        xr.date_range("2021-03-27", periods=5, use_cftime=True),
        DAYS.strftime("%Y-%m-%d"),
    ):
        assert list(ib.Points(range(5), times=dates)[1:].times) == list(DAYS[1:])
    assert list(ib.Points([0, 1], times=NOON).table()["t"]) == [NOON] * 2
    spans = ib.Functionals(lambda u, m: u, times=[np.timedelta64(1, "D"), dt.timedelta(hours=1)]).times
    assert spans.total_seconds().tolist() == [86400, 3600]
    assert ib.Points([0, 1], times=["2021-03-01T01+01:00", "2021-03-01T02+02:00"]).times.nunique() == 1


@pytest.mark.parametrize(
    ("times", "message"),
    [
        ([NOON, pd.NaT], "no date or duration in row 1"),
        ([1.0, np.timedelta64(3, "ns")], "stands among another kind"),
        ([NOON, NOON.tz_localize("UTC")], "some have an offset"),
        (["01/02/2021"] * 2, "is not a date like"),
        (np.array([1, 2], "m8[M]"), "cannot be taken as dates or durations"),
        (DAYS[:2].to_period("D"), "to_timestamp"),
        (xr.date_range("2021-03-01", periods=2, calendar="noleap", use_cftime=True), "usual calendar"),
        (DAYS, "there are 2 sensors"),
    ],
)
def test_doubtful_times(times, message):
    with pytest.raises(ib.InputError, match=message):
        ib.Points([0, 1], times=times)


@pytest.mark.split
def test_every_spelling_gives_the_decay_of_implicit_euler(decay):
    hours, in_utc = np.arange(0, 97, 24).astype("m8[h]"), DAYS.tz_localize("UTC")
    for times, at, options in [
        (DAYS, NOON, {}),
        (DAYS, NOON - DAYS[0], {"time_unit": np.timedelta64(24, "h")}),
        (DAYS, ib.Points([0.5], times=44283.5, units={"t": "days since 1899-12-30"}), {}),
        (hours, np.timedelta64(36 * 60, "m"), {}),
        (range(5), ib.Points([0.5], times=36, units={"t": "hours"}), {}),
        (range(-1, 4), NOON, {"start": "2021-03-28"}),
        (in_utc, "2021-03-28T14:00+02:00", {}),
    ]:
        model = decay(times, at, **{"time_unit": "day"} | options)
        assert_allclose(model(0.0), AT_NOON)
    assert (model.times.tolist(), list(model.dates)) == ([0, 1, 2, 3, 4], list(in_utc))
    assert decay([0, 96], 36, time_unit="h", start=DAYS[0]).sensors.table()["t"][0] == NOON
    assert decay(DAYS.tz_localize("Europe/Berlin"), dt.timedelta(1), time_unit="hours").times.tolist() == [
        0,
        24,
        47,
        71,
        95,
    ]


def test_a_series_in_the_schedule(decay):
    inflow = pd.Series([4.0, 0.0], DAYS[[4, 0]])
    assert_allclose(decay(DAYS, DAYS[2], inflow, time_unit="D")(0.0), ((1 + 1) / 1.25 + 2) / 1.25)
    with pytest.raises(ib.InputError, match=r"must reach from 2021-03-28, .* to 2021-03-31"):
        decay(DAYS, NOON, inflow[1:], time_unit="D")


@pytest.mark.parametrize(
    ("times", "at", "options", "message"),
    [
        (DAYS, 44283.5, {"time_unit": "s"}, "plain numbers"),
        (DAYS, NOON, {}, "pass time_unit="),
        (range(5), dt.timedelta(1), {}, "pass time_unit="),
        (range(5), NOON, {"time_unit": "day"}, "start="),
        (DAYS, NOON, {"time_unit": "m"}, "time_unit must be"),
        (DAYS, NOON.tz_localize("UTC"), {"time_unit": "day"}, "Give both a time zone"),
        (DAYS[::-1], NOON, {"time_unit": "day"}, "2021-03-30 follows 2021-03-31"),
        (DAYS[2:], NOON, {"time_unit": "day"}, "2021-03-28 12:00:00, but the model runs from 2021-03-29 to"),
        (DAYS, ib.Points([0.5], times=1, units={"t": "months"}), {"time_unit": "day"}, "cannot be converted"),
    ],
)
def test_times_that_cannot_be_counted(decay, times, at, options, message):
    with pytest.raises(ib.InputError, match=message):
        decay(times, at, **options)


def test_a_steady_model_takes_one_date(decay):
    def steady(dates):
        sensors, space = ib.Points([0.2, 0.4], times=dates.tz_localize("UTC")), decay.space
        return ib.SteadyPDE(
            lambda u, m, v: (u - m) * v * ufl.dx, state=space, parameter=space, observe=sensors
        )

    assert_allclose(steady(DAYS[:1])(3.0), 3.0)
    with pytest.raises(ib.InputError, match="several times"):
        steady(DAYS[:2])


def labels(figure):
    return (
        {label for axes in figure.axes for label in (axes.get_xlabel(), axes.get_ylabel())}
        if figure
        else None
    )


@pytest.mark.thorough
@pytest.mark.split
def test_results_show_dates_units_and_limits_after_saving(comm, folder, decay):
    dates = DAYS.tz_localize("Europe/Berlin")
    wide = {
        "date": dates[1:],
        "A [g/L <b>$\\a$]": [0.8, 0.65, 0.5, "<0.45"],
        "B [g/L <b>$\\a$]": [">0.7", 0.63, 0.52, 0.4],
    }
    data = ib.read_observations(wide, places={"name": ["A", "B"], "x (km)": [0.25, 0.75]})
    model = decay(dates, data.sensors, time_unit="day")
    prior = ib.MaternPrior(decay.space, std=0.5, length=1.0)
    posterior = ib.Posterior(prior, model, ib.GaussianNoise(data.values, std=0.02))
    result = ib.laplace(posterior)
    ib.save(folder / "fit", result)
    page = (folder / "fit" / "report.html").read_text()
    for text in (
        "2021-03-31 00:00:00+02:00",
        "measured (g/L &lt;b&gt;$\\a$)",
        "x (km)",
        "<td>&lt;0.45</td>",
        "2 of the 8",
    ):
        assert text in page
    again = ib.read_observations(folder / "fit" / "fit.csv", columns={"value": "measured"})
    assert (again.values.tolist(), list(again.sensors.times)) == (
        data.values.tolist(),
        list(data.sensors.times),
    )
    assert again.units["value"] == "g/L <b>$\\a$"
    shown = labels(ib.plot(ib.load(folder / "fit", posterior)))
    assert comm.rank or shown >= {
        "x (km)",
        "date (Europe/Berlin)",
        "reading (g/L <b>$\\a$)",
        "predicted value (g/L <b>$\\a$)",
    }
    shown = labels(ib.plot(ib.load(folder / "fit", comm=comm), kind="fields"))
    assert comm.rank or "x (km)" in shown
    for name, each in (("check", ib.check_fit(result)), ("prediction", ib.predict(result, model))):
        ib.save(folder / name, each)
        loaded = ib.load(folder / name, posterior)
        pd.testing.assert_frame_equal(loaded.table(), each.table())
        assert list(loaded.table()["t"]) == list(data.sensors.times)
        ib.export(folder / f"{name}.xlsx", loaded)
    check = ib.load(folder / "check", posterior)
    assert check.table()["censored"].tolist() == data.values.marks.tolist()
    if figure := ib.plot(check):
        counts = {line.get_marker(): len(line.get_xdata()) for line in figure.axes[0].lines}
        assert [counts[marker] for marker in ".v^"] == [6, 1, 1]
    later = decay(dates + pd.Timedelta(hours=1), data.sensors, time_unit="day")
    with pytest.raises(ib.InputError, match="another"):
        ib.load(folder / "fit", ib.Posterior(prior, later, posterior.likelihood)).summary()


@pytest.mark.thorough
def test_a_checkpoint_knows_its_dates_and_limits(folder, decay):
    def search(dates=DAYS[1:3], values=(0.8, "<0.6")):
        model = decay(DAYS, ib.Points([0.2, 0.7], times=dates), time_unit="day")
        prior = ib.MaternPrior(decay.space, std=0.5, length=1.0)
        posterior = ib.Posterior(prior, model, ib.GaussianNoise(ib.Censored(values), std=0.02))
        return ib.find_map(posterior, checkpoint=folder / "run").summary()["cost"]

    assert_allclose(search(), search())
    for change in ({"dates": DAYS[2:4]}, {"values": (0.8, 0.6)}):
        with pytest.raises(ib.InputError, match="another"):
            search(**change)
