"""A unit that a file states is used, and one that it may state is asked about."""

import numpy as np
import pandas as pd
import pint
import pytest
import xarray as xr

from pdeinfer.errors import InputError
from pdeinfer.problem.units import parse_unit
from pdeinfer.problem_file import Problem
from pdeinfer.results.report.description import columns_table

SECONDS = {"t": ["0 s", "1000 s"]}


def values_in(statement, unit):
    (table,) = statement.tables
    return parse_unit(table.unit).convert(table.value, parse_unit(unit)).tolist()


@pytest.fixture
def first_value(read):
    """The first value, in the field's unit, of a table with this text above its numbers."""

    def value(top, unit="m", **keys):
        content = f"{top}\n1;50\n2;59\n"
        return values_in(
            read(content, domain=SECONDS, fields={"h": unit}, **{"columns": {"t": 1, "value": 2}} | keys), unit
        )[0]

    return value


@pytest.mark.parametrize(
    ("header", "unit", "expected"),
    [
        *(
            (each, "m", 0.5)
            for each in [
                "h / cm",
                "h/cm",
                "level in cm",
                "Level, cm",
                "h (cm) @ well 3",
                "h[CM]",
                "h (in cm)",
                "h (cm, mean)",
            ]
        ),
        *((each, "degC", 10) for each in ["Temp, °F", "Temp °F", "T (F)", "Temp, °F (S/N: 1, 2)", "Temp deg F"]),
        ("T [deg K]", "degC", -223.15),
        ("Q / m3/h", "m^3/s", 50 / 3600),
        ("Flow L/min", "m^3/s", 0.05 / 60),
        ("k in W/(m K)", "W/(cm K)", 0.5),
        ("h / 10^-3 m", "m", 0.05),
        ("RH, % (S/N: 1, 2)", "1", 0.5),
        ("moisture, %", "1", 0.5),
        ("% moisture", "1", 0.5),
        *((each, "m", 50) for each in ["h (m a.s.l.)", "h_m", "head_in_well", "Level, A", "h_min", "x_rod", "h_obs"]),
        *((each, "degC", 50) for each in ["T_in", "T_10_cm", "T_day", "TS_3_1_1", "T at 10 cm", "C1"]),
    ],
)
def test_headers(first_value, header, unit, expected):
    assert first_value(f"t;{header}", unit) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("header", "unit", "suggested"),
    [
        *((each, "m", "cm") for each in ["h_cm", "Depth cm", "LevelCm", "Lvl_cm_Avg", "h.cm", "H_CM", "cm"]),
        *((each, "degC", "degF") for each in ["temp_f", "TempF", "T_degF"]),
        *((each, "m^3/s", "m3.*d") for each in ["Q_m3_d", "Q_m3_per_day", "Q_m3d"]),
        ("p_kPa", "m", "kPa"),
        ("theta_pct", "1", "pct"),
    ],
)
def test_a_name_that_may_hold_another_unit_stops(first_value, header, unit, suggested):
    with pytest.raises(InputError, match=f"(?i)may give the unit {suggested}.*units = {{ value ="):
        first_value(f"t;{header}", unit)
    assert first_value(f"t;{header}", unit, units={"value": unit}) == 50


@pytest.mark.parametrize(
    "top",
    [
        "t;h\ns;cm",
        "t;h\n[s];(cm)",
        "t;h\ns;cm\n;Avg",
        "#t;h\n#s;cm",
        "BARO\nUNIT: kPa\nh\nUNIT: cm\nOffset: 0.0 m\nt;h",
        "# units: cm\nt;h",
        "% Length unit;cm\n% t;h",
        "# t in s, h in cm\nt;h",
        "# t (s), h (cm)\nt;h",
        "# Units: t in s, h in cm\nt;h",
        '# h_unit = "cm"\nt;h',
        "# h: water level [cm]\nt;h",
        "# Column 1: time (s)\n# Column 2: level (cm)",
        '# {"units": {"t": "s", "h": "cm"}}\nt;h',
        "h\nUnit: cm\nT\nUnit: degC\nt;h",
        "t;h\nin s;in cm",
        "t;h\n---;---\ns;cm",
        "Operator;Doe;north\nTime;Level [cm];flag",
        "#  17  0065  Gage height, cm (mean)\nt;17_0065",
    ],
)
def test_units_above_and_under_the_header(first_value, top):
    assert first_value(top) == pytest.approx(0.5)


@pytest.mark.parametrize(
    "top",
    [
        "Well depth (ft): 12\nt;h",
        "Offset: 3 cm\nt;h",
        "Elevation (ft);120\nt;h",
        "sep=;\nt;h",
        "t;h\n[s];-",
        "# h: in situ level\nt;h",
        "t;h\n5s;14n",
    ],
)
def test_what_is_no_unit_of_the_column(first_value, top):
    assert first_value(top) == 50


@pytest.mark.parametrize(
    ("top", "message"),
    [
        ("Water levels in cm\nt;h", "line 1 may give the unit cm"),
        ("# h error (cm)\nt;h", "line 1 may give the unit cm"),
        ("# Diameter of h well in mm\nt;h", "line 1 may give the unit mm"),
        ("t;h\n0;1\n# units: cm", "line 3 may give the unit cm"),
        ("Taken by: flag\nUnit: cm\nt;h;flag", "line 2 may give the unit cm"),
        ("s cm -\nt;h", "line 1 may give the unit cm"),
        ("Depth unit: ft\nt;h", "line 1 may give the unit ft"),
        ("t;h [mm]\ns;cm", "the header gives the unit mm, but line 2 gives cm"),
        ("t;h\ns;[furlang]", "did you mean 'furlong'"),
        ("t;h\ns;0.1 m", "not a unit"),
        ("# h measured in centimetres above datum\nt;h", "may give the unit centimetres"),
        ("t;p (kPa) @ 2", "units do not match"),
        ("t;h / kPa", "units do not match"),
        ("t;h (m x 100)", "not a unit"),
        ("h\nUNIT: kPa\nt;h", "units do not match"),
    ],
)
def test_doubts_are_named(first_value, top, message):
    with pytest.raises(InputError, match=message):
        first_value(top)


def test_a_list_of_the_columns_is_no_unit(read):
    assert read("# t, h\nt,h\n1,2\n", domain=SECONDS, fields={"h": "m"}).tables[0].points.tolist() == [[1]]


@pytest.mark.parametrize("header", ["t (min.)", "t / min", "t, minutes", "t in min"])
def test_a_coordinate_is_found_and_converted(read, header):
    assert read(f"{header};h\n2;5\n", domain=SECONDS, fields={"h": "m"}).tables[0].points.tolist() == [[120]]


def test_an_export_with_a_commented_header_between_blanks(read):
    content = (
        "% Nodes:    2\n% Length unit:   mm\n% x      y      T (degC) @ t=60\n1.0    2.0    20.5\n3.0  4.0  21.5\n"
    )
    statement = read(content, domain={"x": [0, "1 m"], "y": [0, "1 m"]}, fields={"T": "K"})
    assert statement.tables[0].points.tolist() == [[0.001, 0.002], [0.003, 0.004]]
    assert values_in(statement, "K") == pytest.approx([293.65, 294.65])
    assert columns_table(statement)[1:] == [
        ["table", "'T (degC) @ t=60'", "value", "degC", "the header"],
        ["table", "'x'", "x", "mm", "line 2"],
        ["table", "'y'", "y", "mm", "line 2"],
    ]


def test_a_row_of_units_above_the_table(read):
    content = "Samples\t1\t1\t\nY_Unit_Label\tmV\tkPa\t\nX_Value\ta\tb\tComment\n0\t1500\t7\n"
    statement = read(content, domain=SECONDS, fields={"u": "V"}, columns={"t": "X_Value", "value": "a"})
    assert values_in(statement, "V") == [1.5]


def test_the_units_of_arrays():
    minutes, centimetres = pint.Quantity([1.0, 2], "min"), pint.Quantity([25.0, 27], "cm")
    labelled = xr.DataArray([25.0, 27], {"t": ("t", [1, 2], {"units": "min"})}, name="h", attrs={"units": "cm"})
    for table in (
        {"t": minutes, "h": centimetres},
        {"t": labelled["t"], "h": labelled},
        {"t": minutes, "h": xr.DataArray(centimetres)},
        labelled,
        xr.DataArray(labelled, attrs={"Unit": "cm"}),
        labelled.to_dataset(),
    ):
        statement = Problem(fields={"h": "m"}, domain=SECONDS, data=[{"table": table}]).statement
        assert (statement.tables[0].points[:, 0].tolist(), values_in(statement, "m")) == ([60, 120], [0.25, 0.27])


@pytest.mark.parametrize(("unit", "expected"), [("%", [25, 50.5]), ("1", [0.25, 0.505]), ("permille", [250, 505])])
def test_percent_cells(read, tmp_path, unit, expected):
    with pd.ExcelWriter(tmp_path / "a.xlsx", engine="xlsxwriter") as book:
        pd.DataFrame({"t": [1, 2], "h": [0.25, 0.505]}).to_excel(book, index=False, startrow=2)
        book.sheets["Sheet1"].set_column(1, 1, None, book.book.add_format({"num_format": "0.0%"}))
    for content, name in ((None, "a.xlsx"), ("t;h\n1;25%\n2;50,5 %\n", "a.csv"), ("t h\n1 25 %\n2 50.5%\n", "a.txt")):
        assert values_in(read(content, name, SECONDS, {"h": unit}), unit) == pytest.approx(expected)


def test_plain_cells_under_a_percent_header_are_not_scaled(read, tmp_path):
    pd.DataFrame({"t": [1, 2], "h [%]": [0.25, 0.5]}).to_excel(tmp_path / "a.xlsx", index=False)
    assert values_in(read(None, "a.xlsx", SECONDS, {"h": "%"}), "%") == [0.25, 0.5]
    with pytest.raises(InputError, match="'5%' is a percentage"):
        read("t,h\n1,5%\n", domain=SECONDS, fields={"h": "m"})


def test_a_stored_problem_is_not_judged_again():
    """As a result of 0.1.0 holds it: with a header that is now asked about, and no account of the units."""
    data = {
        "table": {"t": [1, 2], "h_cm": [3, -7999]},
        "columns": {"value": "h_cm"},
        "missing": [],
        "units": {"value": "m"},
    }
    problem = Problem(fields={"h": "m"}, domain=SECONDS, data=data)
    text, arrays = problem.pack()
    text = (
        text.replace('"column_units"', '"unused"')
        .replace('"missing": []', '"missing": [1]')
        .replace('"value": "m"', "")
    )
    np.testing.assert_array_equal(Problem.unpack(text, arrays).statement.tables[0].value, [3, -7999])


@pytest.mark.parametrize("columns", [{"t": 1, "value": 3}, {"t": "time", "value": "level"}])
def test_units_among_rows_of_notes(read, columns):
    content = '"logger","site 2"\n"time","n","level"\n"clock","","north"\n"s","RN","cm"\n"","","Min"\n1,0,50\n'
    assert values_in(read(content, domain=SECONDS, fields={"h": "m"}, columns=columns), "m") == [0.5]


def test_a_problem_stored_by_the_first_release_keeps_its_reading_of_degrees(value_of):
    problem = Problem(fields={"T": "K"}, domain=SECONDS, data={"table": {"t": [1], "T [deg K]": [300]}})
    text, arrays = problem.pack()
    for stored, expected in ((text, 1), (text.replace(', "revision": 2', ""), 180 / np.pi)):
        assert value_of(Problem.unpack(stored, arrays).statement.tables[0].expression, T=1.0) == pytest.approx(expected)
