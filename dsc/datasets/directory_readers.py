"""The readers of directories: by pattern, file name, sidecar file, table or class directory."""

import re
from collections import Counter, defaultdict
from dataclasses import replace
from itertools import repeat

from dsc.datasets.directories.ambiguity import check_nested_data_sets, suggest_patterns
from dsc.datasets.directories.duplicates import get_top_directories
from dsc.datasets.directories.layouts import AS_CLASSES, Layout
from dsc.datasets.directories.masks import find_masks
from dsc.datasets.directories.names import UNLABELLED_DIRECTORY, get_stem, is_shard
from dsc.datasets.directories.pattern import apply_pattern, match_paths
from dsc.datasets.labels import normalize_label
from dsc.datasets.manifest import Manifest
from dsc.datasets.request import Reader, ReadRequest
from dsc.datasets.tables.discovery import (
    check_label_conflicts,
    list_table_names,
    read_directory_table,
    restrict_to_split,
)
from dsc.errors import InputError
from dsc.storage.concurrent_requests import map_requests
from dsc.storage.files import read_file_bytes
from dsc.storage.retries import UnreadableFileError
from dsc.storage.urls import (
    escape_surrogates,
    format_count,
    format_truncated_list,
    get_suffix,
    quote_for_shell,
    redact_url,
)

LAYOUT_ADVICE = (
    "Give a directory with one subdirectory for each class, or a CSV with columns path,label."
)
ONE_CLASS_ADVICE = "To detect anomalies from normal images alone, use --method anomaly."
_CLASS_THEN_NUMBER = re.compile(r"(.*?[^\W\d_])[ ._-]*\(?\d[\d ._()-]*(?:\.\w+)?")
_MAX_SIDECAR_BYTES = 256
_ANNOTATION_FORMATS = {".xml": "Pascal VOC", ".txt": "YOLO", ".json": "LabelMe"}
_VENDOR_FORMATS = {".czi": "Zeiss CZI", ".nd2": "Nikon ND2", ".lif": "Leica LIF", ".nii": "NIfTI"}
_VENDOR_FORMATS |= {".oib": "Olympus OIB", ".oir": "Olympus OIR", ".npy": "NumPy"}


class PatternReader:
    """Reads the labels that `--pattern` captures as {label}."""

    def can_read(self, request: ReadRequest) -> bool:
        return request.is_directory and "{label}" in (request.options.pattern or "")

    def read(self, request: ReadRequest) -> Manifest:
        images, pattern = request.tree.images, request.options.pattern or ""
        if not images:
            raise _describe_missing_labels(request)
        by_label = defaultdict(list)
        for match in filter(None, match_paths(pattern, list(images), is_anchored=True)):
            by_label[match["label"]].append(match.string)
        masks = {
            mask for names in by_label.values() for mask in find_masks(names, images.__getitem__)
        }
        names = [name for name in images if name not in masks]
        manifest = Manifest.from_labels(map(images.__getitem__, names), [None] * len(names))
        manifest = apply_pattern(manifest, pattern, names)
        labels = manifest.labels
        if not (request.options.labels_from or {"label", *request.known_classes} & {*labels}):
            records = [
                record._replace(given="", suggested="")
                if UNLABELLED_DIRECTORY.fullmatch(record.given)
                else record
                for record in manifest.records
            ]
            manifest = replace(manifest, records=records)
        if set(manifest.splits) == {"train"}:  # a table may still assign splits
            manifest, layout = replace(manifest, splits=[]), Layout(request.path, request.tree)
            manifest = restrict_to_split(manifest, layout, request.options, request.split)
        return manifest.add_messages(request.tree.get_warnings() + _count_masks(masks))


class FileNameReader:
    """Reads the label before the number in `cat.12.jpg` or `great_dane_7.jpg`."""

    def can_read(self, request: ReadRequest) -> bool:
        return request.is_directory and request.options.labels_from == "names"

    def read(self, request: ReadRequest) -> Manifest:
        names, masks = _list_images(request.layout)
        labels = {name: _parse_file_label(name) for name in names}
        if invalid := [name for name in names if not labels[name]]:
            raise InputError(
                "--labels-from names needs a class and then a number, as in cat.12.jpg or "
                f"cat_12.jpg. Rename or remove {format_truncated_list(invalid)}, or use --pattern."
            )
        return _build_manifest(request, labels, _count_masks(masks))


class SidecarReader:
    """Reads unpacked WebDataset shards, where `7.cls` holds the label of `7.jpg`."""

    def can_read(self, request: ReadRequest) -> bool:
        options = request.options
        if options.labels_from or options.label_column or not (labels := self._read(request)):
            return False
        # Class directories take precedence over sidecar files that agree with them.
        pairs = {(name.partition("/")[0] * ("/" in name), labels[name]) for name in labels}
        return len(pairs) > len(request.layout.subdirectories)

    def read(self, request: ReadRequest) -> Manifest:
        labels = self._read(request)
        request.tree.ignored[:] = [n for n in request.tree.ignored if not n.endswith(".cls")]
        remark = "Taking the labels from the .cls file beside each image."
        if len(request.layout.subdirectories) > 1:
            remark += f" If the directories are the classes, {AS_CLASSES}."
        return _build_manifest(request, labels, []).add_messages(remarks=[remark])

    def _read(self, request: ReadRequest) -> dict[str, str]:
        if not (sidecars := {name for name in request.tree.ignored if name.endswith(".cls")}):
            return {}
        layout = request.layout

        def read_label(name: str) -> str:
            if (sidecar := layout.prefix + re.sub(r"\.[^/]*$", ".cls", name)) not in sidecars:
                return ""
            try:
                data = read_file_bytes(layout.resolve_path(sidecar), _MAX_SIDECAR_BYTES)
                return normalize_label(data.decode("utf-8-sig").strip(), is_cell=True)
            except (UnreadableFileError, UnicodeDecodeError) as reason:
                raise InputError(f"Cannot read the label in {sidecar!r}: {reason}.") from None

        names, _ = _list_images(layout)
        labels = dict(zip(names, map_requests(read_label, names), strict=True))
        return labels if any(labels.values()) else {}


class DirectoryReader:
    """Reads class directories, or else the label table that the directory holds."""

    def can_read(self, request: ReadRequest) -> bool:
        return request.is_directory

    def read(self, request: ReadRequest) -> Manifest:
        layout, options, known = request.layout, request.options, request.known_classes
        classes = layout.subdirectories
        has_known_class = any(name in known for name in classes)
        is_named = not all(map(is_shard, classes))
        is_enough = has_known_class or (is_named if known else len(classes) > 1)
        is_certain = has_known_class or (is_enough and is_named and not known)
        may_have_table = not options.labels_from and (options.label_column or not is_certain)
        if may_have_table and (
            manifest := read_directory_table(layout, options, request.split, known)
        ):
            return _add_layout_messages(manifest, layout)
        is_inferred = not (options.labels_from or known)
        if options.default_label and not (classes or known) and layout.loose_images:
            names, masks = _list_images(layout)
            labels = dict.fromkeys(names, options.default_label)
            return _build_manifest(request, labels, _count_masks(masks))
        is_enough = is_enough or (not known and len(classes) >= options.min_class_count)
        if not is_enough or (is_inferred and options.label_column):
            raise _describe_missing_labels(request)
        if is_inferred:
            check_label_conflicts(layout, options)
            check_nested_data_sets(layout)
        labels, masks = {}, set()
        for label in sorted(classes):
            names = [f"{label}/{name}" for name in classes[label]]
            masks |= find_masks(names, layout.get_image_path, start=1)
            labels |= dict.fromkeys(
                (name for name in names if name not in masks), escape_surrogates(label)
            )
        warnings = [f"Left out {each}." for each in _describe_unused(layout)] + _count_masks(masks)
        manifest = _build_manifest(request, labels, warnings)
        if not is_inferred or options.pattern:
            return manifest
        images = zip(manifest.paths, manifest.splits or repeat("train"), strict=False)
        held_out = {path for path, split in images if split != "train"}
        held_out.update(row.path for row in manifest.held_out)
        names = [name for name in labels if layout.get_image_path(name) not in held_out]
        return manifest.add_messages(suggest_patterns(layout, names))


DIRECTORY_READERS: list[Reader] = [
    PatternReader(),
    FileNameReader(),
    SidecarReader(),
    DirectoryReader(),
]


def _build_manifest(request: ReadRequest, labels: dict[str, str], warnings: list[str]) -> Manifest:
    """Create the requested split's manifest from `labels`, by path relative to the layout."""
    layout = request.layout
    paths = map(layout.get_image_path, labels)
    manifest = Manifest.from_labels(paths, labels.values(), notes=warnings)
    manifest = restrict_to_split(manifest, layout, request.options, request.split)
    return _add_layout_messages(manifest, layout)


def _add_layout_messages(manifest: Manifest, layout: Layout) -> Manifest:
    splits = layout.other_splits
    others = f", and not from {format_truncated_list(splits)}" if splits else ""
    remark = f"Taking the images from {redact_url(layout.directory)}{others}."
    return replace(
        manifest,
        notes=layout.tree.get_warnings() + layout.warnings + manifest.notes,
        remarks=[remark] * bool(layout.prefix or others) + manifest.remarks,
        is_split=manifest.is_split or bool(others),
    )


def _list_images(layout: Layout) -> tuple[list[str], set[str]]:
    """Return the images and the masks of `layout`, relative to its prefix."""
    nested = [f"{each}/{name}" for each, names in layout.subdirectories.items() for name in names]
    names = sorted(layout.loose_images + nested)
    masks = find_masks(names, layout.get_image_path)
    return [name for name in names if name not in masks], masks


def _count_masks(masks: set[str]) -> list[str]:
    count = format_count(len(masks), "segmentation mask")
    return [f"Left out {count}: {format_truncated_list(sorted(masks))}."] if masks else []


def _parse_file_label(name: str) -> str:
    match = _CLASS_THEN_NUMBER.fullmatch(name.rpartition("/")[2])
    return escape_surrogates(match[1]) if match else ""


def _describe_unused(layout: Layout) -> list[str]:
    """Describe the images that are in no class, and the class directories with no images."""
    facts = []
    if loose := layout.loose_images:
        facts.append(
            f"{format_count(len(loose), 'image')} in no class directory: "
            f"{format_truncated_list(loose)}"
        )
    if unlabelled := layout.unlabelled:
        count = format_count(sum(unlabelled.values()), "unlabelled image")
        facts.append(
            f"{count} in {format_truncated_list(unlabelled)} (if that is a class, {AS_CLASSES})"
        )
    used = {name.rstrip("/") for name in (*layout.other_splits, *layout.excluded, *unlabelled)}
    names = {
        n.removeprefix(layout.prefix)
        for n in layout.tree.directories
        if n.startswith(layout.prefix) and n not in used
    }
    if empty := sorted(name for name in names - layout.subdirectories.keys() if "/" not in name):
        facts.append(
            f"{format_count(len(empty), 'class')} with no images: {format_truncated_list(empty)}"
        )
    return facts


def _describe_missing_labels(request: ReadRequest) -> InputError:
    """Describe a directory that yields fewer than two classes, with the likeliest remedy."""
    layout, tree = request.layout, request.tree
    classes, facts = sorted(layout.subdirectories), _describe_unused(layout)
    if not tree.images:
        entries = sorted({name.partition("/")[0] for name in tree.directories + tree.ignored})
        listed = format_truncated_list(entries)
        facts = [f"no images, only {listed}" if entries else "no files: it is empty"]
    elif column := request.options.label_column:
        facts = [f"no table with images and a column {column!r}"]
    elif len(classes) > 1:
        facts.insert(0, f"{format_truncated_list(classes)}, none of them a known class")
    elif classes:
        facts.insert(
            0, f"images of 1 class ({format_truncated_list(classes)}), and at least 2 are needed"
        )
    is_one_class = len(classes) == 1 or (not classes and bool(layout.loose_images))
    advice = f" {ONE_CLASS_ADVICE}" * (is_one_class and not request.known_classes)
    return InputError(
        f"{redact_url(layout.directory)} holds {'; it holds '.join(facts)}.{advice} "
        f"{_suggest_remedy(layout)}"
    )


def _suggest_remedy(layout: Layout) -> str:
    tree = layout.tree
    for split in layout.other_splits:  # as in MVTec AD, whose train/ has only the normal class
        names = [name.removeprefix(split) for name in tree.images if name.startswith(split)]
        if len(inner := get_top_directories(names)) > 1 and inner & layout.subdirectories.keys():
            return (
                f"{split!r} has the classes {format_truncated_list(sorted(inner))}. To train "
                "or cross-validate on those, give that directory: "
                f"{quote_for_shell(layout.resolve_path(split))}"
            )
    stems = set(map(get_stem, tree.images))
    sidecars = Counter(get_suffix(name) for name in tree.ignored if get_stem(name) in stems)
    for extension, count in sidecars.most_common(1):
        if extension in _ANNOTATION_FORMATS and count > 1:
            return (
                f"Its {count:,} {extension} files may be {_ANNOTATION_FORMATS[extension]} "
                "annotations of single images, which dsc does not read. Write a CSV with columns "
                "path,label, with one label for each image, and give that."
            )
    for name in () if tree.images else tree.ignored:
        if format_name := _VENDOR_FORMATS.get(get_suffix(name.removesuffix(".gz"))):
            return f"dsc does not read {format_name} files, such as {name!r}. Export them to TIFF."
        if get_suffix(name) == ".npz":
            return f"Give the NumPy archive itself: {quote_for_shell(layout.resolve_path(name))}"
    advice = LAYOUT_ADVICE
    if layout.other_splits and not layout.subdirectories:
        advice += f" If the splits are classes, {AS_CLASSES}."
    counts = Counter(map(_parse_file_label, _list_images(layout)[0]))
    if "" not in counts and 1 < len(counts) <= counts.total() / 2:
        advice += (
            f" The file names begin with {format_truncated_list(sorted(counts))}. If those are "
            "the classes, and not cameras or sites, add --labels-from names."
        )
    if tree.images:
        directory = quote_for_shell(layout.directory)
        advice += (
            f" If the images have no labels yet, label a few with `dsc label {directory} --out "
            "labels.csv`, or list the best ones to label with `dsc select`."
        )
    if tables := list_table_names(layout):
        table = quote_for_shell(layout.resolve_path(tables[0]))
        advice += f" If the labels are in this table, give it: {table}"
    return advice
