"""Dates and durations are refused wherever a number is taken that is not a time."""

import datetime

import netCDF4
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from dolfinx import fem, mesh

import infdim_bayes as ib

DAYS = pd.date_range("2021-03-01", periods=3, freq="D", unit="ns")
SPANS = DAYS - pd.Timestamp("2021-02-28")
SPELLINGS = {
    "index": DAYS,
    "time zone": DAYS.tz_localize("UTC"),
    "periods": DAYS.to_period("D"),
    "categories": pd.Series(DAYS, dtype="category"),
    "series of durations": pd.Series(SPANS),
    "hours": np.array([1, 2, 3], "m8[h]"),
    "list of scalars": list(SPANS.values),
    "object array": np.fromiter(SPANS.values, object),
    "one among numbers": [1.0, 2.0, np.timedelta64(3, "ns")],
    "masked": np.ma.array(SPANS.values),
    "Python dates": list(DAYS.date),
    "Python durations": list(SPANS.to_pytimedelta()),
    "xarray": xr.DataArray(SPANS.values, attrs={"long_name": "lead time"}),
    "undecoded": xr.DataArray([1, 2, 3], attrs={"units": np.bytes_("Hours since 1900-01-01")}),
    "cftime": xr.date_range("2021-03-01", periods=3, calendar="noleap", use_cftime=True),
}
ADVICE = r"np.timedelta64\(1, 'D'\)"


@pytest.fixture(scope="module")
def line(comm):
    return fem.functionspace(mesh.create_unit_interval(comm, 2), ("Lagrange", 1))


@pytest.mark.parametrize("dates", SPELLINGS.values(), ids=SPELLINGS)
def test_no_argument_takes_ticks(line, dates):
    x = [0.1, 0.2, 0.3]
    for call in [
        lambda: ib.Points(dates),
        lambda: ib.GaussianNoise(dates, std=1.0),
        lambda: ib.ComplexNoise(dates, std=1.0),
        lambda: ib.drop_missing(ib.Points(x), dates),
        lambda: ib.drop_missing(ib.Points(x), x, std=dates),
        lambda: ib.read_observations({"x": x, "value": dates}),
        lambda: ib.read_observations({"x": x, "value": x}, std=dates),
        lambda: ib.from_grid(line, dates, x=(0, 1)),
        lambda: ib.from_grid(line, x, x=dates),
        lambda: ib.PointForce([0, 0], [0, 1], (dates, np.array(x))),
    ]:
        with pytest.raises(ib.InputError, match=ADVICE):
            call()


@pytest.mark.parametrize(
    "span", [np.timedelta64(5, "ns"), pd.Timedelta(minutes=5), datetime.timedelta(hours=1)]
)
def test_no_single_number_is_a_duration(line, span):
    for call in [
        lambda: ib.ricker(10.0, delay=span),
        lambda: ib.Gaussian(span, 1.0),
        lambda: ib.MaternPrior(line, std=1, length=1, mean=lambda x: np.full(x.shape[1], span)),
    ]:
        with pytest.raises(ib.InputError, match=ADVICE):
            call()
    with pytest.raises(ib.InputError, match="whole number"):
        ib.Gaussian(0.0, 1.0).sample(span, seed=0)


def test_dates_may_be_names_or_stand_in_other_columns():
    seconds = [20210301, 20210399, 20210400]
    data = ib.read_observations({"x": 1, "t": seconds, "value": 2, "name": DAYS, "read on": DAYS})
    assert data.sensors.times.tolist() == seconds
    assert data.sensors.names[0].startswith("2021-03-01")


def test_dates_that_a_file_stores_as_counts(tmp_path):
    xr.Dataset({"x": ("t", [0.1, 0.2, 0.3]), "value": ("t", [1, 2, 3])}, {"t": DAYS}).to_netcdf(
        path := tmp_path / "heads.nc"
    )
    with netCDF4.Dataset(path) as file, xr.open_dataset(path, decode_times=False) as raw:
        for table in (raw, file.variables):
            with pytest.raises(ib.InputError, match=f"column 't'.*days since 2021-03-01.*{ADVICE}"):
                ib.read_observations(table)
            assert ib.read_observations(table, columns={"t": None}).values.tolist() == [1, 2, 3]
        with pytest.raises(ib.InputError, match=ADVICE):
            ib.Points(raw.x, times=file["t"])
        assert ib.Points(raw.x, times=raw.t.values).times.tolist() == [0, 1, 2]
    with xr.open_dataset(path) as decoded:
        hours = (decoded.t - DAYS.values[0]) / np.timedelta64(1, "h")
        assert ib.Points(decoded.x, times=hours).times.tolist() == [0, 24, 48]
