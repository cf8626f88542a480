"""A table as people save it gives the samples of the clean file, or a message with the cause."""

import itertools
from pathlib import Path

import numpy as np
import pytest

from commands import fit, read_json, workspace  # noqa: F401
from fusefield.cli import main
from fusefield.tasks.errors import TaskError
from fusefield.tasks.readers import Options, limits, read_data, read_points, table_layout, tables
from fusefield.tasks.readers.columns import TableOptions

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

VALUES = [[1234.5, -0.25, 7], [2000, 3.125, 8.5], [-4321.75, 0.001, 9]]
CLEAN = "x,y,value\n1234.5,-0.25,7\n2000,3.125,8.5\n-4321.75,0.001,9\n"
BODY = CLEAN.partition("\n")[2]
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")


def read(text, **options):
    Path("a.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_data(Path("a.csv"), None, Options(table=TableOptions(**options)))


def numbers(samples):
    return np.hstack([samples.inputs, samples.targets]).tolist()


def each_line(change, text=CLEAN):
    return "".join(change(i, line) + "\n" for i, line in enumerate(text.splitlines()))


NAMED = {
    "clean": CLEAN,
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "spaces after commas": CLEAN.replace(",", " , "),
    "quoted": each_line(lambda _, line: '"' + line.replace(",", '","') + '"'),
    "quoted decimal commas": each_line(lambda _, s: '"' + s.replace(";", '","') + '"', SEMICOLONS),
    "a separator's hint": "sep=;\n" + SEMICOLONS,
    "a title": "Survey of 2024, north\n\n" + CLEAN,
    "a padded title": "Survey,,\nPoints:,3,\n,,\n" + CLEAN,
    "units": CLEAN.replace("value\n", "value\nm,m,kg\n"),
    "empty rows": CLEAN.replace("\n", "\n\n,,\n"),
    "a trailing separator": CLEAN.replace("\n", ",\n"),
    "an empty first column": each_line(lambda _, line: "," + line),
    "numpy": "# x y value\n" + BODY.replace(",", " "),
    "pandas": each_line(lambda i, line: f"{i - 1 if i else ''},{line}"),
    "comments": CLEAN.replace("7\n", "7\n# checked, 1, 2\n"),
    "joined": CLEAN.replace("7\n", "7\nx,y,value\n"),
    "thousands": CLEAN.replace("1234.5", '"1,234.5"').replace("2000", '"2,000"'),
    "thousands by points": SEMICOLONS.replace("1234", "1.234").replace("2000", "2.000"),
    "thousands by spaces": SEMICOLONS.replace("1234", "1 234").replace("2000", "2\xa0000"),
    "typeset": CLEAN.replace("-", "\N{MINUS SIGN}").replace("0.001", "1E-3").replace(",9", ",+9."),
}
UNNAMED = {
    "no header": BODY,
    "a count of points": "3\n" + BODY.replace(",", "   "),
    "a title alone": "Points of the survey\n" + BODY.replace(",", " "),
    "pandas' numbered columns": each_line(lambda i, line: f"{i - 1},{line}" if i else ",0,1,2"),
    "Latin-1": CLEAN.replace("value", "h\xf6he").encode("latin-1"),
    "a picture's signature": CLEAN.replace("x,", "BMI,"),
}


@pytest.mark.parametrize("name", NAMED | UNNAMED)
def test_ordinary_variants_give_the_clean_samples(name):
    samples = read((NAMED | UNNAMED)[name])
    assert numbers(samples) == VALUES and samples.n_outputs == 1
    assert name in UNNAMED or list(samples.names) == ["x", "y", "value"]


def test_random_tables_in_every_dialect(monkeypatch):
    monkeypatch.setattr(tables, "_CELLS_AT_ONCE", 16)
    random = np.random.default_rng(0)
    dialects = itertools.product(table_layout.SEPARATORS.values(), ".,", (0, 1, 2), range(8))
    for separator, mark, n_heads, _ in dialects:
        if separator == mark:
            continue
        shape = random.integers(2, 12), random.integers(2, 6)
        values = (random.normal(size=shape) * 10.0 ** random.integers(-1, 7, shape[1])).round(2)
        rows = [[f"{each:.2f}".replace(".", mark) for each in row] for row in values]
        heads = [["Results"], [f"c{i}" for i in range(shape[1])]][2 - n_heads :]
        text = "".join(separator.join(row) + "\n" for row in heads + rows)
        assert numbers(read(text)) == values.tolist(), text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x;y\n1,234;5\n2,500;6\n", "1,234 in line 2 may have decimals or thousands"),
        ("x;y\n1.234;5\n2.500;6\n", "1.234 in line 2 may have decimals or thousands"),
        ("x;y\n1,5;5\n2.5;6\n", "line 3 has '2.5' .* a decimal comma"),
        ("x,y\n1,5,2,5\n3,5,4,5\n", "line 1 names 2 columns, but the rows have 4"),
        ("x,2019,2020\n" + BODY, "data.header_line=1"),
        ("5%,6%,7%\n" + BODY, "line 1 is neither"),
        (CLEAN.replace("1234.5,-0.25,7", "(1),(2),(3)"), r"line 2 has '\(1\)'"),
        (CLEAN.replace("1234.5", "12x"), r"line 2 has '12x' in column 1 \(x\)"),
        (CLEAN.replace("2000", "#DIV/0!"), "line 3 has '#DIV/0!'"),
        (CLEAN.replace("2000", "2_000"), "line 3 has '2_000'"),
        ("x,y,z\n1,,3\n4,NA,6\n7,8,9\n", r"missing in 2 of 3 rows, most often in column 2 \(y\)"),
        (CLEAN.replace("8.5", "inf"), "line 3 has an infinite value"),
        (CLEAN + "1,2", "line 5 has 2 cells"),
        ("1,2\n" + BODY, "line 1 has 2 cells"),
        (CLEAN + "1,2,3,4", "line 5 has 4 cells"),
        ("day,x,y\n01/02/2024,1,2\n01/03/2024,3,4\n", "line 2 has '01/02/2024' in column 1"),
        ("x,y,cost\n1,2,USD 1.50\n3,4,USD 2.50\n", "line 2 has 'USD 1.50' in column 3"),
        ("x,y\n", "no rows of numbers"),
        ("x\n1\n2\n", "1 column, which leaves none for the inputs"),
        (CLEAN.encode("utf-16"), "not text in UTF-8"),
    ],
)
def test_what_is_doubtful_names_the_cause(text, message):
    with pytest.raises(TaskError, match=message):
        read(text)


def test_options_settle_what_is_doubtful():
    assert numbers(read("x;y\n1,234;5\n", decimal="comma")) == [[1.234, 5]]
    assert numbers(read("x;y\n1,234;5\n", decimal="point")) == [[1234, 5]]
    samples = read("x,2019,2020\n" + BODY, header_line=1, targets=("2019",))
    assert list(samples.names) == ["x", "2020", "2019"]
    assert numbers(read("0,1,2\n" + "0.5,1.5,2.5\n", header_line=0)) == [[0, 1, 2], [0.5, 1.5, 2.5]]


def test_columns_by_name_and_by_number():
    assert numbers(read(CLEAN, targets=("X",))) == [[y, v, x] for x, y, v in VALUES]
    assert numbers(read(CLEAN, inputs=(3,))) == [[v, y] for _, y, v in VALUES]
    assert read(CLEAN, inputs=("2",), targets=("value", 1)).targets.tolist()[0] == [7, 1234.5]
    labelled = "site\tx\ty\nSite 12\t1\t2\nSite 13\t3\t4\n"
    for text in (labelled, "x,y,site\n1,2,Site 1234\n3,4,Site 1235\n"):
        assert numbers(read(text, inputs=("x",), targets=("y",))) == [[1, 2], [3, 4]]
    with pytest.raises(TaskError, match=r"no column z; its columns are 1 \(x\), 2 \(y\)"):
        read(CLEAN, inputs=("z",))
    with pytest.raises(TaskError, match="chosen twice"):
        read(CLEAN, inputs=("x",), targets=(1,))


def test_remarks_are_left_out_but_hide_no_rows():
    with pytest.warns(UserWarning, match=r"left out: 3 \(note\)"):
        assert numbers(read('x,y,note\n1,2,"two\nlines"\n3,4\n5,6,\n')) == [[1, 2], [3, 4], [5, 6]]
    chosen = {"inputs": ("x",), "targets": ("y",)}
    with pytest.raises(TaskError, match="a quote that opens in line 3"):
        read('x,y,note\n1,2,a\n3,4,"b\n5,6,c\n', **chosen)
    with pytest.raises(TaskError, match="line 4 sums up"):
        read("name,x,y\na,1,2\nb,3,4\nTotal,4,6\n", **chosen)


def test_a_missing_target_is_a_hole():
    samples = read(CLEAN.replace(",7\n", ",\n").replace("8.5", "#N/A"))
    np.testing.assert_array_equal(samples.targets[:, 0], [np.nan, np.nan, 9])


def test_a_row_without_an_input_is_left_out_of_samples_but_not_of_points():
    with pytest.warns(UserWarning, match="missing in 1 of 3 rows"):
        assert numbers(read(CLEAN.replace("2000", ""))) == VALUES[::2]
    with pytest.raises(TaskError, match=r"line 3 has no value in column 1 \(x\)"):
        read_points(Path("a.csv"), ["x", "y"])


def test_iso_dates_are_seconds_and_truths_are_one_and_zero():
    assert numbers(read("x,ok\n5,TRUE\n6,no\n")) == [[5, 1], [6, 0]]
    text = "when;y\n1970-01-02;1,5\n1970-01-01 00:01:00.500;2\n1970-01-01T02:00+01:00;3\n"
    assert numbers(read(text)) == [[86400, 1.5], [60.5, 2], [3600, 3]]


def test_the_size_is_checked_first(monkeypatch):
    monkeypatch.setattr(limits, "MAX_TEXT_BYTES", 10)
    with pytest.raises(TaskError, match="the limit for a table of text is 10"):
        read(b"\0" * 11)


@pytest.mark.figures
def test_a_fit_keeps_its_columns():
    """The name would be wrong mathematics for matplotlib."""
    x, y = np.random.default_rng(0).random((2, 40))
    header = "$\\bad{$,id,y,x"
    np.savetxt("a.csv", np.c_[x + y, range(40), y, x], delimiter=",", header=header, comments="")
    options = "--inputs", "x, y", "--targets", "1"
    assert fit(*options, data="a.csv") == fit(*options, "--resume", data="a.csv") == 0
    assert main(["run", "fit/resolved.json", "--out", "again", "--device", "cpu"]) == 0
    assert read_json("again/resolved.json")["data"]["inputs"] == ["x", "y"]
    results = np.load("again/predictions.npz")
    np.testing.assert_array_equal(results["inputs"], np.c_[x, y])
    assert main(["render", "fit", "--points", "a.csv", "--device", "cpu"]) == 0
    np.testing.assert_allclose(np.load("render.npy"), results["predictions"][:, 0], atol=1e-6)


def test_columns_of_an_array():
    np.save("a.npy", np.arange(40).reshape(10, 4))
    assert fit("--inputs", "4,2", data="a.npy") == 0
    assert np.load("fit/predictions.npz")["inputs"][0].tolist() == [3, 1]
    assert fit("--inputs", "1") == 1
