import datetime

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import HealthCheck, given, settings, strategies as st

from pdeinfer.errors import InputError
from pdeinfer.problem_file import Problem

X, VALUE = [0.5, 1.0, 2.25], [-1.5, 1234.5, 0.001]
DAYS = {"t": ["2025-05-01", "2025-07-01"]}


def assert_sample(statement):
    (table,) = statement.tables
    assert (table.points[:, 0].tolist(), table.value.tolist()) == (X, VALUE)


@pytest.mark.parametrize(
    "content",
    [
        'x,value\n0.5,-1.5\n1,"1,234.5"\n2.25,1e-3',
        'x,value\r\n"0,5","-1,5"\r\n1,"1234,5"\r\n"2,25","0,001"\r\n',
        "X;Value;\r0,5;\u22121,5;\r1;1.234,5;\r2,25;1,0E-03;\r",
        "sep=;\nx;value\n0.5;-1,5\n1;1\u00a0234,5\n2.25;0,001\n",
        "# x value\n0.5   -1.5\n1\t1234.5\n  2.25 1D-3\n",
        "Run 7, 2 May\n\nlogger 3\nnote|x [m]|u [°C]\na|0.5|-1.5\n||\nb|1|1234.5\n# pause\nc|2.25|0.001\nTotal||1233\n",
        ",x,value\n0,0.5,-1.5\n1,1,1234.5\n,x,value\n2,2.25,0.001\n",
        "x\tvalue\nm\tK\n0.5\t-1.5\n1\t1234.5\n2.25\t0.001\nEnd of data\n",
        "x,value,note\n0.5,-1.5,µ°\n1,1234.5\n2.25,0.001,\n".encode("cp1252"),
        "x\tvalue\n0.5\t-1.5\n1\t1234.5\n2.25\t0.001\n".encode("utf-16"),
        "x,value\n0.5,-1.5\n1,1234.5\n2.25,0.001\n".encode("utf-8-sig"),
    ],
)
def test_text_as_people_save_it(read, content):
    assert_sample(read(content))


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=150)
@given(
    values=st.lists(st.integers(-(10**7), 10**7), min_size=1, max_size=6),
    digits=st.integers(0, 4),
    dialect=st.sampled_from([",.", ";.", ";,", "\t.", "\t,", "|,", " .", " ,"]),
    header=st.booleans(),
    title=st.sampled_from(["", "Results\n\n", "# made 2025-05-01, 12:00\n"]),
    end=st.sampled_from(["\n", "\r\n", "\r"]),
)
def test_any_dialect_is_read_rightly_or_called_ambiguous(read, values, digits, dialect, header, title, end):
    rows = [[f"{index + 1:.{digits}f}", f"{value / 10**digits:.{digits}f}"] for index, value in enumerate(values)]
    lines = [dialect[0].join(cell.replace(".", dialect[1]) for cell in row) for row in [["x", "value"]] * header + rows]
    try:
        (table,) = read(
            (title + "\n".join(lines)).replace("\n", end), missing=[], columns={} if header else {"x": 1, "value": 2}
        ).tables
    except InputError as error:
        assert "ambiguous" in str(error) and digits == 3
    else:
        assert np.column_stack([table.points, table.value]).tolist() == [list(map(float, row)) for row in rows]


def test_spreadsheets(read, tmp_path):
    with pd.ExcelWriter(tmp_path / "book.xlsx") as book:
        pd.DataFrame({"about": ["a test"]}).to_excel(book, sheet_name="Notes")
        pd.DataFrame({"x": X, "value": VALUE}).to_excel(book, sheet_name="Run 1", startrow=3, startcol=1, index=False)
        pd.DataFrame({"t": pd.to_datetime(["2025-05-02 00:00", "2025-05-03 12:00"]), "value": 1}).to_excel(
            book, sheet_name="Log"
        )
    assert_sample(read(None, "book.xlsx"))
    assert read(None, "book.xlsx", DAYS, sheet="log").tables[0].points.tolist() == [[1], [2.5]]
    with pytest.raises(InputError, match="did you mean 'Run 1'"):
        read(None, "book.xlsx", sheet="Run 2")


def test_parquet(read, tmp_path):
    import polars

    times = np.array(["2025-05-02", "2025-05-03T12", "2025-05-04"], "datetime64[ns]")
    polars.DataFrame({"x": X, "t": times, "value": VALUE}).write_parquet(tmp_path / "a.parquet")
    assert_sample(read(None, "a.parquet"))
    assert read(None, "a.parquet", DAYS).tables[0].points[:, 0].tolist() == [1, 2.5, 3]


def test_netcdf_grids_with_their_units(read, tmp_path):
    grid = xr.Dataset({"h": (("t", "x"), [[1.0, 2], [3, np.nan]], {"units": "cm"})}, {"t": [0, 30], "x": [1, 2]})
    grid["t"].attrs["units"] = "minutes"
    grid.to_netcdf(tmp_path / "a.nc", engine="h5netcdf")
    (table,) = read(None, "a.nc", {"x": [0, "5 m"], "t": [0, "1 hour"]}, {"h": "m"}).tables
    assert (table.points.tolist(), table.value.tolist()) == ([[1, 0], [2, 0], [1, 0.5]], [1, 2, 3])
    assert (table.unit, table.left_out) == ("cm", 1)


@pytest.mark.parametrize("name", ["a.xlsx", "a.parquet", "a.nc", "a.csv"])
def test_a_damaged_file(read, name):
    with pytest.raises(InputError, match=name):
        read(bytes(range(256)), name)


@pytest.mark.parametrize(
    "table",
    [
        pd.DataFrame({"x": X, "value": VALUE}).set_index("x"),
        pd.DataFrame({"x": [*X, 3], "value": [*VALUE, None]}).convert_dtypes(),
        pd.DataFrame({"X": map(str, X), "u": VALUE}),
        {"x": np.array(X)[:, None], "value": tuple(VALUE)},
    ],
)
def test_tables_in_memory(table):
    assert_sample(Problem(fields=["u"], domain={"x": [0, 10]}, data=[{"table": table}]).statement)


def test_wide_without_a_header(read):
    keys = {"columns": {"t": 1, "value": [2, 3]}, "at": {"x": ["10 cm", 0.3]}, "holdout": {"sensor": "column 3"}}
    statement = read("0,4,5\n1,,7\n2,8,9\n", domain={"x": [0, "1 m"], "t": [0, "2 s"]}, **keys)
    assert statement.tables[0].points.tolist() == [[0.1, 0], [0.1, 2]]
    assert statement.held_out[0].value.tolist() == [5, 7, 9]
    assert "1 value left out for a blank cell (line 2)" in statement.notes[0]


def test_a_sensor_of_a_wide_table_is_named_like_its_column(read):
    keys = {"columns": {"value": ["near", "far"]}, "at": {"x": [0.1, 0.3]}, "holdout": {"sensor": "far"}}
    statement = read("t,Near [cm],Far [cm]\n0,4,5\n1,6,7\n", domain={"x": [0, 1], "t": [0, 2]}, **keys)
    assert statement.held_out[0].value.tolist() == [5, 7]


@pytest.mark.parametrize("times", [("08:00", "14:30", "0:15"), ("8:00:00 AM", "2:30:00 pm", "12:15:00 AM")])
def test_a_logger_s_date_and_time_of_day_are_joined(read, times):
    content = "Date;Time;value\n17.03.2026;{};1\n17.03.2026;{};2\n17.03.2026;;9\n18.03.2026;{};3\n".format(*times)
    domain = {"t": ["0 hour", "24 hour"], "start": "2026-03-17 08:00"}
    keys = {"columns": {"t": ["Date", "Time"]}, "holdout": {"t": {"from": "2026-03-18 00:10"}}}
    statement = read(content, domain=domain, **keys)
    assert statement.tables[0].points[:, 0].tolist() == pytest.approx([0, 6.5])
    assert statement.held_out[0].points[:, 0].tolist() == pytest.approx([16.25])


def test_a_time_of_day_is_not_taken_for_a_duration(read):
    domain = {"t": ["0 hour", "24 hour"], "start": "2026-03-17 08:00"}
    with pytest.raises(InputError, match="'08:30:00' is ambiguous"):
        read("t,value\n08:30:00,1\n09:00:00,2\n", domain=domain)
    assert read("t,value\n00:30:00,1\n09:00:00,2\n", domain=domain).tables[0].points[:, 0].tolist() == [0.5, 9]


def test_units_in_headers(read, value_of):
    content = "t [MIN];T (°C);sd [mK]\n30;20,5;100\n90;21;200\n"
    (table,) = read(content, domain={"t": [0, "2 hour"]}, fields={"T": "K"}).tables
    assert (table.points[:, 0].tolist(), table.value.tolist(), table.sd.tolist()) == (
        [0.5, 1.5],
        [20.5, 21],
        [0.1, 0.2],
    )
    assert value_of(table.expression, T=300.0) == pytest.approx(26.85)
    assert read(content, domain={"t": [0, 100]}, fields=["T"]).tables[0].points[:, 0].tolist() == [30, 90]


@pytest.mark.parametrize(
    ("cells", "keys"),
    [
        (["2025-05-02 06:00", "2025-05-13T12:00:00"], {}),
        (["02/05/2025 06:00", "13/05/2025 12:00"], {}),
        (["5/2/2025 6:00 AM", "5/13/2025 12:00 PM"], {}),
        (["02.05.2025 06:00", "13.05.2025 12:00"], {}),
        (["2 May 2025 06:00", "13-May-2025 12:00"], {}),
        (["30:00:00", "300:00:00"], {}),
        (["202505020600", "202505131200"], {"date_format": "%Y%m%d%H%M"}),
    ],
)
def test_dates(read, cells, keys):
    content = "t,value\n" + "".join(f"{cell},1\n" for cell in cells)
    assert read(content, domain=DAYS, **keys).tables[0].points[:, 0].tolist() == [1.25, 12.5]


def test_time_zones(read):
    domain = {"t": [0, "5 hour"], "start": datetime.datetime(2025, 5, 1, tzinfo=datetime.UTC)}
    assert read("t,value\n2025-05-01T03:00+02:00,1\n", domain=domain).tables[0].points.tolist() == [[1]]
    with pytest.raises(InputError, match="only one has a time zone"):
        read("t,value\n2025-05-01T03:00,1\n", domain=domain)


def test_selecting_and_holding_out(read):
    content = "well,run,t,value\nA,1,2025-05-02,1\nB,1,2025-05-03,2\nA,2,2025-05-04,broken\nA,1,2025-06-01,4\n"
    statement = read(
        content, domain=DAYS, where={"well": "a", "run": 1}, holdout={"t": {"from": datetime.date(2025, 6, 1)}}
    )
    assert (statement.tables[0].value.tolist(), statement.held_out[0].value.tolist()) == ([1], [4])


def test_rows_left_out_are_counted(read):
    statement = read("x,value\n1,NA\n2,5\n,6\n3,-9999\n4,err\nTotal,11\n", missing=[-9999, "ERR"])
    assert (statement.tables[0].value.tolist(), statement.tables[0].left_out) == ([5], 5)
    assert "4 rows left out for a blank cell (line 2, 4, 5, 6)" in statement.notes[0]


@pytest.mark.parametrize(
    ("content", "keys", "message"),
    [
        ("", {}, "empty"),
        ("x,value\n", {}, "no rows"),
        ("x,valeu\n1,2\n", {}, "no column 'value'; did you mean 'valeu'"),
        ("1,2\n3,4\n", {}, "no header"),
        ("x,value,value\n1,2,3\n", {}, "columns 2, 3 all fit"),
        ("x,value\n1,2\n11,2\n", {}, "line 3: x = 11 is outside the domain"),
        ("x,value,sd\n\n1,2,0\n", {}, "line 3: sd must be positive"),
        ("x,value\n1,2\n2,3x\n", {}, "line 3, column 'value': '3x' is not a number"),
        ("x,value\n1,2\nabout 2,3\n4,5\n", {}, "line 3, column 'x'"),
        ("about 1,2\n3,4\n", {"columns": {"x": 1, "value": 2}}, "line 1, column 1"),
        ("x,value\n1,inf\n", {}, "not a finite number"),
        ("x,value\n1,5,2,5\n", {}, "line 2 has 4 cells"),
        ("x value sd\n1 2 3\n1 3\n", {}, "line 3 has 2 cells"),
        ('x,value,note\n1,2,"a\n2,3,b\n3,4,c\n', {}, "quotation mark on line 2"),
        ("x;value\n1;1.234\n", {}, "'1.234' is ambiguous"),
        ("x;value\n0,5;35,820\n1,5;35,880\n", {}, "line 2.*'35,820' is ambiguous"),
        ("x;value\n0,5;961\n1,5;1,021\n", {}, "line 3.*'1,021' is ambiguous"),
        ('x,value\n1,"1,234"\n', {}, "'1,234' is ambiguous"),
        ("x,value\n1,2\n2,-9999\n", {}, "looks like a mark for a gap"),
        ("x,value\n1,2\n", {"where": {"x": 3}}, "no row has the value 3; the column holds 1"),
        ("x,value,well\n1,2,P30\n", {"holdout": {"well": "P03"}}, "did you mean 'P30'"),
        ("x,value\n1,2\n", {"columns": {"X": "x"}}, "did you mean 'x'"),
        ("x,value\n1,2\n", {"on": "left"}, "not on the side left"),
        ("x [s],value\n1,2\n", {"domain": {"x": [0, "5 m"]}}, "units do not match"),
        ("t,value\n01/06/2025,1\n", {"domain": DAYS}, "line 2.*ambiguous"),
        ("t,value\n13.05.2025 12.30,1\n", {"domain": DAYS}, "line 2.*not a date"),
        ("t,value\n13/05/25,1\n", {"domain": DAYS}, "two digits"),
        ("t,value\n13/05/2025,1\n05/14/2025,1\n", {"domain": DAYS}, "line 3.*not a date"),
        ("t,value\n2025-05-02,1\n", {"domain": {"t": [0, "9 day"]}}, 'start = "2025-05-02'),
    ],
)
def test_faults_name_the_file_the_place_and_the_cause(read, content, keys, message):
    with pytest.raises(InputError, match=rf"data\[1\] \(.*table.csv\): .*{message}"):
        read(content, **keys)


@pytest.mark.parametrize(
    ("content", "keys"),
    [
        ("x;value\n0,500;35,820\n1,500;35,880\n", {}),
        ("x;value\n0,5;35,820\n1,5;35,880\n", {"decimal": ","}),
        ("x,value\n0.5,35.820\n1.5,35.880\n", {}),
    ],
)
def test_padded_decimals_are_not_taken_for_thousands(read, content, keys):
    assert read(content, **keys).tables[0].value.tolist() == [35.82, 35.88]


def test_a_stated_decimal_mark_settles_the_doubt(read):
    assert [read("x;value\n1;1.234\n", decimal=mark).tables[0].value[0] for mark in ".,"] == [1.234, 1234]


def test_inputs(tmp_path):
    def known(content, **keys):
        (tmp_path / "in.csv").write_text(content)
        inputs = {"f": {"file": tmp_path / "in.csv"} | keys}
        statement = Problem(fields={"u": "m"}, domain={"x": [0, "2 m"], "t": [0, "1 hour"]}, inputs=inputs).statement
        return statement.inputs["f"], statement.notes

    series, notes = known("t [min],f [cm]\n30,5\n0,2\n", unit="m")
    assert (series.axes, series.grid[0].tolist(), series.values.tolist()) == (("t",), [0, 0.5], [0.02, 0.05])
    assert "covers t only from 0 to 0.5" in notes[0]
    profile, _ = known("t,a,b\n0,1,2\n1,3,4\n", columns={"value": ["a", "b"]}, at={"x": [0, 2]}, where={"t": 0})
    assert (profile.axes, profile.values.tolist()) == (("x",), [1, 2])
    for content, message in [
        ("t,f\n0,1\n0,2\n1,3\n", "two values at t = 0"),
        ("x,t,f\n0,0,1\n1,1,2\n", "do not fill a grid"),
    ]:
        with pytest.raises(InputError, match=message):
            known(content)


def test_measured_files_are_read_as_they_are(shared, read):
    def table(name, domain, fields, **keys):
        return read((shared / "data" / "measured" / name).read_bytes(), domain=domain, fields=fields, **keys).tables[0]

    def rows(name):
        return len((shared / "data" / "measured" / name).read_text().strip().splitlines())

    linz = table("trt_linz.csv", {"t": [0, "100 hour"]}, {"Tf": "degC"})
    assert (linz.points[0, 0], linz.value[0], len(linz.value)) == (
        pytest.approx(9.95),
        21.86363519,
        rows("trt_linz.csv") - 1,
    )
    rod = table("aluminium_rod_harmonic.csv", {"t": [0, 1e4]}, ["T"], columns={"t": 1, "value": 3})
    assert (rod.value[0], len(rod.value)) == (3.89, rows("aluminium_rod_harmonic.csv"))
    soil = table("soil_temperature.csv", DAYS, {"T": "degC"}, columns={"t": "DATETIME_END", "value": "TS_3_1_1"})
    assert (soil.points[1, 0], soil.value[0]) == (pytest.approx(1 / 24), 11.8905)
    assert len(soil.value) + soil.left_out == rows("soil_temperature.csv") - 1
