"""Tables as agencies, loggers and surveys write them: units, comments, detection limits, and places apart."""

import numpy as np
import openpyxl
import pandas as pd
import pytest
import xarray as xr

import infdim_bayes as ib

WELLS = "well,x (m),y (m),depth\nW1,10,20,5\nMax,30,40,6\n007,50,60,7\nlost,,,\n"


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("field")

    def read(content, places=None, **options):
        (folder / "data.txt").write_bytes(content if isinstance(content, bytes) else content.encode())
        if isinstance(places, str):
            (folder / "wells.csv").write_text(places)
            places = folder / "wells.csv"
        return ib.read_observations(folder / "data.txt", places=places, **options)

    return read


WITH_UNITS = {
    "brackets": "X (m),Y [m],Value (µg/L)\n1,2,0.5\n3,4,6\n",
    "between blanks": "x (m)  y (m)  value (µg/L)\n1 2 0.5\n3 4 6\n",
    "suffixes": "x_m,y_m,value_µg_L,value_min\n1,2,0.5,0\n3,4,6,0\n",
    "after commas": "x, m;y, m;value, µg/L\n1;2;0,5\n3;4;6\n",
    "row": "name,x,y,value\n-,m,m,µg/L\nA,1,2,0.5\nB,3,4,6\n",
    "row in brackets, and a rule": "x y value\n[m] [m] [µg/L]\n--- --- -----\n1 2 0.5\n3 4 6\n",
    "short row": "x,y,value,note\nm,m,µg/L\n1,2,0.5,\n3,4,6,wet\n",
    "commented row": "% x y value\n% m m µg/L\n1 2 0.5\n% moved\n3 4 6\n",
    "column": "x (m),y (m),value,unit\n1,2,0.5,µg/L\n3,4,6,ug/l\n",
    "Unicode text of Excel": "x\ty\tvalue\r\nm\tm\tµg/L\r\n1\t2\t0,5\r\n3\t4\t6\r\n".encode("utf-16"),
    "Windows": "Gelände\r\nx;y;value\r\nm;m;µg/L\r\n1;2;0,5\r\n3;4;6\r\n\x1a".encode("cp1252"),
}


@pytest.mark.parametrize("name", WITH_UNITS)
def test_units(read, name):
    data = read(WITH_UNITS[name])
    assert (data.sensors.points.tolist(), data.values.tolist(), data.dropped) == (
        [[1, 2], [3, 4]],
        [0.5, 6],
        0,
    )
    assert data.units == {"x": "m", "y": "m", "value": "µg/L"}


def test_what_is_no_unit_and_no_column(read):
    data = read("x,y,z (m),T (°C),value,unit\n1,2,3,4,5,Sand\n1,2,3,4,5,Clay\n", units={"x": "km"})
    assert (data.units, data.sensors.times, data.sensors.points.shape) == ({"x": "km"}, None, (2, 2))
    data = read("x,value,unit,component\n1,2,m,0\n1,3,mg/L,1\n")
    assert (data.units, data.sensors.table()["unit"].tolist()) == ({}, ["m", "mg/L"])
    assert read("x,value\ndegrees_east,K\n1,2\n").units == {"x": "degrees_east", "value": "K"}
    variables = xr.Dataset({"x": ("i", [1], {"units": "m"}), "value": ("i", [2], {"units": "K"})})
    assert ib.read_observations(variables).units == {"x": "m", "value": "K"}
    assert ib.read_observations({"x": ["m", 1], "value": ["1/s", 2]}).units == {"x": "m", "value": "1/s"}


@pytest.mark.parametrize(
    "content",
    [
        "# id, x, y, value\n1 1 2 0.5\n2 3 4 6\n",
        "# x y value\n1,2,0.5\n3,4,6\n",
        b"/ date\0\0\xff\xfe\n\x02x y value\n1 2 0.5\n3 4 6\n\0\0\0",
        "! survey\n; 2021\n* x y value\n1 2 0.5\n3 4 6\n",
        "/ XYZ EXPORT [03/01/21]\n/\n/    X    Y  value\n/===== ==== ======\n/\n//Flight 1\nLine  1010\n"
        " 1 2 0.5\n 2 3 *\nTie 20\n 3 4 6\n",
    ],
)
def test_comment_marks_and_stray_bytes(read, content):
    data = read(content)
    assert (data.sensors.points.tolist(), data.values.tolist()) == ([[1, 2], [3, 4]], [0.5, 6])


def test_blanks_inside_dates_and_limits(read):
    data = read("x t value\n1 3/14/2021 1:05 PM < 0.5\n2 3/14/2021 2\n")
    assert (data.sensors.times.hour.tolist(), data.values.tolist()) == ([13, 0], ["<0.5", 2])


def test_parts_and_words_for_gaps(read):
    data = read("x,value,part\n1,2,head\n2,dry,head\n3,-1,salt\n4,5,salt\n", nodata=["Dry", -1])
    assert (data.sensors.parts.tolist(), data.dropped) == (["head", "salt"], 2)
    assert read("x,value\n1,2\n2,dry\n3,-9999\n", nodata="dry").dropped == 2


@pytest.mark.parametrize("name", ["Max", "Min", "Total"])
def test_a_well_whose_name_is_a_statistic(read, name):
    for value in (1, 4, 9):
        assert read(f"name,x,y,value\nA,1,7,2\nB,2,5,4\n{name},8,3,{value}\n").sensors.names[-1] == name


def test_a_well_called_max_with_the_greatest_place_and_reading(read):
    assert len(read("name,x,t,value\nA,0,1,2\nB,1,1,4\nMax,1,1,4\nMax,1,2,4\n").values) == 4


@pytest.mark.parametrize(
    "row", ["Max,2,7,4", "Max,2,5,4", "Max,,,4", "Min,1,5,2", "Total,0,0,6", "Mean,1.5,6,3.1"]
)
def test_a_summary_is_no_well(read, row):
    with pytest.raises(ib.InputError, match=r"line 4: .* is a summary"):
        read(f"name,x,y,value\nA,1,7,2\nB,2,5,4\n{row}\n")


LIMITS = {
    "signs": "x,value\n1,0.3\n2,<0.01\n3,>10\n",
    "decimal commas": "x;value\n1;0,3\n2;< 0,01\n3;≥ 10\n",
    "other signs": "x,value\n1,=0.3\n2,≤1e-2\n3,>=10\n",
    "letters": "x,value\n1,0.3 J\n2,0.01 U\n3,GT10\n",
    "words": "x,value\n1,0.3\n2,ND (0.01)\n3,> 10\n",
    "column of signs": "x,,value\n1,,0.3\n2,<,0.01\n3,>,10\n",
    "qualifiers": "x,value,well,Lab Qualifier\n1,0.3,A,J\n2,0.01,B,UJ\n3,10,U,>\n",
    "among codes": "x,value,value_cd\n1,0.3,A:e\n2,0.01,P:<\n3,10,A >\n",
    "two analytes": "x,value,value flag,Cl,Cl flag\n1,0.3,,5,<\n2,0.01,<,6,\n3,10,>,7,\n",
    "flag of detection": "x,value,detect_flag\n1,0.3,Y\n2,0.01,N\n3,>10,Y\n",
    "flag of censoring": "x,value,censored\n1,0.3,FALSE\n2,0.01,TRUE\n3,10,right\n",
    "column of limits": "x,value,LOD\n1,0.3,0.01\n2,<LOD,0.01\n3,>10,0.01\n",
    "copy as reported": "x,value,value text\n1,0.3,0.30\n2,0.01,<0.01\n3,10,> 10\n",
    "status": "x,value,status\n1,0.3,U\n2,0.01,below detection limit\n3,10,above range\n",
    "never detected": "x,value,Pb,state\n1,0.3,<LOD,ND\n2,<0.01,<LOD,SD\n3,>10,<LOD,ND\n",
    "conditions": "x,value,DetectionConditionText\n1,0.3,\n2,0.01,Below Daily Detection Limit\n3,10,*Present >QL\n",
    "clauses": "x,value,comment\n1,0.3,blank above control limit\n2,0.01,<DL; late\n3,10,diluted; over range\n",
    "Waterbase": "x,value,resultQualityObservedValueBelowLOQ\n1,0.3,0\n2,0.01,1\n3,>10,0\n",
    "no-data value": "x,value,flag,LOD\n1,0.3,,0.01\n2,-9999,<,0.01\n3,10,>,0.01\n",
    "substitute": "x,value,remark,detection limit\n1,0.3,pump > 5 m,0.01\n2,0.005,not detected,0.01\n3,>10,,\n",
}


@pytest.mark.parametrize("name", LIMITS)
def test_limits(read, name):
    data = read(LIMITS[name])
    assert (data.values.tolist(), data.dropped) == ([0.3, "<0.01", ">10.0"], 0)
    assert "2 of them limits" in repr(data)


def test_limits_in_memory_and_by_the_users_codes(read):
    expected = [0.3, "<0.01", ">9999.0"]
    for table in (
        {"x": 1, "value": expected},
        {"x": 1, "value": ib.Censored(expected)},
        pd.DataFrame({"x": 1, "value": [0.3, 0.01, 9999], "qualifier": [None, "<", ">"]}),
    ):
        assert ib.read_observations(table).values.tolist() == expected
    with pytest.raises(ib.InputError, match="limit"):  # pandas has made NaN of them
        ib.read_observations(pd.DataFrame({"x": 1, "value": ib.Censored(expected)}, range(3)))
    text, codes = "x,value,rq\n1,0.3,U\n2,0.01,10\n3,9999,L\n", {10: "<", "L": ">", "U": "="}
    assert read(text, columns={"qualifier": "rq"}, qualifiers=codes).values.tolist() == expected
    text, codes = "x,value,detection condition\n1,2,Between limits\n", {"between limits": "<"}
    assert read(text, qualifiers=codes).values.tolist() == ["<2.0"]
    assert read("x,value,flag\n1,2,L\n", qualifiers={"L": "="}).values.tolist() == [2]
    assert read("x,value,flag\n1,2,<\n", columns={"qualifier": None}).values.tolist() == [2]
    assert read("x,value,quality flag,method_cd\n1,2,U,U\n").values.tolist() == [2]
    kept = ib.drop_missing(ib.Points([1, 2, 3, 4]), ib.Censored([np.nan, *expected]))
    assert (kept.values.tolist(), kept.dropped) == (expected, 1)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            "x,value\n1,2\n2,ND\n",
            "line 3, column 'value': the reading is below a limit that is not given in 'ND'",
        ),
        ("x,value,qualifier\n1,2,\n2,,<\n", "line 3.*below a limit that is not given"),
        ("x,value,qualifier\n1,2,\n2,0,ND\n", "line 3.*below a limit that is not given"),
        ("x,value,qualifier\n1,2,\n2,-9999,<\n", "line 3.*below a limit that is not given"),
        ("x,value,remark\n1,2,A\n2,1,K\n3,9,J L\n", "has 'K', 'J L', which may stand for a detection limit"),
        ("x;value;remarque\n1;2;Résultat < seuil de quantification\n", "may stand for a detection limit"),
        (
            "x,value,detection condition\n1,2,Between Detect and Quant Limits\n",
            "may stand for a detection limit",
        ),
        ("x,value,qualifier\n1,<2,>\n", "line 2.*says the opposite"),
        ("x,value,flag,Cl,flag\n1,2,,3,<\n", "line 2, column 'flag'.*unclear of which column"),
        ("x,value,Cl,flag\n1,2,3,<\n", "line 2, column 'flag'.*unclear of which column"),
        ("x;value\n1;<1,000\n", "line 2.*is ambiguous"),
        ("x,value,flag\n1,0.005,<0.01\n", "line 2: the reading 0.005 stands in for '<0.01'"),
        ("x,value,std\n1,2,1\n2,<1,\n", "line 3, column 'std': a detection limit needs the std"),
        ("x,value,censored\n1,2,-1\n2,3,1\n", "neither true nor false"),
        ("x,value\n<1,2\n", "line 2, column 'x': '<1' is not a finite number"),
        ("x,value\n1,dry\n", "pass nodata='dry'"),
        ("x,value,unit\n1,2,mg/L\n2,3,µg/L\n", "line 3, column 'unit'.*'µg/L', but others are in 'mg/L'"),
        ("x,value (m),std (cm)\n1,2,3\n", "is in 'cm', but the readings are in 'm'"),
        ("x,value,part\n1,2,\n", "line 2, column 'part': the entry is missing"),
    ],
)
def test_doubtful_readings(read, content, message):
    with pytest.raises(ib.InputError, match=message):
        read(content)


def test_the_geological_surveys_rdb(read):
    sites = "# sites\nagency_cd\tsite_no\tdec_lat_va\tdec_long_va\n5s\t15s\t16s\t16s\nUSGS\t01646500\t38.9\t-77.1\n"
    rows = [
        "# Data provided for site 01646500",
        "agency_cd site_no datetime tz_cd 123_00060 123_00060_cd 124_00065 124_00065_cd",
        "5s 15s 20d 6s 14n 10s 14n 10s",
        "USGS 01646500 2021-11-07~01:30 EDT 864 A 3.1 A:<",
        "USGS 01646500 2021-11-07~01:00 EST Ice P 3.2 A",
        "USGS 01646500 2021-11-07~01:30 EST 5 P,< 3.3 A",
    ]
    columns = {"x": "dec_long_va", "y": "dec_lat_va", "t": "datetime", "value": "123_00060"}
    data = read("\n".join(rows).replace(" ", "\t").replace("~", " "), sites, columns=columns)
    assert (data.values.tolist(), data.dropped, data.units) == ([864, "<5.0"], 1, {})
    assert data.sensors.times.strftime("%H:%M %Z").tolist() == ["05:30 UTC", "06:30 UTC"]
    assert (data.sensors.points.tolist(), data.sensors.names[0]) == ([[-77.1, 38.9]] * 2, "01646500")
    samples = "x\tr00618\tp00618\tr00940\tp00940\n5n\t1s\t12s\t1s\t12s\n1\t<\t.04\t\t7\n2\tE\t.02\t<\t1\n"
    assert read(samples, columns={"value": "p00618"}).values.tolist() == ["<0.04", 0.02]


def test_the_water_quality_portal(read):
    text = (
        "ActivityStartDate,ActivityStartTime/Time,ActivityStartTime/TimeZoneCode,MonitoringLocationIdentifier,"
        "ResultIdentifier,ResultDetectionConditionText,CharacteristicName,ResultMeasureValue,"
        "ResultMeasure/MeasureUnitCode,MeasureQualifierCode,DetectionQuantitationLimitTypeName,"
        "DetectionQuantitationLimitMeasure/MeasureValue,DetectionQuantitationLimitMeasure/MeasureUnitCode\n"
        "2021-03-01,09:15:00,CST,S-1,1,,Nitrate,0.35,mg/l as N,,Reporting Level,0.04,mg/l as N\n"
        "2021-03-01,09:15:00,CST,S-1,2,Not Detected,Lead,,,,Reporting Level,1,ug/l\n"
        "2021-03-02,10:00:00,CST,S-2,3,Not Detected,Nitrate,,,U,Reporting Level,0.04,mg/l as N\n"
        "2021-03-03,10:00:00,CST,S-2,4,Present Above Quantification Limit,Nitrate,,,,Upper,20,mg/l as N\n"
    )
    stations = "OrganizationIdentifier,MonitoringLocationIdentifier,x,y\nO,S-2,3,4\nO,S-1,1,2\n"
    columns = {"t": "ActivityStartDate", "value": "ResultMeasureValue"}
    data = read(text, stations, columns=columns, where={"CharacteristicName": "nitrate"})
    assert (data.values.tolist(), data.dropped) == ([0.35, "<0.04", ">20.0"], 0)
    assert (data.sensors.points[:, 0].tolist(), data.units) == ([1, 3, 3], {"value": "mg/l as N"})
    assert data.sensors.times[0] == pd.Timestamp("2021-03-01 15:15Z")
    with pytest.raises(ib.InputError, match=r"line 3.*'ug/l', but others are in 'mg/l as N'.*where="):
        read(text, stations, columns=columns)
    with pytest.raises(ib.InputError, match=r"no row has 'Zinc'.*'Nitrate', 'Lead'"):
        read(text, stations, columns=columns, where={"CharacteristicName": "Zinc"})


@pytest.mark.parametrize(
    ("content", "columns", "unit"),
    [
        (
            '"TOA5","W1","CR1000","123"\n"TIMESTAMP","RECORD","Lvl_Min"\n"TS","RN","meters"\n"","","Min"\n'
            '"2021-03-14 13:00:00",0,1.5\n"2021-03-14 14:00:00",1,"NAN"\n"2021-03-14 15:00:00",2,1.25\n',
            {"t": "TIMESTAMP", "value": "Lvl_Min"},
            "meters",
        ),
        (
            '"Plot Title: W1"\n"#","Date Time, GMT-05:00","Temp, °C (LGR S/N: 12, SEN S/N: 12)","Stopped"\n'
            "1,03/14/21 01:00:00 PM,1.5,\n2,03/14/21 02:00:00 PM,,Logged\n3,03/14/21 03:00:00 PM,1.25,\n",
            {"t": "Date Time", "value": "Temp"},
            "°C",
        ),
        (
            "Data file for DataLogger.\n\nDate/time;Pressure[cm]\n2021/03/14 13:00:00;1,5\n2021/03/14 15:00:00;1,25\n"
            "END OF DATA FILE OF DATALOGGER FOR WINDOWS\n",
            {"t": "Date/time", "value": "Pressure"},
            "cm",
        ),
        (
            "Serial_number:\n123\nLEVEL\nUNIT: m\nOffset: 0.0 m\nDate,Time,ms,LEVEL,TEMPERATURE\n"
            "2021/03/14,01:00:00 pm,0,1.500,8.1\n2021/03/14,03:00:00 pm,0,1.250,8.2\n",
            {"t": "Date", "value": "LEVEL"},
            None,
        ),
    ],
)
def test_loggers(read, content, columns, unit):
    data = read(content, {"W1": (1.0, 2.0)}, columns=columns)
    assert (data.values.tolist(), data.sensors.times.hour.tolist()) == ([1.5, 1.25], [13, 15])
    assert (data.sensors.points.tolist(), data.units.get("value")) == ([[1, 2]] * 2, unit)


def assert_is_joined(data):
    assert data.sensors.points.tolist() == [[30, 40], [10, 20], [10, 20], [50, 60]]
    assert data.sensors.times.strftime("%d %H").tolist() == ["14 06", "14 06", "15 06", "15 06"]
    assert (data.values.tolist(), data.sensors.names[0]) == ([1.5, 2, "<0.5", 4], "Max")


WIDE = {
    "plain": "date,Max,W1,007\n2021-03-14 06:00,1.5,2,\n2021-03-15 06:00,-9999,<0.5,4\n",
    "European": "Stände bei W1\nDatum;Zeit;Max [m];w1 [m];7 [m];Bemerkung\n14.03.21;06:00;1,5;2;;ok\n"
    "15.03.21;06:00;-;< 0,5;4;\n",
    "units and flags": ",Max,W1,W1_cd,007\n,m,m,,m\n2021-03-14 06:00,1.5,2,A,\n2021-03-15 06:00,,0.5,<,4\n",
    "long": "t,Well,value\n2021-03-14T06,Max,1.5\n2021-03-14T06,W1,2\n2021-03-15T06,W1,<0.5\n2021-03-15T06,007,4\n",
}


@pytest.mark.parametrize("name", WIDE)
def test_readings_are_joined_with_their_places(read, name):
    assert_is_joined(data := read(WIDE[name], WELLS))
    assert data.units == {"x": "m", "y": "m"} | ({} if name in ("plain", "long") else {"value": "m"})


def test_wide_tables_in_memory_and_in_one_workbook(tmp_path):
    dates = pd.date_range("2021-03-14 06:00", periods=2)
    wide = pd.DataFrame({"Max": [1.5, None], "W1": [2, "<0.5"], 7: [None, 4]}, dates)
    wells = pd.DataFrame({"x": [10, 30, 50], "y": [20, 40, 60]}, ["W1", "Max", "007"])
    for places in (
        wells,
        ib.Points(wells, names=wells.index),
        dict(zip(wells.index, wells.to_numpy(), strict=True)),
    ):
        assert_is_joined(data := ib.read_observations(wide, places=places))
        assert data.dropped == 2
    book = openpyxl.Workbook()
    for sheet, frame in (
        (book.active, wide.rename_axis("day")),
        (book.create_sheet(), wells.rename_axis("id")),
    ):
        for row in [[frame.index.name, *frame], *frame.itertuples()]:
            sheet.append([None if pd.isna(cell) else cell for cell in row])
    book.save(path := tmp_path / "site.xlsx")
    assert_is_joined(ib.read_observations(path, places=path))


@pytest.mark.parametrize(
    ("content", "wells", "message"),
    [
        ("date,W1,W2\n2021-03-14,1,2\n", WELLS, "'W2' has numbers, but no place in wells.csv.*where="),
        ("t,W1,W2\n" + "1,1,n/a\n" * 20 + "2,1,3\n", WELLS, "'W2' has numbers, but no place"),
        ("name,value\nW1,1\nlost,2\n", WELLS, "line 3, column 'name': 'lost' has no place in wells.csv"),
        ("name,value\nW1,1\n", WELLS + "W1,0,0,0\n", "'W1' has several places"),
        ("date,W1,Max\n2021-03-14,1,wet\n", WELLS, "line 2, column 'Max': 'wet' is not a finite number"),
        ("date,W1\n2021-03-14,1\nMean,1\n", WELLS, "line 3: 'Mean' is a summary"),
        ("date,W1 (m),Max (ft)\n2021-03-14,1,2\n", WELLS, "column 'Max': this reading is in 'ft'"),
        ("date,A,B\n2021-03-14,1,2\n", WELLS, "Nor is any column named as one of the places"),
        ("t,value\n1,2\n", WELLS, "need a column of names"),
        ("t,W1\n1,2\n", "well,x\nW1,east\n", "wells.csv: line 2, column 'x'"),
        ("date,W1\n2021-03-14,1\n", None, "no column 'x'.*places="),
    ],
)
def test_doubtful_joins(read, content, wells, message):
    with pytest.raises(ib.InputError, match=message):
        read(content, wells)


@pytest.mark.parametrize(
    ("header", "entry", "date"),
    [
        ("t (CET)", "2021-03-14 13:00", "2021-03-14 12:00Z"),
        ("t (local time)", "14.03.2021 13:00 Uhr", "2021-03-14 13:00"),
        ("t [date]", "14-03-2021 - 13:00", "2021-03-14 13:00"),
        ("t (ISO 8601)", "14MAR2021:13:00:00", "2021-03-14 13:00"),
    ],
)
def test_what_headers_say_of_dates(read, header, entry, date):
    assert read(f"x,{header},value\n1,{entry},2\n").sensors.times[0] == pd.Timestamp(date)


def test_some_columns_of_a_wide_table(read):
    data = read("t (h),W1,rain,Max\n1,2,3,4\n", WELLS, where={"name": ["Max"]})
    assert (data.values.tolist(), data.units["t"], data.dropped) == ([4], "h", 0)


def test_places_in_another_coordinate_system(read):
    data = read("x (°),y (°),value\n9,0,1\n", crs="EPSG:4326", to_crs="EPSG:32632")
    np.testing.assert_allclose(data.sensors.points, [[500_000, 0]], atol=1e-6)  # the zone's origin
    assert data.units == {}
