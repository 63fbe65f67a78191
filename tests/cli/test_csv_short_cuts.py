"""The quick ways through a CSV give what reading each cell would."""

import csv
import io
from itertools import product

import pytest

from forebay.sources.files import content
from forebay.sources.files.cells.columns import Columns
from forebay.sources.files.cells.reading import read_usual
from forebay.sources.files.formats.base import ReadOptions
from forebay.sources.files.formats.delimited import CSVParser
from forebay.sources.files.formats.header import LayoutOptions
from forebay.sources.files.records import InputError
from forebay.values import ColumnType, Spelling, TableColumn, read_cell

USUAL = {
    "integer": ["0", "-7", "999999999999999"],
    "float": ["-0.0", "1.50", "12345678901234.5", "0.30000000000000004", "1e-05", "1.5e+300"],
    "boolean": ["TRUE", "false"],
    "date": ["2026-02-28"],
    "timestamp": ["2026-02-28 10:00:00.5"],
    "timestamptz": ["2026-02-28T10:00Z"],
}
UNUSUAL = [
    *("", " 1", "1\n", "007", "-0", "+1", "1.", ".5", "12E3", "1e999", "NaN", "Infinity", "1_000", "\u0661"),
    *("9007199254740993", "0.10000000000000001", "null", "[1]", '"1"', "1,5", "true,false", "2026-02-30"),
]


def test_usual_cells_have_the_values_that_each_has_alone():
    for kind, cells in USUAL.items():
        for cell in cells:
            assert repr(read_usual([cell] * 2)) == repr((kind, [read_cell(cell, Spelling())] * 2))
    assert repr(read_usual(["1", "2.5"])) == repr(("float", [1.0, 2.5]))


def test_one_unusual_cell_leaves_its_column_to_be_read_cell_by_cell():
    for odd, cells in product(UNUSUAL, USUAL.values()):
        for column in [odd], [odd, cells[0]], [cells[-1], odd]:
            assert read_usual(column) == (None, []), column


def read(path, delimiter, rows, kinds):
    """The rows that a table with columns of these kinds would get, or why the file is refused."""
    with open(path, "w", newline="") as out:
        csv.writer(out, delimiter=delimiter).writerows([list(kinds), *rows])
    table = {name: TableColumn(ColumnType(kind)) for name, kind in kinds.items()}
    layout = LayoutOptions(delimiter=delimiter, header_line=1)
    options = ReadOptions(columns=Columns(table=lambda: table), layout=layout)
    with io.FileIO(path) as file:
        sample = content.sample_file(file, "in.csv", None, options.stop)[0]._replace(file=file)
        parser = CSVParser(sample, options)
        try:
            chunks = [*parser.feed(sample.head), *parser.finish()]
        except InputError as error:
            return str(error)
    return [row if type(row) is dict else row.error for chunk in chunks for row in chunk.rows]


@pytest.mark.parametrize("delimiter", ",;\t")
def test_a_search_of_the_bytes_misses_no_cell_that_the_first_pass_needs(delimiter, tmp_path, monkeypatch):
    monkeypatch.setattr(content, "BLOCK_BYTES", 5)  # so that each cell is cut in two
    numbers = ["1", "1,5", "1,234", ",5", "5,", " -1\xa0234,5e3 ", "1.234.567", "1.5"]
    dates = ["2026-01-02", "01/02/2026", "13-1-2026 10:00", "1.\xa0 2. 2026"]
    files = [
        *(([["1.234", "x"], [cell, "y"]], {"a": "float", "b": "text"}) for cell in numbers),
        *(([["x", cell]], {"a": "text", "b": "date"}) for cell in dates),
    ]
    found = [read(tmp_path / "in.csv", delimiter, *each) for each in files]
    monkeypatch.setattr(CSVParser, "_may_match", lambda *_: True)
    assert found == [read(tmp_path / "in.csv", delimiter, *each) for each in files]


def test_a_plain_file_for_declared_columns_is_split_only_once(tmp_path, monkeypatch):
    monkeypatch.setattr(CSVParser, "_all_cells", None)
    kinds = {"a": "float", "b": "text", "c": "date"}
    assert read(tmp_path / "in.csv", ",", [["1.234", "Doe, Jo", "2026-01-02"]], kinds) == [
        {"a": 1.234, "b": "Doe, Jo", "c": "2026-01-02"}
    ]


def test_a_row_of_totals_is_found_without_the_first_pass(tmp_path):
    path, kinds = tmp_path / "in.csv", {"a": "text", "b": "text", "c": "integer"}
    totals, row = ["Total", "", "5"], ["x", "y", "5"]
    assert "looks like totals" in read(path, ",", [row, totals], kinds)[1]
    assert read(path, ",", [*[row] * 998, totals, row], kinds)[998] == {"a": "Total", "b": None, "c": 5}


@pytest.mark.parametrize("count", [998, 999, 1000])
def test_a_row_of_totals_is_found_at_the_start_of_a_chunk(count, tmp_path):
    rows = read(tmp_path / "in.csv", ",", [*[["1", "5"]] * count, ["Total", "5"]], {"a": "text", "b": "text"})
    assert "looks like totals" in rows[count]
