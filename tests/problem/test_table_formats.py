"""Tables in other formats and encodings, and with notes, comments and times as loggers write them."""

import gzip
import io

import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, strategies as st
from scipy.io import savemat

from pdeinfer.errors import InputError
from pdeinfer.problem import limits
from pdeinfer.problem.files import decode
from pdeinfer.problem.keys import SourceKeys
from pdeinfer.problem_file import Problem
from pdeinfer.studies.simulation.sheets import write

HOURS = {"t": ["0 hour", "9000 hour"], "start": "2025-05-01 00:00"}
IN_UTC = HOURS | {"start": "2025-05-01 00:00Z"}


def rows(statement):
    (table,) = statement.tables
    return np.column_stack([table.points, table.value]).round(9).tolist()


@pytest.mark.parametrize(
    ("content", "keys"),
    [
        *(
            (f"{mark} made today\n{mark} x,value\n1,5\n{mark} 7 minutes lost\n2,6\n", {})
            for mark in ["%", "!", ";", "//", "*", "--"]
        ),
        ("x,value\nsite A,north\nm,m\n,Avg\n1,5\nx,value\nm,m\n2,6\n", {}),
        ("x\tvalue\tcode\n5s\t14n\t10s\n1\t5\tP\n2\t6\tP\n", {}),
        ('"fmt","site","v1"\n"a","b","c"\n"m","m",""\n"","Avg",""\n1,5,0\n2,6,0\n', {"columns": {"x": 1, "value": 2}}),
        ("x,value\n1,5\nREM restart\n2,6\n", {"skip": "REM"}),
        ("x,value\ndepth,10\n1,5\n2,6\nSumme,11\nENDE\n", {"skip": ["depth"]}),
        ("well,x,value\n#1,1,5\n#2,2,6\nMittel,1.5,5.5\n", {"skip": "Mittel"}),
        ("x,value,Höhe\n1,5\n2,6\n".encode("cp850"), {"encoding": "cp850", "columns": {"sensor": "Höhe"}}),
        ("x,value\n1,5\n2,6\n".encode("utf-16-le"), {"encoding": "UTF-16LE"}),
    ],
)
def test_notes_comments_and_encodings(read, content, keys):
    assert rows(read(content, **keys)) == [[1, 5], [2, 6]]


@pytest.mark.parametrize("last", ["Gesamt,7,19.9", "Moyenne,2.33,6.63"])
def test_a_row_that_sums_up_the_others_is_queried(read, last):
    content = f"well,x,value\nA,1,5.1\nB,2,6.4\nC,4,8.4\n{last}\n"
    with pytest.raises(InputError, match=rf"line 5 is the sum or mean.*skip = \['{last.split(',')[0]}'\]"):
        read(content)
    assert len(rows(read(content, skip=[]))) == 4


@given(st.text('x1,;#%"\n °µ³é€±öß–', max_size=30), st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]))  # noqa: RUF001
def test_text_is_decoded_as_it_was_written(text, encoding):
    text = f"{text} °C"  # which is not valid UTF-8 in Windows-1252
    assert decode(text.encode(encoding)) == text


def test_a_wrong_encoding_is_named(read):
    with pytest.raises(InputError, match="not text in utf-8"):
        read("x,value,°\n1,2\n".encode("cp1252"), encoding="utf-8")
    with pytest.raises(InputError, match="name of an encoding"):
        read("x,value\n1,2\n", encoding="zip")


@pytest.mark.parametrize(
    ("content", "domain", "keys", "expected"),
    [
        *((f"t,u\n2025-05-01 12:00:00 {zone},1", IN_UTC, {}, 10) for zone in ["UTC+02:00", "GMT+2", "GMT+0200", "+02"]),
        ("t,u\n13/05/2025 12:00 UTC-05:30,1", IN_UTC, {}, 305.5),
        ("Date Time (UTC),u\n2025-05-01 12:00,1", HOURS, {"columns": {"t": "Date Time"}}, 12),
        ("t [yyyy-mm-dd hh:mm],u\n2025-05-01 12:00,1", HOURS, {"where": {"t": "2025-05-01 12:00"}}, 12),
        ('"Date Time, GMT-04:00",u\n2025-05-01 12:00,1', IN_UTC, {"columns": {"t": "Date Time"}}, 16),
        *(
            (f"t;u\n{cell};1", HOURS, {}, 48)
            for cell in ["2025-05-02 24:00:00", "2025-05-02T24:00", "02.05.2025 24:00"]
        ),
        *(
            (f"t;u\n{cell};1", HOURS, {}, 40.5)
            for cell in ["PT40H30M00S", "P1DT16H30M", "1 days 16:30:00", "1 day, 16:30:00"]
        ),
        ("t,u\n2025-05-01 12:00 (UTC + 2),1", IN_UTC, {}, 10),
        ("t,u\n20250501T120000,1", HOURS, {}, 12),
        ("t,u\nPT0.5H,1", HOURS, {}, 0.5),
        ("t,u\n01.05.2025 12.30,1", HOURS, {"date_format": "%d.%m.%Y %H.%M"}, 12.5),
        ("D;C;u\n2025-05-01;12:00:00+02:00;1", IN_UTC, {"columns": {"t": ["D", "C"]}}, 10),
        *(
            ("D;C;u\n02/05/25;12:00;1", HOURS, {"columns": {"t": ["D", "C"]}, "date_format": pattern}, 36)
            for pattern in ["%d/%m/%y", "%d/%m/%y %H:%M"]
        ),
        ("t,u\nUTC+1,-\n2025-05-01 12:00,1", IN_UTC, {}, 11),
        ("Date Time u\n2025-05-01 10:00:00 1", HOURS, {"columns": {"t": ["Date", "Time"]}}, 10),
        ("t u\n5/13/2025 2:00 PM 1", HOURS, {}, 302),
        ("Date,Time,ms,u\n2025/05/01,10:00:00,900,1", HOURS, {"columns": {"t": ["Date", "Time"]}}, 10.00025),
        (
            "#YY MM DD hh u\n#yr mo dy hr -\n2025 05 02 06 1",
            HOURS,
            {"columns": {"t": [1, 2, 3, 4]}, "date_format": "%Y %m %d %H"},
            30,
        ),
    ],
)
def test_times(read, content, domain, keys, expected):
    assert rows(read(content, domain=domain, **keys)) == [[expected, 1]]


@pytest.fixture
def netcdf_times(read, tmp_path):
    def times(units, calendar="standard", domain=HOURS, steps=(0, 1)):
        time = ("t", np.array(steps, float), {"units": units, "calendar": calendar})
        unused = ("m", [0.0], {"units": "months since 1960-01-01"})
        xr.Dataset({"u": ("t", [1, 2]), "month": unused}, {"t": time}).to_netcdf(tmp_path / "a.nc", engine="h5netcdf")
        return [time for time, _ in rows(read(None, "a.nc", domain))]

    return times


def test_netcdf_zones_and_calendars(netcdf_times):
    assert netcdf_times("hours since 2025-05-01 00:00:00 -6:00", domain=IN_UTC) == [6, 7]
    assert netcdf_times("minutes since 2025-5-1 0:0:0 0:00", domain=IN_UTC, steps=(0, 30)) == [0, 0.5]
    assert netcdf_times("hours since 2025-05-01", domain=HOURS | {"start": "2025-05-01T00:00+02:00"}) == [2, 3]
    assert netcdf_times("days since 2025-05-01T00:00:00Z") == [0, 24]
    assert netcdf_times("days since 2024-01-01", "noleap", steps=(365 + 120, 365 + 121)) == [0, 24]
    assert netcdf_times("days since 2025-01-01", "360_day", steps=(120, 150)) == [0, 720]
    # The standard calendar is Julian before 1582, which makes 1 January of the year 1 two days earlier.
    ordinal = pd.Timestamp("2025-05-01").toordinal()
    assert netcdf_times("days since 1-1-1 00:00:0.0", steps=(ordinal + 1, ordinal + 2)) == [0, 24]
    with pytest.raises(InputError, match="only one has a time zone"):
        netcdf_times("hours since 2025-05-01 00:00:00 -06:00")
    with pytest.raises(InputError, match="'months since 2025-05-01', and not in days"):
        netcdf_times("months since 2025-05-01")


def test_dates_that_xarray_has_decoded_in_another_calendar():
    days = xr.date_range("2025-05-30", periods=2, calendar="360_day", use_cftime=True)
    table = xr.DataArray([5, 6], {"t": days}, name="u")
    assert rows(Problem(fields=["u"], domain=HOURS, data=[table]).statement) == [[29 * 24, 5], [30 * 24, 6]]


def save_hdf5_mat(path, arrays):
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, array in arrays.items():
            file[name] = np.atleast_2d(array).T
    with open(path, "r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")


@pytest.mark.parametrize(
    ("name", "save"),
    [("a.npz", lambda path, arrays: np.savez_compressed(path, **arrays)), ("a.mat", savemat), ("a.mat", save_hdf5_mat)],
)
def test_arrays_in_numpy_and_matlab_files(read, tmp_path, monkeypatch, name, save):
    def saved(arrays, domain=None, **keys):
        save(tmp_path / name, {key: np.array(values, float) for key, values in arrays.items()})
        return rows(read(None, name, domain, **keys))

    numbered, plane = {"x": 1, "value": 3}, {"x": [0, 9], "t": [0, 9]}
    assert saved({"x": [1, 2], "u": [[5], [6]], "other": [1, 2, 3]}) == [[1, 5], [2, 6]]
    assert saved({"data": [[1, 0, 5], [2, 0, 6]]}, columns=numbered) == [[1, 5], [2, 6]]
    assert saved({"a": [1], "b": [[1, 0, 5], [2, 0, 6]]}, columns=numbered, sheet="b") == [[1, 5], [2, 6]]
    grid = saved({"x": [1, 2], "t": [3, 4, 5], "u": np.outer([3, 4, 5], [1, 2])}, plane)
    assert sorted(grid) == [[x, t, x * t] for x in (1, 2) for t in (3, 4, 5)]
    with pytest.raises(InputError, match="fits no one axis"):
        saved({"x": [1, 2], "t": [3, 4], "u": np.eye(2)}, plane)
    monkeypatch.setattr(limits, "FILE_BYTES", 50_000)
    with pytest.raises(InputError, match="above the limit"):
        saved({"x": np.zeros(10_000), "u": np.zeros(10_000)})


def test_pickles_are_not_loaded(read):
    np.savez(stream := io.BytesIO(), x=[1], u=np.array([{}]))
    with pytest.raises(InputError, match="Object arrays cannot be loaded"):
        read(stream.getvalue(), "a.npz")


def test_the_limit_holds_for_the_unpacked_size(read, monkeypatch):
    monkeypatch.setattr(limits, "FILE_BYTES", 1000)
    assert rows(read(gzip.compress(b"x,u\n1,5\n"), "a.csv.gz")) == [[1, 5]]
    with pytest.raises(InputError, match="unpacked, it is above the limit of 1,000"):
        read(gzip.compress(b"x,u\n" + b"1,5\n" * 1000), "a.csv.gz")
    with pytest.raises(InputError, match="cannot be unpacked"):
        read(gzip.compress(b"x,u\n1,5\n")[:-9], "a.csv.gz")


def test_polars_frames():
    import polars

    times = polars.Series(np.array(["2025-05-01T12"] * 3, "M8[ns]")).dt.replace_time_zone("Europe/Paris")
    frame = polars.DataFrame(
        {
            "t": times,
            "u": [5, None, 6],
            "unused": [None] * 3,
            "sensor": polars.Series(["a", "b", None], dtype=polars.Categorical),
        }
    )
    statement = Problem(fields=["u"], domain=IN_UTC, data=[frame]).statement
    assert (rows(statement), statement.tables[0].sensor.tolist()) == ([[10, 5], [10, 6]], ["a", ""])


def test_a_damaged_parquet_footer_gives_one_message(read, capfd):
    with pytest.raises(InputError, match=r"cannot be read as a \.parquet file"):
        read(b"PAR1" + bytes(40) + (20).to_bytes(4, "little") + b"PAR1", "a.parquet")
    assert not capfd.readouterr().err


@pytest.mark.parametrize("gap", [pd.NA, np.ma.masked, None])
def test_lists_of_scalars(gap):
    days = list(np.array(["2025-05-02", "2025-05-03"], "M8[ns]"))
    table = {"t": days, "u": [np.float32(1.125), gap]}
    assert rows(Problem(fields=["u"], domain=HOURS, data={"table": table}).statement) == [[24, 1.125]]


LABELS = ["=2+2", "{=1}", "@a", "+b", "-3", "http://a"]


@pytest.mark.parametrize("name", ["a.csv", "a.tsv.gz", "a.xlsx", "a.parquet", "a.nc", "a.nc.gz"])
def test_simulated_labels_stay_text_and_read_back(read, tmp_path, name):
    write(pd.DataFrame({"sensor": LABELS, "x": range(6), "=u": np.arange(6.0) ** 2}), tmp_path / name, SourceKeys())
    (table,) = read(None, name, columns={"value": "=u"}).tables
    assert (table.sensor.tolist(), table.value.tolist()) == (LABELS, [0, 1, 4, 9, 16, 25])
    if name == "a.csv":
        assert (tmp_path / name).read_text().startswith("sensor,x,'=u\n'=2+2,0,0\n")
    if name == "a.xlsx":
        from openpyxl import load_workbook

        assert {cell.data_type for row in load_workbook(tmp_path / name).active for cell in row} == {"s", "n"}
