"""`dsc predict`."""

import json
import shutil
import sys
from collections.abc import Iterable
from contextlib import ExitStack
from tempfile import SpooledTemporaryFile
from textwrap import indent
from typing import Any

from dsc.api.options import PredictOptions
from dsc.api.predict import predict_table
from dsc.report.prediction_table import PredictionRows
from dsc.report.run_summary import CountRow
from dsc.runtime.display import escape_control_characters
from dsc.storage.csv_output import write_csv, write_rows
lazy from dsc.cli.printing import print_plan  # imports every stage

_MAX_SPOOL_MEMORY_BYTES = 2**20  # more output is buffered in a temporary file


def run_command(options: PredictOptions) -> None:
    with ExitStack() as exit_stack:
        printer = (
            _JsonPrinter(exit_stack)
            if options.json_output
            else None
            if options.out
            else _CsvPrinter(exit_stack)
        )
        on_rows = printer.add_rows if printer else None
        on_counts = printer.add_counts if isinstance(printer, _JsonPrinter) else None
        if plan := predict_table(options, on_rows, on_counts if options.counts else None):
            print_plan(plan, options.json_output)
        elif printer:
            printer.finish_output()


class _CsvPrinter:
    """CSV output: streamed to a pipe or a file, or buffered for a terminal until progress ends."""

    def __init__(self, exit_stack: ExitStack) -> None:
        self._spool = _open_spool(exit_stack) if sys.stdout.isatty() else None
        self._is_header_written = False

    def add_rows(self, batch: PredictionRows) -> None:
        stream, rows = self._spool or sys.stdout, batch.rows
        if self._spool:
            rows = [
                [escape_control_characters(cell) if isinstance(cell, str) else cell for cell in row]
                for row in rows
            ]
        if not self._is_header_written:
            write_csv(stream, batch.header, [])
            self._is_header_written = True
        write_rows(stream, rows)
        stream.flush()

    def finish_output(self) -> None:
        if self._spool:
            _print_spool(self._spool)


class _JsonPrinter:
    """JSON output: one object, buffered until it is complete."""

    def __init__(self, exit_stack: ExitStack) -> None:
        self._predictions, self._skipped = _open_spool(exit_stack), _open_spool(exit_stack)
        self._counts = _open_spool(exit_stack)
        self._image_count = 0

    def add_rows(self, batch: PredictionRows) -> None:
        self._image_count += len(batch.rows)
        _append_json_items(
            self._predictions, [dict(zip(batch.header, row, strict=True)) for row in batch.rows]
        )
        _append_json_items(
            self._skipped, [skipped_image._asdict() for skipped_image in batch.skipped]
        )

    def add_counts(self, rows: Iterable[CountRow]) -> None:
        for row in rows:
            _append_json_items(self._counts, [row._asdict()])

    def finish_output(self) -> None:
        print('{\n  "predictions": [', end="")
        _print_spool(self._predictions)
        print(f'\n  ],\n  "images": {self._image_count},\n  "skipped": [', end="")
        _print_spool(self._skipped)
        if self._counts.tell():
            print('\n  ],\n  "counts": [', end="")
            _print_spool(self._counts)
        print("\n  ]\n}")


def _open_spool(exit_stack: ExitStack) -> Any:
    text_options: dict[str, Any] = {"encoding": "utf-8", "newline": ""}
    return exit_stack.enter_context(
        SpooledTemporaryFile(_MAX_SPOOL_MEMORY_BYTES, "w+", **text_options)
    )


def _append_json_items(spool: Any, items: list[Any]) -> None:
    """Append `items` to the JSON list in `spool`, one per line."""
    if items:
        spool.write(",\n" if spool.tell() else "\n")
        spool.write(indent(",\n".join(map(json.dumps, items)), "    "))


def _print_spool(spool: Any) -> None:
    spool.seek(0)
    shutil.copyfileobj(spool, sys.stdout)
