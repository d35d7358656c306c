"""The outputs of `dsc predict`: its rows, its counts and its report."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TextIO

from dsc.api.options import PredictOptions
from dsc.api.session import OutputFile, save_report
from dsc.datasets.sources import SkippedImage
from dsc.pipeline.predictor import PredictionBatch, Predictor
from dsc.report.prediction_table import PredictionRows, format_header, format_rows
from dsc.report.run_summary import CountRow, RunSummary
from dsc.runtime.job import Job
from dsc.storage.csv_output import open_csv_output, save_csv, write_rows
from dsc.storage.urls import redact_url


class PredictionWriter:
    """Sends each batch of predictions to the CSV file, to `on_rows` and to the summary."""

    def __init__(
        self,
        job: Job,
        options: PredictOptions,
        predictor: Predictor[Any],
        summary: RunSummary[Any],
        is_tiled: bool,
        on_rows: Callable[[PredictionRows], None] | None,
    ) -> None:
        self._job, self._options, self._predictor = job, options, predictor
        self._summary, self._on_rows = summary, on_rows
        self._header = format_header(predictor, is_tiled)
        self._file: TextIO | None = None
        self._row_count = 0
        self._skipped: list[SkippedImage] = []  # retained only for the report

    @contextmanager
    def open_csv(self) -> Iterator[None]:
        """Write rows to a temporary file, which replaces `options.out` if the block succeeds."""
        if not self._options.out:
            yield
            return
        output = OutputFile(self._options)
        with open_csv_output(output.url, self._header, output.producer) as self._file:
            yield
            output.check_writable()  # the file may have been created during the run
        self._job.show_info(f"Wrote {self._row_count:,} predictions to {redact_url(output.url)}.")

    def write_batch(self, batch: PredictionBatch[Any]) -> None:
        if batch.sources:
            self._summary.add(batch)
        self.write_rows(format_rows(self._predictor, batch), batch.skipped)

    def write_rows(self, rows: list[list[object]], skipped: list[SkippedImage]) -> None:
        self._row_count += len(rows)
        if self._options.report:
            self._skipped += skipped
        if self._file:
            write_rows(self._file, rows)
            self._file.flush()
        if self._on_rows:
            self._on_rows(PredictionRows(self._header, rows, skipped))

    def write_summary_files(self) -> None:
        """Write the files of `options.counts` and `options.report`, if they are given."""
        job, options, summary = self._job, self._options, self._summary
        if options.counts:
            output = OutputFile(options, "counts")
            save_csv(output.url, CountRow._fields, summary.build_count_rows(), output.producer)
            job.show_info(f"Counts: {redact_url(options.counts)}")
        if options.report:
            save_report(job, options, partial(summary.render_page, job, self._skipped))
