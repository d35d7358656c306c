"""The manifest: the images of a data set with their labels, splits and groups."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, NamedTuple, Self

lazy from dsc.datasets.region import Region


class LabelRecord(NamedTuple):
    """The labels and the group of one image."""

    given: str  # the original label
    suggested: str  # the label to train on; empty if the image is unlabelled
    reviewed: bool = False  # whether a person confirmed `suggested`
    group: str = ""

    @classmethod
    def from_label(cls, name: str, group: str = "") -> LabelRecord:
        """Create the record of an image whose label `name` has not been repaired or reviewed."""
        return cls(name, name, False, group)


class HeldOutRow(NamedTuple):
    """An image that is assigned to a split other than the training split."""

    path: str
    record: LabelRecord  # both labels are empty if the row has none
    split: str  # "val", "test", "unlabelled", or the text of an unrecognized split cell
    row: int  # index among the table's data rows, or among the images of a directory


@dataclass(frozen=True)
class Manifest:
    """The images of a data set, none of them decoded yet.

    Parameters
    ----------
    paths : list
        Absolute paths, full URLs (`redact_url` them before printing) or arrays.
    records : list of LabelRecord
        Each image's label and group. Empty if the source is read without labels.
    notes, remarks : list of str
        Warnings, and statements of how the source was interpreted.
    rows, total_rows : list of int, and int
        Each image's index among the source's rows, and the source's row count.
    left_out : dict
        The records, by path, of the images whose suggested label was cleared.
    is_split, held_out : bool, and list of HeldOutRow
        Whether this is one split of several, and for the training split the other images.
    splits : list of str
        Each image's split, if known: "train", "val", "test" or "unlabelled".
    columns : dict
        The source's other columns by name, each with one value for each image.
    is_clean_output : bool
        Whether the source is a CSV of `dsc clean`, which reorders rows.
    regions : list of Region
        If not empty, a row is a region of an image, whose path repeats in adjacent rows.
    group_option : str
        The option that declared the groups or their absence, such as "--group none", if any.
    """

    paths: list[Any]
    records: list[LabelRecord] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    rows: list[int] | None = None
    total_rows: int = 0
    left_out: dict[str, LabelRecord] = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)
    is_split: bool = False
    held_out: list[HeldOutRow] = field(default_factory=list)
    splits: list[str] = field(default_factory=list)
    columns: dict[str, list[str]] = field(default_factory=dict)
    is_clean_output: bool = False
    regions: list[Region] = field(default_factory=list)
    group_option: str = ""

    @classmethod
    def from_labels(
        cls,
        paths: Iterable[Any],
        labels: Iterable[str | None],
        *,
        groups: Iterable[str] | None = None,
        **fields: Any,
    ) -> Self:
        """Create a manifest from parallel `paths`, `labels` (None if unlabelled) and `groups`."""
        names = ["" if label is None else str(label) for label in labels]
        group_names = [""] * len(names) if groups is None else map(str, groups)
        # Equal records share one object.
        records = map(cache(LabelRecord.from_label), names, group_names, strict=True)
        return cls(list(paths), list(records), **fields)

    @property
    def labels(self) -> list[str]:
        """Return the label of each image, or "" where it is unlabelled."""
        return [record.suggested for record in self.records]

    def select_images(self, indices: Sequence[int]) -> Self:
        """Return the manifest of the images at `indices`, which keep their source rows."""

        def select_values(values: Sequence[Any]) -> list[Any]:
            return [values[index] for index in indices] if values else []

        return replace(
            self,
            paths=select_values(self.paths),
            records=select_values(self.records),
            rows=select_values(self.rows or range(len(self.paths))),
            total_rows=self.total_rows or len(self.paths),
            splits=select_values(self.splits),
            regions=select_values(self.regions),
            columns={name: select_values(values) for name, values in self.columns.items()},
        )

    def rename_labels(self, names: Mapping[str, str]) -> Self:
        """Return a manifest in which each label that is a key of `names` has its value."""
        if not names:
            return self
        records = [
            record._replace(
                given=names.get(record.given, record.given),
                suggested=names.get(record.suggested, record.suggested),
            )
            for record in self.records
        ]
        return replace(self, records=records)

    def add_messages(self, warnings: Iterable[str] = (), remarks: Iterable[str] = ()) -> Self:
        """Return a copy with `warnings` and `remarks` appended."""
        return replace(self, notes=[*self.notes, *warnings], remarks=[*self.remarks, *remarks])
