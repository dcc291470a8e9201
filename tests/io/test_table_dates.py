"""Dates and durations in tables, against Python's own calendar."""

import datetime as dt

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openpyxl.utils.datetime import CALENDAR_MAC_1904, CALENDAR_WINDOWS_1900

import infdim_bayes as ib


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("dates") / "heads.csv"

    def read(cells, header="t", **options):
        path.write_text(f"x;{header};value\n" + "".join(f"1;{cell};2\n" for cell in cells))
        return ib.read_observations(path, **options).sensors.times

    return read


def iso(times):
    return [each.isoformat() for each in times]


SPELLINGS = {
    "2021-03-14T00:00:00": "2021-03-14|2021/3/14|20210314|14.03.2021|14. 3. 2021|3/14/2021|14/03/21|03-14-21|14-MAR-21"
    "|14Mar2021|14. März 2021|14 mars 2021|March 14, 2021|Sun, 14th March 2021|2021-Mar-14|13.03.2021 24:00",
    "2021-03-14T13:05:00": "2021-03-14T13:05|2021-03-14  13:05:00.000|202103141305|20210314T130500|2021031413:05"
    "|3/14/21 1:05 PM|03/14/2021 01:05:00 p.m.|14.03.2021, 13.05|14/03/2021 13h05|2021-03-14_13:05",
    "2021-03-14T00:30:01.250000": "14.03.2021 00:30:01,25|3/14/2021 12:30:01.250 AM|2021-03-14 0:30:01.250000000",
    "2021-03-14T13:00:00-05:00": "2021-03-14T13:00-05:00|2021-03-14 13:00 -0500|2021-03-14 13:00 EST|2021-03-14T13-05"
    "|14 Mar 2021 13:00 GMT-5|3/14/2021 1 PM (CDT)",
    "2021-03-14T13:00:00+00:00": "2021-03-14T13:00:00Z|2021-03-14 13:00 UTC",
    "2021-03-01T00:00:00": "2021-03|03/2021|Mar 2021",
    "1965-07-31T00:00:00": "31/07/65",
}


@pytest.mark.parametrize("expected", SPELLINGS)
def test_spellings(read, expected):
    for cell in SPELLINGS[expected].split("|"):
        assert iso(read([cell])) == [expected], cell


@settings(max_examples=25)
@given(
    st.lists(st.datetimes(dt.datetime(1950, 1, 1), dt.datetime(2025, 1, 1)), min_size=1, max_size=4),
    st.sampled_from(["%d/%m/%Y", "%m/%d/%Y", "%d.%m.%y", "%m-%d-%y", "%Y-%m-%d", "%d %b %Y", "%B %d, %Y"]),
    st.sampled_from([" %H:%M:%S", " %I:%M:%S %p"]),
)
def test_dates_are_read_rightly_or_the_option_is_named(read, dates, day, clock):
    cells, expected = (
        [f"{each:{day}{clock}}" for each in dates],
        [each.replace(microsecond=0) for each in dates],
    )
    assert list(read(cells, dayfirst=day.startswith("%d"))) == expected
    try:
        assert list(read(cells)) == expected
    except ib.InputError as error:
        assert "dayfirst=" in str(error)


def test_the_whole_column_settles_the_order(read, written):
    assert iso(read(["01/02/2021", "13/02/2021"]))[0] == "2021-02-01T00:00:00"
    assert iso(read(["01/02/2021", "02/13/2021"]))[0] == "2021-01-02T00:00:00"
    assert read(["01/01/2021", "02/02/2021"]).month.tolist() == [1, 2]
    assert read(["01/02/2021"], "t (mm/dd/yyyy)").month == 1
    assert read(["01.02.2021"], "t [TT.MM.JJJJ]").month == 2
    assert iso(read(["21/02/01"], yearfirst=True)) == ["2021-02-01T00:00:00"]
    with_gap = written("x,t,value\n1,01/02/2021,3\n1,13/02/2021,\n1,never,\n", "gap.csv")
    assert ib.read_observations(with_gap).sensors.times.month == 2


@pytest.mark.parametrize(
    ("cells", "options", "message"),
    [
        (
            ["01/01/2021", "01/02/2021"],
            {},
            "line 3.*dayfirst=True for 01 February 2021, or dayfirst=False for 02 Jan",
        ),
        (["21/03/01", "21/03/02"], {}, "line 2.*yearfirst=True for 01 March 2021"),
        (["13/02/2021", "02/14/2021"], {}, "line 3.*has its month first, but '13/02/2021' in line 2"),
        (["13/02/2021"], {"dayfirst": False}, "line 2.*no date of the calendar with dayfirst=False"),
        (["2021-02-29"], {}, "line 2.*no date of the calendar$"),
        (["2021-03-01", "2021-03-01 25:00"], {}, "line 3.*is not a number, a duration, or a date"),
        (["2021-03-01 10:00 IST"], {}, "line 2.*is not a number, a duration, or a date"),
        (["2021-03-01-10:00"], {}, "line 2.*is not a number, a duration, or a date"),
        (["2021-03-01", ""], {}, "line 3, column 't': the entry is missing"),
        (["2021-03-01", "5"], {}, "line 3.*'5' is not a number, a duration, or a date"),
        (["5", "2021-03-01"], {}, "line 3.*is not a finite number, as the column's first entry is"),
        (["12:30"], {}, "hours and minutes, or minutes and seconds"),
        (["2021-03-01T10:00Z", "2021-03-01T11:00"], {}, "line 3.*has no offset from UTC.*timezone="),
        (["2021-03-28 02:30"], {"timezone": "Europe/Berlin"}, "line 2.*skipped or repeated"),
        (["2021-03-01"], {"timezone": "Mars/Olympus"}, "timezone must be"),
        (["2021-03-01"], {"dayfirst": "yes"}, "dayfirst and yearfirst must be"),
    ],
)
def test_doubtful_dates(read, cells, options, message):
    with pytest.raises(ib.InputError, match=message):
        read(cells, **options)


def test_the_last_of_many_rows_settles_the_order(read):
    assert set(read(["01/02/2021"] * 20_000 + ["01/13/2021"]).month) == {1}


def test_offsets_and_time_zones(read):
    around_change = ["2021-03-28T01:30+01:00", "2021-03-28T03:30+02:00"]
    assert iso(read(around_change)) == ["2021-03-28T00:30:00+00:00", "2021-03-28T01:30:00+00:00"]
    in_berlin = ["2021-03-28T01:30:00+01:00", "2021-03-28T03:30:00+02:00"]
    for cells in (
        around_change,
        ["28.3.2021 01:30", "28.3.2021 03:30"],
        ["2021-03-28 00:30Z", "28.3.2021 03:30"],
    ):
        assert iso(read(cells, timezone="Europe/Berlin")) == in_berlin
    twice = read(["2021-10-31 02:30", "2021-10-31 02:30"], timezone="Europe/Berlin")
    assert twice[1] - twice[0] == dt.timedelta(hours=1)
    assert iso(read(["2021-03-01 10:00"], "t (UTC+5:30)")) == ["2021-03-01T10:00:00+05:30"]


@pytest.mark.parametrize(
    ("header", "cell", "named"),
    [
        ("Datum;Uhrzeit", "14.03.2021;09:30", "Datum"),
        ("Datum;Uhrzeit", "14.03.2021;09:30", "Uhrzeit"),
        ("lev_dt;lev_tm", "2021-03-14;0930", "lev_dt"),
        ("a;b;c", "930;-;3/14/2021", ["c", "a"]),
        ("Y;M;D;h;min", "2021;3;14;9;30", ["Y", "M", "D", "h", "min"]),
    ],
)
def test_a_date_in_several_columns(read, header, cell, named):
    assert iso(read([cell], header, columns={"t": named})) == ["2021-03-14T09:30:00"]


def test_a_list_of_one_column_joins_no_other(read):
    assert read(["14.03.2021;09:30"], "date;time", columns={"t": ["date"]}).hour == 0


def test_durations(read):
    assert iso(read([1.5], "t (hours since 2021-03-14)")) == ["2021-03-14T01:30:00"]
    assert read(["00:05:00", "30:00:00.5", "1 day, 0:00:01", "4 days", "1.5 h"]).total_seconds().tolist() == [
        300, 108000.5, 86401, 345600, 5400
    ]  # fmt: skip


def book(path, rows, epoch=CALENDAR_WINDOWS_1900):
    workbook = openpyxl.Workbook()
    workbook.epoch = epoch
    for row in rows:
        workbook.active.append(row)
    workbook.save(path)
    return path


@pytest.mark.parametrize("epoch", [CALENDAR_WINDOWS_1900, CALENDAR_MAC_1904])
def test_a_workbooks_own_dates(tmp_path, epoch):
    dates = [dt.datetime(2021, 3, 1), dt.datetime(2021, 3, 2, 13, 5, 7)]
    rows = [[1, each, each.date(), each.time(), each - dates[0], 2] for each in dates]
    path = book(tmp_path / "a.xlsx", [["x", "t", "date", "time", "since", "value"], *rows], epoch)
    assert list(ib.read_observations(path).sensors.times) == dates
    assert list(ib.read_observations(path, columns={"t": "date"}).sensors.times) == dates
    assert list(ib.read_observations(path, columns={"t": "since"}).sensors.times + dates[0]) == dates


def test_dates_that_a_spreadsheet_converted_by_half(tmp_path):
    rows = [["x", "t", "value"], [1, dt.datetime(2021, 12, 3), 2], [1, "13/03/2021", 2]]
    with pytest.raises(ib.InputError, match=r"row 2.*may have swapped its day and month"):
        ib.read_observations(book(tmp_path / "a.xlsx", rows))


def test_dates_in_memory():
    local = pd.date_range("2021-03-27 12:00", periods=3, tz="Europe/Berlin")
    naive, mixed = local.tz_localize(None), [dt.datetime.fromisoformat(each) for each in iso(local)]
    for dates, expected in [
        (local, local),
        (mixed, local),
        (iso(local), local),
        (naive.to_numpy("M8[h]"), naive),
        (pd.Categorical(naive), naive),
        (naive.date, naive.normalize()),
        ([20210327, 20210328, 20210329], naive.normalize()),
        (naive - naive[0], naive - naive[0]),
    ]:
        frame = pd.DataFrame({"x": 1.0, "t": dates, "value": [1, np.nan, 3]})
        for table in (frame, frame.set_index("t")):
            assert list(ib.read_observations(table).sensors.times) == list(expected[::2])
    with pytest.raises(ib.InputError, match="position 1, column 't': the entry is missing"):
        ib.read_observations({"x": 1, "t": [naive[0], pd.NaT], "value": 2})
