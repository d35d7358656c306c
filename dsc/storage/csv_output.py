"""CSV output, with escaping against formula injection. `dsc.datasets.tables` reads CSV."""

import csv
import io
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TextIO

from dsc.storage.outputs import open_atomic_output
from dsc.storage.urls import escape_surrogates

LABEL_FILE_COLUMNS = ("path", "label", "skipped")  # the header that identifies `dsc label`'s CSV
_NEEDS_ESCAPE = re.compile(r"(?!-\d+(\.\d+)?\Z)[=+\-@＝＋－＠'\s]|.*\s\Z", re.DOTALL)


def write_csv(stream: TextIO, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Write `header` and `rows`, with formulas escaped and booleans in lower case."""
    csv.writer(stream, lineterminator="\n").writerow(header)
    write_rows(stream, rows)


def write_rows(stream: TextIO, rows: Iterable[Sequence[Any]]) -> None:
    """Append `rows` to a CSV whose header `write_csv` has written."""
    default_writer = csv.writer(stream, lineterminator="\n")
    quoting_writer = csv.writer(stream, lineterminator="\n", quoting=csv.QUOTE_ALL)
    for row in rows:
        cells = [_format_cell(value) for value in row]
        # The default writer does not quote the delimiters of other CSV dialects.
        (quoting_writer if re.search("[\r;\t]", "".join(cells)) else default_writer).writerow(cells)


def save_csv(
    path: str | os.PathLike[str],
    header: Sequence[str],
    rows: Iterable[Sequence[Any]],
    producer: str = "",
) -> None:
    """Write a CSV atomically. See `open_atomic_output` for `producer`."""
    with open_csv_output(path, header, producer) as file:
        write_rows(file, rows)


@contextmanager
def open_csv_output(
    path: str | os.PathLike[str], header: Sequence[str], producer: str = ""
) -> Iterator[TextIO]:
    """Open a CSV for `write_rows`. It replaces `path` only if the block succeeds."""
    with (
        open_atomic_output(path, producer) as file,
        io.TextIOWrapper(file, "utf-8", newline="") as text,
    ):
        write_csv(text, header, [])
        yield text


def is_label_file_header(header: Iterable[str]) -> bool:
    """Return whether `header` has all of `LABEL_FILE_COLUMNS`, in any order and letter case."""
    return set(map(str.lower, header)).issuperset(LABEL_FILE_COLUMNS)


def is_label_file(path: str) -> bool:
    """Return whether `path` is a local CSV of `dsc label`, even if a spreadsheet saved it."""
    with suppress(OSError):
        if os.path.isfile(path):
            with open(path, encoding="utf-8-sig", errors="replace") as file:
                return is_label_file_header(re.findall(r"\w+", file.readline(1000)))
    return False


def _format_cell(value: Any) -> str:
    if isinstance(value, str):
        return _escape_cell(escape_surrogates(value))
    return "" if value is None else str(value).lower()


def _escape_cell(text: str) -> str:
    """Prefix an apostrophe to disable a formula, and append one to preserve trailing space."""
    if not _NEEDS_ESCAPE.match(text):
        return text
    return f"'{text}'" if text[-1].isspace() or text[-1] == "'" else f"'{text}"


def unescape_cell(cell: str) -> str:
    """Invert `_escape_cell`. Preserve an apostrophe that it would not have written."""
    if not cell.startswith("'"):
        return cell
    text = cell[1:].removesuffix("'")
    return text if _escape_cell(text) == cell else cell
