"""Conversion of a table to a manifest."""

from collections import deque
from collections.abc import Collection, Container
from dataclasses import replace

from dsc.datasets.directories.names import HELD_OUT_SPLITS
from dsc.datasets.labels import normalize_label
from dsc.datasets.manifest import LabelRecord, Manifest
from dsc.datasets.tables.columns import (
    find_named_columns,
    get_column_index,
    infer_label_columns,
    is_measurement,
    read_label_cells,
    select_column,
)
from dsc.datasets.tables.header import REVIEW_COLUMNS, is_label_name
from dsc.datasets.tables.image_table import ImageTable
from dsc.datasets.tables.label_values import check_missing_markers, parse_labels, read_class_names
from dsc.datasets.tables.multi_label import find_compound_labels
from dsc.datasets.tables.options import InputOptions
from dsc.datasets.tables.splits import find_split_columns, read_splits
from dsc.errors import InputError
from dsc.storage.csv_output import is_label_file_header
from dsc.storage.urls import format_count, format_truncated_list, redact_url

_BOOLEANS = dict.fromkeys(("true", "yes", "y", "x", "1"), True)
_BOOLEANS |= dict.fromkeys(("false", "no", "n", "0"), False)


class ManifestBuilder:
    """Reads all rows of `images`. Raises NoLabelColumnError, or another InputError."""

    def __init__(self, images: ImageTable, options: InputOptions) -> None:
        self.images, self.table, self.options = images, images.table, options
        table, roles = self.table, self._find_roles()
        used = {images.path_index}.union(*roles.values())
        discrete = {i for i, cells in table.sample.items() if not all(map(is_measurement, cells))}
        self.line_numbers, columns = table.read_columns(used | discrete)
        if not (label_indices := roles.pop("suggested", []) or roles.get("label")):
            unused = {index: cells for index, cells in columns.items() if index not in used}
            label_indices = infer_label_columns(table, unused, self.line_numbers)
            names = format_truncated_list([table.header[index] for index in label_indices])
            images.info_messages.append(f"Taking the labels of {table.name} from {names}.")
        self.is_review = not roles.pop("label", []) and used.issuperset(label_indices)
        self.label_names = [table.header[index] for index in label_indices]
        # The labels of `dsc label` are literal class names, and a skipped image has none.
        uses_label_column = [name.lower() for name in self.label_names] == ["label"]
        self.is_label_file = uses_label_column and is_label_file_header(table.header)
        if self.is_label_file:
            images.info_messages.append(
                "`dsc label` chooses hard images, so the accuracy on those of "
                f"{table.name} is lower than on the others."
            )
        self.label_cells = read_label_cells(table, columns, label_indices, self.line_numbers)
        self.path_cells = columns[images.path_index]
        self.role_cells = {role: columns[i] for role, [i] in roles.items() if [i] != label_indices}
        split_indices = find_split_columns(table, {images.path_index, *label_indices})
        split_indices = [index for index in split_indices if index in columns]
        splits = read_splits(table, columns, split_indices, options.split_codes)
        self.splits = splits if "train" in splits else []
        used.update(label_indices)
        self.other_columns = {table.header[i]: c for i, c in columns.items() if i not in used}
        for row, cell in enumerate(self.role_cells.get("reviewed", ()) if self.is_review else ()):
            if cell and cell.lower() not in _BOOLEANS:
                location = f"{table.name}, line {self.line_numbers[row]}"
                raise InputError(f"{location}: reviewed is {cell!r}. Write true or false.")

    def build(
        self, split: str, known_classes: Collection[str] = (), excluded_paths: Container[str] = ()
    ) -> Manifest:
        """Validate the rows of `split`, and return them with those of the other splits."""
        cells, splits = self.path_cells, self.splits
        rows = [row for row in range(len(cells)) if not splits or splits[row] == split]
        if not rows:
            raise InputError(f"{self.table.name} has no rows whose split is {split}.")
        paths = self.images.resolve_paths(cells, self.label_cells, splits, split)
        locations = ((self.line_numbers[row], cells[row], paths[row]) for row in rows)
        deque(self.images.validate_paths(locations), maxlen=0)
        rows = [row for row in rows if paths[row] not in excluded_paths]
        if splits and split == "train":
            held_out = {p for p, s in zip(paths, splits, strict=True) if s in HELD_OUT_SPLITS}
            leaked = [row for row in rows if paths[row] in held_out]
            rows = self._drop_rows(rows, leaked, "training row", " whose image is also held out")
        labels = self._read_labels(rows, known_classes)
        if not (self.is_review or self.is_label_file):
            rows = self._require_single_labels(rows, labels)
        rows = self._deduplicate(rows, paths, labels)
        if not any(labels[row] for row in rows):
            reason = "every suggestion is empty" if self.is_review else "no row has a label"
            raise InputError(f"{self.table.name}: {reason}, so no image is left.")
        manifest = Manifest.from_labels(
            paths,
            labels,
            groups=self.role_cells.get("group"),
            notes=self.table.warnings,
            remarks=self.images.info_messages,
            splits=splits,
            columns=self.other_columns,
        )
        if self.is_review:
            records = [self._apply_review(*item) for item in enumerate(manifest.records)]
            manifest = replace(manifest, records=records, is_clean_output=True)
        rows += [row for row, other in enumerate(splits) if other != split and cells[row]]
        if len(rows) == len(cells):
            return replace(manifest, rows=sorted(rows), total_rows=len(rows))
        return manifest.select_images(sorted(rows))

    def _find_roles(self) -> dict[str, list[int]]:
        """Return the indices of the label, group and review columns that have explicit names."""
        table, label_column, roles = self.table, self.options.label_column, {}
        if self.options.group_column:
            roles["group"] = [get_column_index(table, self.options.group_column, "--group-column")]
        if label_column:
            names = [label_column] if label_column in table.header else label_column.split(",")
            roles["label"] = [get_column_index(table, n.strip(), "--label-column") for n in names]
        is_declared = label_column or table.label_columns
        for role in ("group", *(() if is_declared else (*REVIEW_COLUMNS, "label"))):
            if role not in roles and (indices := find_named_columns(table, role)):
                roles[role] = select_column(table, role, [[index] for index in indices])
        if "suggested" in roles and roles.pop("label", []) and "given" not in roles:
            raise InputError(
                f"{table.name} has both a label and a 'suggested' column. Add --label-column."
            )
        return roles

    def _read_labels(self, rows: list[int], known_classes: Collection[str]) -> list[str]:
        """Return the class of every row, or "" where it is unlabelled."""
        # `dsc clean` writes class names in `given`, which are neither markers nor floats.
        given = self.role_cells.get("given", ()) if self.is_review else ()
        known = {*known_classes, *map(normalize_label, set(given))}
        known.update(filter(None, self.label_cells) if self.is_label_file else ())
        labels = parse_labels(set(self.label_cells), self.options, known)
        classes = set(labels.values()) - {""}
        selected = {labels[self.label_cells[row]] for row in rows}
        check_missing_markers(self.table, selected - known, classes | known, self.options)
        name = ",".join(self.label_names)
        may_be_indices = (is_label_name(name) or name.isdigit()) and classes.isdisjoint(known)
        if may_be_indices and (names := read_class_names(self.table, classes, self.options)):
            labels = {cell: names.get(label, label) for cell, label in labels.items()}
            examples = format_truncated_list(
                [f"{index}: {names[index]}" for index in sorted(names)]
            )
            self.images.info_messages.append(f"Taking names from the class list: {examples}.")
        return [labels[cell] for cell in self.label_cells]

    def _require_single_labels(self, rows: list[int], labels: list[str]) -> list[int]:
        """Refuse rows with an empty cell or several labels, unless an option resolves them."""
        options, names = self.options, self.label_names
        has_marker = options.missing_label not in (None, "none")
        allows_empty = self.table.label_columns or has_marker or options.allows_empty_labels
        empty = [] if allows_empty else [row for row in rows if not self.label_cells[row]]
        compounds = find_compound_labels({labels[row] for row in rows}, names[0].lower() == "tags")
        compound_rows = [row for row in rows if labels[row] in compounds]
        if options.multi_label == "skip":
            dropped = sorted(empty + compound_rows)
            return self._drop_rows(rows, dropped, "row", " without exactly one label")
        if compound_rows and not options.multi_label:
            label = labels[compound_rows[0]]
            cause = (
                f"{label!r} may be one class, or a list ({format_truncated_list(compounds[label])})"
            )
            if len(names) > 1:
                cause = f"the one-hot columns mark {label} (if they are not, add --label-column)"
            raise InputError(
                f"{self._format_location(compound_rows[0])}: {cause}. An image has exactly one "
                "class. To make each combination a class, add --multi-label keep. To leave out "
                f"{format_count(len(compound_rows), 'such row')}, add --multi-label skip."
            )
        if empty:
            raise InputError(
                f"{self._format_location(empty[0])} has no label. Add one, or leave out such rows "
                "with --multi-label skip."
            )
        return rows

    def _deduplicate(self, rows: list[int], paths: list[str], labels: list[str]) -> list[int]:
        first_rows: dict[str, int] = {}
        repeated = [row for row in rows if first_rows.setdefault(paths[row], row) != row]
        for row in repeated:
            if labels[row] != labels[first := first_rows[paths[row]]]:
                raise InputError(
                    f"{self._format_location(row)} is labelled {labels[row]!r}, but "
                    f"{labels[first]!r} on line {self.line_numbers[first]}. Keep one of the rows."
                )
        return self._drop_rows(rows, repeated, "repeated row", "")

    def _drop_rows(self, rows: list[int], dropped: list[int], noun: str, cause: str) -> list[int]:
        if not dropped:
            return rows
        examples = format_truncated_list([self.path_cells[row] for row in dropped])
        self.table.warnings.append(
            f"Left out {format_count(len(dropped), noun)}{cause}: {examples}."
        )
        return sorted(set(rows) - set(dropped))

    def _apply_review(self, row: int, record: LabelRecord) -> LabelRecord:
        cells = {role: column[row] for role, column in self.role_cells.items()}
        given = normalize_label(cells.get("given", ""))
        # An edit in a spreadsheet leaves `changed` inconsistent with the two labels.
        is_edited = _BOOLEANS.get(cells.get("changed", "").lower()) == (given == record.suggested)
        is_reviewed = is_edited or _BOOLEANS.get(cells.get("reviewed", "").lower(), False)
        return record._replace(given=given or record.suggested, reviewed=is_reviewed)

    def _format_location(self, row: int) -> str:
        return (
            f"{self.table.name}, line {self.line_numbers[row]}: "
            f"{redact_url(self.path_cells[row])!r}"
        )
