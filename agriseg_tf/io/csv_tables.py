"""Small CSV tables, as people and spreadsheets save them."""

import csv
import io
import itertools
import re
import unicodedata
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from agriseg_tf.errors import DataError

# A spreadsheet evaluates a cell that starts with one of these as a formula, unless an apostrophe precedes it.
_FORMULA = re.compile(r"'*[=+\-@]")
_MAX_TITLE_ROWS = 100


class CsvRow(NamedTuple):
    """A row with its line `number`, its `cells` by lower-case column name, and `extra` cells beyond the header."""

    number: int
    cells: dict[str, str]
    extra: list[str]

    def parse_integer(self, column: str) -> int:
        """Return the cell in `column` as an integer, or raise a `DataError` that names the line."""
        if not (match := re.fullmatch(r"(-?[0-9]{1,9})(?:[.,]00?)?", self.cells[column])):
            raise DataError(
                f"Line {self.number} has the {column} {self.cells[column]!r:.50}, which is not an integer."
            )
        return int(match[1])


def find_table(text: str, columns: Collection[str]) -> list[CsvRow] | None:
    """Return the non-blank rows below the first header that has all `columns`, or None without such a header."""
    for _, header, rows in _iterate_header_candidates(text):
        if set(columns) <= set(header):
            empty_cells, column_count = dict.fromkeys(header, ""), len(header)
            return [
                CsvRow(
                    number,
                    empty_cells | dict(zip(header, row, strict=False)),
                    list(filter(None, row[column_count:])),
                )
                for number, row in rows
            ]
    return None


def format_table_row(text: str, columns: Collection[str], cells: Mapping[str, str]) -> str:
    """Format `cells` as a row with the delimiter and columns of the table that `find_table` finds in `text`."""
    delimiter, header, _ = next(
        match for match in _iterate_header_candidates(text) if set(columns) <= set(match[1])
    )
    line = io.StringIO()
    csv.writer(line, delimiter=delimiter, lineterminator="").writerow(cells.get(name, "") for name in header)
    return line.getvalue()


def _iterate_header_candidates(text: str) -> Iterator[tuple[str, list[str], Iterator[tuple[int, list[str]]]]]:
    """Yield each delimiter, each row that may be the header, and the rows below it."""
    for delimiter in ",;\t|":
        rows = split_rows(text, delimiter)
        for _, cells in itertools.islice(rows, _MAX_TITLE_ROWS):
            yield (
                delimiter,
                [cell.lower().replace("colour", "color").replace("_", " ") for cell in cells],
                rows,
            )


def split_rows(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and the cells of each non-blank row."""
    table = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        yield from (
            (table.line_num, list(map(_normalize_cell, row))) for row in table if "".join(row).strip()
        )
    except csv.Error as error:
        raise DataError(f"Line {table.line_num} cannot be read as CSV: {error}.") from error


def normalize_text(text: str) -> str:
    """Collapse whitespace and apply Unicode NFC, so that names that look equal compare equal."""
    return unicodedata.normalize("NFC", " ".join(text.split()))


def escape_formula(text: str) -> str:
    """Return `text` as a CSV cell that no spreadsheet evaluates as a formula."""
    return "'" + text if _FORMULA.match(text) else text


def _normalize_cell(cell: str) -> str:
    cell = normalize_text(cell)
    return cell.removeprefix("'") if _FORMULA.match(cell) else cell
