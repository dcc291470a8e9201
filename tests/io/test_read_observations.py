import dataclasses
import pickle
import re
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from infdim_bayes.errors import InputError
from infdim_bayes.io.observations import read as observations
from infdim_bayes.io.observations import text_table as tables
from infdim_bayes.io.observations import workbook as workbooks
from infdim_bayes.io.observations.read import read_observations


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("tables") / "heads.csv"

    def read(content, **options):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_observations(path, **options)

    return read


def test_every_column(read):
    data = read("std,value,source,component,t,z,y,x\n0.1,7,2,1,0.5,3,2,1\n0.2,-8,0,0.0,1.5,6,5,4\n")
    assert data.sensors.points.tolist() == [[1, 2, 3], [4, 5, 6]]
    assert data.sensors.times.tolist() == [0.5, 1.5]
    assert data.sensors.components.tolist() == [1, 0]
    assert data.sensors.sources.tolist() == [2, 0]
    assert (data.values.tolist(), data.std.tolist(), data.dropped) == ([7, -8], [0.1, 0.2], 0)
    assert not data.values.flags.writeable
    with pytest.raises(dataclasses.FrozenInstanceError):
        data.std = None


def test_fewest_columns(read):
    data = read("x,value\n1,2")
    assert (data.sensors.points.tolist(), data.values.tolist()) == ([[1]], [2])
    assert data.std is data.sensors.times is data.sensors.components is data.sensors.sources is None


SPELLINGS = {
    "carriage returns": "x,y,value\r0.5,-2,1234.5\r1,0.25,0.001\r",
    "trailing delimiter in rows only": "x,y,value\n0.5,-2,1234.5,\n1,0.25,0.001,\n",
    "index column": ",x,y,value\n0,0.5,-2,1234.5\n1,1,0.25,0.001\n",
    "number column": "#,x,y,value\n1,0.5,-2,1234.5\n2,1,0.25,0.001\n",
    "title that names columns": "x y z value survey\nMay 3, 2024\nx,y,value\n0.5,-2,1234.5\n1,0.25,0.001\n",
    "old header": "# y,x,z,value\nx,y,value\n# x and value in m\n0.5,-2,1234.5\n1,0.25,0.001\n",
    "comment header": "# value at x\n# x y value\n# x in m, value in Pa\n0.5 -2 1234.5\n1 0.25 0.001\n",
    "comments": 'x,y,value\n# 5" pipe\n0.5,-2,1234.5  # checked\n#9,9,9\n"# a, b",,\n1,0.25,0.001\n',
    "aligned with tabs": "x\t\ty\t\tvalue\n0.5\t\t-2\t1234.5\n1\t0.25\t\t0.001\n",
    "tabs and spaces": "x\ty value\n  0.5 -2\t1234.5 \n1\t0.25 0.001\n",
    "names with spaces": "x\ty\tvalue\tdata source\n0.5\t-2\t1234.5\tfield book\n1\t0.25\t0.001\t\n",
    "remark of two lines": 'x,y,note,value\n0.5,-2,"wet,\nwindy",1234.5\n1,0.25,5" pipe,0.001\n',
    "unnamed remark": "x,y,value,\n0.5,-2,1234.5,check this\n1,0.25,0.001,\n",
    "Latin-1 remark": "x,y,value,note\n0.5,-2,1234.5,café\n1,0.25,0.001,20°\n".encode("latin-1"),
    "quoted decimal commas": 'x,y,value\n"0,5",-2,"1234,5"\n1,"0,25","0,001"\n',
    "thousands commas": 'x,y,value\n0.5,-2,"1,234.5"\n1,0.25,0.001\n',
    "thousands points": "sep=;\nx;y;value\n0,5;-2;1.234,5\n1;0,25;1,0E-03\n",
    "thousands spaces": "x;y;value\n0,5;-2;1\N{NO-BREAK SPACE}234,5\n1;0,25;0,001\n",
    "Fortran and typeset": "x y value\n.5 \N{MINUS SIGN}2 1.2345D+03\n+1. 0.25 1d-3\n",
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings_give_the_clean_result(read, name):
    data = read(SPELLINGS[name])
    assert data.sensors.points.tolist() == [[0.5, -2], [1, 0.25]]
    assert (data.values.tolist(), data.dropped) == ([1234.5, 0.001], 0)


FINITE = st.floats(allow_nan=False, allow_infinity=False)


@given(
    rows=st.lists(st.tuples(FINITE, FINITE, st.none() | FINITE), max_size=6),
    order=st.permutations(range(4)),
    dialect=st.sampled_from([",.", ";.", ";,", "\t.", "\t,", " .", " ,"]),
    case=st.sampled_from([str.lower, str.upper, str.title]),
    cell=st.sampled_from(["{}", '"{}"', " {} "]),
    end=st.sampled_from(["\n", "\r\n", "\n\n", "\n# checked; twice, 1 2\n"]),
    start=st.sampled_from(["", "\ufeff", "# ", "Heads, May 2024\n\n"]),
    trailing=st.booleans(),
)
def test_any_dialect_gives_the_exact_numbers(read, rows, order, dialect, case, cell, end, start, trailing):
    delimiter, mark = dialect
    rows = [(0.5, 2.0, 3.0), *rows]
    table = [[case(name) for name in ("x", "y", "value", "well")]]
    table += [[*("NA" if v is None else repr(v).replace(".", mark) for v in row), "W.1"] for row in rows]
    lines = [delimiter.join(cell.format(row[i]) for i in order) + delimiter * trailing for row in table]
    data = read(start + end.join(lines), nodata=[])  # the largest floats are marks by default
    kept = [list(row) for row in rows if row[2] is not None]
    assert np.column_stack([data.sensors.points, data.values]).tolist() == kept
    assert data.dropped == len(rows) - len(kept)


@given(st.text('xyvalue01.,;#"- \t\n', max_size=30), st.sampled_from(["", "x,value\n", "x value\n1 2\n"]))
def test_any_text_is_read_or_refused(read, text, start):
    try:
        assert np.isfinite(read(start + text).values).all()
    except InputError as error:
        assert "heads.csv" in str(error)


def test_empty_readings_are_dropped_and_rows_keep_their_lines(read):
    data = read('Title\nx,value,std,note\n1,,,\n2,5,1,"a\nb"\n,,,\n3,NaN,0,\n4,NA,1,\n5,#N/A,1,\n6,7,2,\n')
    assert (data.values.tolist(), data.std.tolist(), data.dropped) == ([5, 7], [1, 2], 4)
    assert data.sensors.name_row(0) == "row 0 (line 4 of heads.csv)"
    assert pickle.loads(pickle.dumps(data)).sensors.name_row(1) == "row 1 (line 10 of heads.csv)"


def test_text_that_is_no_remark_summary_or_label(read):
    names = read("x,value,name\n1,2,Well # 3\n3,4,Well # 4\n").sensors.names
    assert names.tolist() == ["Well # 3", "Well # 4"]
    assert read("x value name\n1 2 A # checked\n").sensors.names.tolist() == ["A"]
    assert len(read("name,x,value\nA,1,2\n# wet, 2 days, windy\nB,3,4\n").values) == 2
    assert len(read("x,value,statistic\n1,2,mean\n3,4,max\n").values) == 2
    assert len(read("x,value,quality\n" + "1,2,good\n3,4,average\n" * 8).values) == 16
    assert len(read("name,x,value\nA,1,2\nSüd,3,\n".encode("cp1252")).values) == 1


def test_a_label_with_a_hash_in_a_workbook(tmp_path):
    with pytest.raises(InputError, match="row 3, column 'name': '#B2' may be a label"):
        read_observations(
            workbook(tmp_path / "a.xlsx", a=[["name", "x", "value"], ["A", 1, 2], ["#B2", 3, 4]])
        )


def test_named_columns(read):
    data = read(
        "East,x,z,t,T,source\n1,2,3,4,5,USGS\n", columns={"x": "east", "y": "x", "value": "T", "source": None}
    )
    assert (data.sensors.points.tolist(), data.sensors.times[0], data.values[0]) == ([[1, 2, 3]], 4, 5)
    assert read("x,y,z\n1,2,3\n", columns={"value": "z"}).sensors.points.tolist() == [[1, 2]]


@pytest.mark.parametrize(("std", "expected"), [(2, [2, 2]), ([2, 3], [2, 3]), ([2, np.nan, 3], [2, 3])])
def test_given_std_replaces_the_column(read, std, expected):
    assert read("x,value,std\n1,1,0\n2,,\n3,3,?\n", std=std).std.tolist() == expected


def test_decimal_option_settles_an_ambiguous_file(read):
    assert read("x;value\n1;1,234\n", decimal=",").values[0] == 1.234
    assert read("x;value\n1;1.234\n", decimal=".").values[0] == 1.234
    assert read("x;value\n1;1,234\n2;0,5\n").values[0] == 1.234


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('x,value\n1,"1,234"\n', "line 2, column 'value': '1,234' is ambiguous"),
        ('x,value\n0.5,"1,234"\n', "line 2, column 'value': '1,234' is ambiguous"),
        ("x;value\n1;1.234\n", "line 2, column 'value': '1.234' is ambiguous"),
        ("x;Value\n0,5;2\n1;1.234\n", "line 3, column 'Value': '1.234' is ambiguous"),
        ("x,value\n1,1,234\n", "line 2: the count of columns is 3, but 2"),
        ("x,value,\n1,1,234\n", "line 2: the count of columns is 3, but 2"),
        ("x,y,value\n1,2,3\n1,2\n", "line 3: the count of columns is 2, but 3"),
        ("x,value\n1,inf\n", "line 2, column 'value': 'inf' is not a finite number"),
        ("x,value\n1,1e999\n", "line 2, column 'value': '1e999' is not a finite number"),
        ("x,value\n1,1_0\n", "line 2, column 'value': '1_0' is not a finite number"),
        ("x,value\nnan,1\n", "line 2, column 'x': 'nan' is not a finite number"),
        ("x,value\n1,2\n#DIV/0!,1\n", "line 3, column 'x': '#DIV/0!' is not a finite number"),
        ("x,y,value\n\n1,,3\n", "line 3, column 'y': the entry is missing"),
        ("x,value,std\n1,2,0\n", "line 2, column 'std': '0' is not positive"),
        ("x,value,component\n1,2,0.5\n", "line 2, column 'component': '0.5' is not a whole number"),
        ("x,X,value\n1,2,3\n", "line 1: the column 'x' appears 2 times"),
        ("x,z,value\n1,2,3\n", "line 1: there is no column 'y'"),
        ("Some wells\neast,head\n1,2\n", r"line 2: there is no column 'x' among \['east', 'head'\]"),
        ('x,value,note\n1,2,"\n3,4,"\n', "line 2: a quote is not closed"),
        ("well,x,value\nA,1,2\n#2,3,4\n", "line 3, column 'well': '#2' may be a label or a comment"),
        ("well,x,value\nA,1,2\nTotal,1,2\n", "line 3: 'Total' is a summary"),
        ("name,x,value\nA,1,2\n#B2,3,4\n", "line 3, column 'name': '#B2' may be a label or a comment"),
        ("name;x;value\nA;1;2\n# 2;0,3;4\n", "line 3, column 'name': '# 2' may be a label or a comment"),
        ("name,x,value\nA,1,2\nMean,1,2\nCV,1,2\n", "line 3: 'Mean' is a summary"),
        ("x,value,well\n1,2,A\n1,2,Std. dev.\n", "line 3: 'Std. dev.' is a summary"),
        ("x,value,std,note\n1,980.5,2,\n3,1,234.5,2,\n", "line 3: the count of columns is 5, but 4"),
        ("name;x;value\nSüd;1;2\n".encode("cp1252"), "line 2, column 'name': .*save the file as UTF-8"),
        ("x;Höhe\n1;2\n".encode("cp1252"), "line 1: there is no column 'value'.*save the file as UTF-8"),
        ("1,2\n3,4\n", "there is no header"),
        (" \n", "there is no header"),
        ("x,value\n1,\n", "there are no readings"),
        ("", "the file is empty"),
        (bytes(range(256)), "this is binary"),
        ("x,value\n1,2\n3,\x004\n", "line 3: this is binary"),
        ("x,value\n1,2\n".encode("utf-16-le"), "this is binary, or UTF-16 without"),
        ("x,value\n1,2\nx,value\n3,4\n", "line 3: another header starts here"),
    ],
)
def test_bad_tables(read, content, message):
    with pytest.raises(InputError, match=f"heads.csv: {message}"):
        read(content)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"std": 0}, "std must be positive"),
        ({"std": [1, 2, 3]}, "there are 2 readings"),
        ({"std": "large"}, "std must be made of real numbers"),
        ({"columns": {"head": "value"}}, "its keys must be among"),
        ({"columns": {"t": "day"}}, "no column 'day'"),
        ({"columns": {"x": None}}, "must be the name of a column"),
        ({"columns": ["x"]}, "must be a dict"),
        ({"decimal": ";"}, "decimal must be"),
    ],
)
def test_bad_options(read, options, message):
    with pytest.raises(InputError, match=message):
        read("x,value\n1,2\n3,4\n", **options)


def test_bad_files(tmp_path, read, monkeypatch):
    (tmp_path / "book.xlsx").write_bytes(b"PK")
    with open(tmp_path / "huge.csv", "wb") as file:
        file.truncate(observations.MAX_BYTES + 1)
    causes = {
        "book.xlsx": "damaged or truncated",
        "huge.csv": "limit of 256 MiB",
        "no.csv": "no such",
        "": "folder",
    }
    for name, cause in causes.items():
        with pytest.raises(InputError, match=f"{name}: .*{cause}"):
            read_observations(tmp_path / name)
    with pytest.raises(InputError, match="limit of 5,000,000 lines"):
        read("x,value\n" + "\n" * tables.MAX_LINES)


def test_long_table(read):
    count = 100_000
    text = "x;value\n" + "".join(f"{i};{i},5\n" for i in range(count))
    assert np.array_equal(read(text).values, np.arange(count) + 0.5)


@pytest.mark.split
def test_one_rank_reads_alone(comm, folder):
    if comm.rank == 0:
        (folder / "one.csv").write_text("x,value\n1,2\n")
        assert read_observations(folder / "one.csv").values.tolist() == [2]


def test_public_tables(public_data):
    wolfcamp = public_data / "wolfcamp" / "wolfcamp.csv"
    files = {wolfcamp: {"x": "x_km", "y": "y_km", "value": "head_m"}}
    files |= dict.fromkeys(public_data.parent.glob("reference/*/observations.csv"))
    for path, columns in files.items():
        data = read_observations(path, columns=columns)
        parts = [data.sensors.points, data.sensors.times, data.values, data.std]
        table = np.column_stack([part for part in parts if part is not None])
        assert np.array_equal(table, np.loadtxt(path, delimiter=",", skiprows=1))


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


ROWS = [["X", "y", "Value", "Name"], [0.5, -2, 1234.5, "W, 1"], [3, 3, None, "dry"], [1, 0.25, 1e-11, 7]]


def assert_is_clean(data):
    assert data.sensors.points.tolist() == [[0.5, -2], [1, 0.25]]
    assert (data.values.tolist(), data.dropped) == ([1234.5, 1e-11], 1)


@pytest.mark.parametrize(
    "sheets",
    [
        {"heads": ROWS},
        {
            "notes": [["Survey, May"], ["x is east"]],
            "heads": [["Heads; m"], [], *([None, *row] for row in ROWS), []],
        },
        {"heads": [ROWS[0], ["0.5", " -2", "1,234.5", "W, 1"], [], [3, 3, "#N/A", "dry"], ROWS[3]]},
    ],
)
def test_workbooks(tmp_path, sheets):
    data = read_observations(workbook(tmp_path / "book.xlsx", **sheets))
    assert_is_clean(data)
    assert data.sensors.names.tolist() == ["W, 1", "7"]


@pytest.mark.parametrize("delimiter", [";", " ", ","])
def test_a_text_table_that_was_pasted_into_one_column(tmp_path, delimiter):
    lines = ["# heads", "x y value", "0.5 -2 1234.5", "3 3 n/a", "1 0.25 1e-11"]
    data = read_observations(
        workbook(tmp_path / "a.xlsx", heads=[[s.replace(" ", delimiter)] for s in lines])
    )
    assert_is_clean(data)
    assert data.sensors.name_row(1) == "row 1 (row 5 of the sheet 'heads' of a.xlsx)"


def test_zeros_comments_and_remarks_in_a_sheet(tmp_path):
    rows = [["# x", "value"], [0, 0], ["# moved", 9], [1, "2.5 # checked", "by hand"]]
    assert read_observations(workbook(tmp_path / "a.xlsx", heads=rows)).values.tolist() == [0, 2.5]
    with pytest.raises(InputError, match="row 5: the count of columns is 3, but 2"):
        read_observations(workbook(tmp_path / "a.xlsx", heads=[*rows, [2, 1, 0]]))


def test_a_column_whose_name_is_a_number_with_a_decimal_comma(tmp_path):
    path = workbook(tmp_path / "a.xlsx", heads=[["x", 1.5], [2, 0.25, 0.125]])
    assert read_observations(path, columns={"value": "1,5"}, decimal=",").values.tolist() == [0.25]


def test_workbooks_in_doubt(tmp_path):
    path = workbook(tmp_path / "book.xlsx", may=ROWS, june=[["x", "value"], [0.25, "0,5"]])
    with pytest.raises(InputError, match=r"\['may', 'june'\] all have the columns"):
        read_observations(path)
    assert (
        read_observations(path, sheet="may").sensors.name_row(1)
        == "row 1 (row 4 of the sheet 'may' of book.xlsx)"
    )
    with pytest.raises(
        InputError, match=r"book.xlsx: sheet 'june', row 2, column 'value': '0,5' is ambiguous"
    ):
        read_observations(path, sheet="june")
    data = read_observations(path, sheet="june", decimal=",")
    assert (data.sensors.points.item(), data.values.item()) == (0.25, 0.5)
    with pytest.raises(InputError, match="no sheet 'july'"):
        read_observations(path, sheet="july")
    with pytest.raises(InputError, match=r"row 3, column 'value': '=B2\*2' is not a finite number"):
        read_observations(workbook(path, heads=[["x", "value"], [1, 2], [2, "=B2*2"]]))


def test_a_formula_gives_its_stored_value(tmp_path):
    source = zipfile.ZipFile(workbook(tmp_path / "a.xlsx", heads=[["x", "value"], [1, 2], [], [2, "=B2*2"]]))
    with source, zipfile.ZipFile(tmp_path / "b.xlsx", "w") as computed:
        for name in source.namelist():
            computed.writestr(name, re.sub(rb"</f><v ?/?>(</v>)?", b"</f><v>4</v>", source.read(name)))
    assert read_observations(tmp_path / "b.xlsx").values.tolist() == [2, 4]


def test_a_workbook_that_unpacks_to_too_much(tmp_path, monkeypatch):
    monkeypatch.setattr(workbooks, "MAX_UNPACKED", 5000)
    with pytest.raises(InputError, match="too large"):
        read_observations(workbook(tmp_path / "book.xlsx", heads=ROWS))


def test_tables_in_memory():
    frame = pd.DataFrame(ROWS[1:], columns=ROWS[0])
    numbers = frame.iloc[:, :3]
    for table in (
        frame,
        frame.set_index("X"),
        frame.convert_dtypes(),
        frame.to_dict("list"),
        numbers.to_records(),
    ):
        assert_is_clean(read_observations(table))
    assert_is_clean(read_observations(numbers.to_numpy(), columns={"x": 0, "y": 1, "value": 2}))
    with pytest.raises(InputError, match="position 2, column 'std': '0' is not positive"):
        read_observations(frame.assign(std=[1.0, 0.0, 0.0]))
    with pytest.raises(InputError, match="the table: there is no column 'x'"):
        read_observations(numbers.to_numpy())
    with pytest.raises(InputError, match="arrays of one length"):
        read_observations({"x": [1, 2], "value": [1]})
