"""The CSV of `dsc label`, which holds a person's decisions in the order in which they were made."""

import io
import os
import re
import threading
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple
lazy import fcntl

from dsc import limits
from dsc.datasets.tables.formats.opening import open_table
from dsc.datasets.tables.image_table import ImageTable
from dsc.datasets.tables.options import INFERRED
from dsc.errors import InputError
from dsc.pipeline.active_learning import SKIPPED
from dsc.storage.csv_output import LABEL_FILE_COLUMNS, write_csv
from dsc.storage.outputs import open_atomic_output
from dsc.storage.urls import format_truncated_list, redact_url, remove_credentials

MAX_CLASS_NAME_LENGTH = 100
# A table with one of these columns holds the output of `predict` or `clean`.
_MODEL_OUTPUT_COLUMNS = {"score", "anomaly_score", "p_value", "unfamiliar", "suggested"}


class Change(NamedTuple):
    """A change of one image's decision, which is a class name, `SKIPPED`, or None if undecided."""

    path: str
    before: str | None
    after: str | None


class ConflictError(InputError):
    """A change was based on a decision that another tab or program has replaced."""


class LabelFile:
    """The decisions in the local CSV at `path`, which need not exist. This class is thread-safe.

    Each change replaces the file atomically and durably. The file is read again whenever another
    program has changed it, and columns that a user has added are preserved.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        self._decisions: dict[str, str] = {}  # replaced on each change, never mutated
        self._other_columns: list[str] = []
        self._other_cells: dict[str, list[str]] = {}  # by path, of the rows that stay if undecided
        self._signature: tuple[int, ...] | None = None
        self._lock = threading.RLock()

    def read_decisions(self) -> dict[str, str]:
        """Return the class name or `SKIPPED` of each decided image, by path, oldest first."""
        with self._lock:
            if (signature := self._get_signature()) not in (None, self._signature):
                self._parse_file()
                self._signature = signature
            return self._decisions

    def apply_changes(
        self, changes: Sequence[Change], existing_classes: Collection[str] = ()
    ) -> None:
        """Save all of `changes`, or raise InputError and save none.

        Raises ConflictError if an image's decision is neither the `before` nor the `after` of its
        change, or if one of `existing_classes` has no image.
        """
        with self._lock_file():
            decisions = dict(self.read_decisions())
            classes = set(decisions.values())
            if missing := set(existing_classes) - classes:
                raise ConflictError(
                    f"Not saved: the class {format_truncated_list(missing)} was renamed or emptied "
                    "in another tab."
                )
            for path, before, after in changes:
                if decisions.pop(path, None) not in (before, after):
                    raise ConflictError(
                        f"Not saved: {redact_url(path)} was decided in another tab."
                    )
                if after is not None:
                    decisions[path] = after
            new_classes = set(decisions.values()) - classes - {SKIPPED}
            for name in new_classes:
                _validate_class_name(name)
            if len(classes) + len(new_classes) > limits.MAX_CLASSES:
                raise InputError(f"The limit is {limits.MAX_CLASSES:,} classes.")
            # A changed row keeps its position, so the rows are in the order of first decision.
            self._write_file(
                {path: decisions[path] for path in self._decisions | decisions if path in decisions}
            )

    def rename_class(self, old_name: str, new_name: str) -> list[Change]:
        """Give the images of `old_name` the label `new_name`, and return the changes."""
        for name in (old_name, new_name):
            if name == SKIPPED:
                raise InputError("A class name cannot be empty.")
        with self._lock:
            decisions = self.read_decisions().items()
            changes = [
                Change(path, old_name, new_name) for path, label in decisions if label == old_name
            ]
            self.apply_changes(changes)
        return changes

    def _get_signature(self) -> tuple[int, ...] | None:
        try:
            status = os.stat(self.path)
        except FileNotFoundError:
            return None
        return status.st_ino, status.st_size, status.st_mtime_ns

    def _parse_file(self) -> None:
        if re.fullmatch(rb"(path,label[^\r\n]*)?\s*", Path(self.path).read_bytes()):
            self._decisions = {}  # `open_table` refuses a table without rows
            return
        with open_table(self.path, INFERRED) as table:
            names = [name.lower() for name in table.header]
            if model_columns := sorted(_MODEL_OUTPUT_COLUMNS.intersection(names)):
                raise InputError(
                    f"{table.name} has the column {model_columns[0]!r}, so it holds a model's "
                    "output. `dsc label` keeps only a person's decisions: choose another --out."
                )
            if not {"path", "label"} <= set(names):
                raise InputError(
                    f"{table.name} exists, and lacks the columns path and label. "
                    "Choose another --out."
                )
            images = ImageTable(
                table,
                os.path.dirname(self.path),
                INFERRED.model_copy(update={"path_column": table.header[names.index("path")]}),
            )
            line_numbers, columns = table.read_columns(range(len(names)))
        cells = dict(zip(names, columns.values(), strict=True))
        labels, skip_flags = cells["label"], cells.get("skipped", [""] * len(line_numbers))
        other_indices = [
            index for index, name in enumerate(names) if name not in LABEL_FILE_COLUMNS
        ]
        decisions: dict[str, str] = {}
        other_cells = {}
        for row, path in enumerate(
            map(remove_credentials, images.resolve_paths(cells["path"], labels, []))
        ):
            is_decided = labels[row] or skip_flags[row].lower() == "true"
            if any(row_cells := [columns[index][row] for index in other_indices]) or not is_decided:
                other_cells[path] = row_cells
            if is_decided and decisions.setdefault(path, labels[row]) != labels[row]:
                raise InputError(
                    f"{table.name}, line {line_numbers[row]}: {redact_url(path)} has a second "
                    "label. Keep one of its rows."
                )
        self._decisions, self._other_cells = decisions, other_cells
        self._other_columns = [table.header[index] for index in other_indices]

    def _write_file(self, decisions: dict[str, str]) -> None:
        text, empty_cells = io.StringIO(), [""] * len(self._other_columns)
        rows = {path: None for path in self._other_cells if path not in decisions}
        write_csv(
            text,
            (*LABEL_FILE_COLUMNS, *self._other_columns),
            (
                (path, label, label == SKIPPED, *self._other_cells.get(path, empty_cells))
                for path, label in (decisions | rows).items()
            ),
        )
        with open_atomic_output(self.path, "label --out", is_durable=True) as file:
            file.write(text.getvalue().encode())
        self._decisions, self._signature = decisions, self._get_signature()

    @contextmanager
    def _lock_file(self) -> Iterator[None]:
        """Exclude other threads, and other processes where the file system can lock directories."""
        with self._lock:
            descriptor = None
            with suppress(OSError):  # Windows opens no directory
                descriptor = os.open(Path(self.path).resolve().parent, os.O_RDONLY)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            try:
                yield
            finally:
                if descriptor is not None:
                    with suppress(OSError):
                        os.fsync(descriptor)  # makes the rename durable
                    os.close(descriptor)


def _validate_class_name(name: str) -> None:
    if len(name) > MAX_CLASS_NAME_LENGTH or re.search(r"[\x00-\x1f\ud800-\udfff]", name):
        raise InputError(
            f"Not saved: a class name has at most {MAX_CLASS_NAME_LENGTH} characters, and no "
            "control character."
        )
