"""The ordered registry of readers, and the steps that follow every reader."""

import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace

from dsc.datasets.directories.names import HELD_OUT_SPLITS
from dsc.datasets.directories.pattern import apply_pattern
from dsc.datasets.directory_readers import DIRECTORY_READERS, PatternReader
from dsc.datasets.labels import normalize_label
from dsc.datasets.manifest import HeldOutRow, Manifest
from dsc.datasets.npz import NpzReader
from dsc.datasets.request import Reader, ReadRequest
from dsc.datasets.table_reader import TABLE_READERS
from dsc.errors import InputError
from dsc.storage.urls import format_count, format_truncated_list, redact_url

# The first reader that applies is used.
_readers: list[Reader] = [NpzReader(), *TABLE_READERS, *DIRECTORY_READERS]


def register_reader(reader: Reader) -> None:
    """Register `reader`, with priority over the built-in readers and earlier registrations.

    Parameters
    ----------
    reader : object
        Has `can_read(request)`, which returns a bool, and `read(request)`, which returns a
        `Manifest`. `request.path` is the absolute path or URL of the source.
    """
    if isinstance(reader, type) or not isinstance(reader, Reader):
        raise InputError(
            "reader must be an instance with the methods can_read(request) and read(request), "
            f"got {reader!r}."
        )
    _readers.insert(0, reader)


def read_request(request: ReadRequest) -> Manifest:
    """Read `request` with the first reader that applies, and apply its `--pattern`."""
    reader = next(reader for reader in _readers if reader.can_read(request))
    manifest = reader.read(request)
    if not isinstance(manifest, Manifest) or len(manifest.paths) != len(manifest.records):
        name = type(reader).__name__
        raise InputError(f"{name}.read must return a Manifest with one label for each path.")
    if request.options.pattern and not isinstance(reader, PatternReader):
        return apply_pattern(manifest, request.options.pattern)
    return manifest


def read_labelled_split(
    source: str, read_split: Callable[[str], Manifest], known_classes: Collection[str]
) -> Manifest:
    """Return the labelled training images, or with `known_classes` the test or validation images.

    `read_split(split)` returns the manifest of that split, or of all splits.
    """
    errors = []
    for split in ("test", "val") if known_classes else ("train",):
        try:
            manifest = _exclude_unlabelled(select_split(read_split(split), split, source), source)
        except InputError as error:
            errors.append(error)
            continue
        manifest = _merge_label_spellings(manifest, known_classes)
        # A competition's test images are unlabelled, or all in a directory such as `unknown`.
        if not (known_classes and manifest.is_split) or set(known_classes) & set(manifest.labels):
            return manifest
        errors.append(
            InputError(f"{redact_url(source)} has no {split} images of the known classes.")
        )
    raise errors[0]


def map_label_spellings(
    labels: Iterable[str], known_classes: Collection[str] = ()
) -> dict[str, str]:
    """Map each label that must be respelled to the class of which it is a Unicode form.

    The class is spelled as in `known_classes`, or else as given if it has only one spelling.
    """
    spellings = defaultdict(set)
    for label in set(labels).difference(known_classes):
        spellings[normalize_label(label)].add(label)
    classes = {key: key for key, forms in spellings.items() if len(forms) > 1}
    classes |= {normalize_label(name): name for name in sorted(known_classes)}
    for key in spellings.keys() - classes:  # a table's `1.0` became the class `1`
        if (number := normalize_label(key, is_cell=True)) in known_classes:
            classes[key] = number
    return {form: classes[key] for key in spellings.keys() & classes for form in spellings[key]}


def find_similar_classes(classes: Iterable[str]) -> list[str]:
    """Return the classes that differ from another only in case, outer spaces or ligatures."""
    groups = defaultdict(list)
    for name in classes:
        groups[unicodedata.normalize("NFKC", name).casefold().strip()].append(name)
    return [name for group in groups.values() if len(group) > 1 for name in group]


def _merge_label_spellings(manifest: Manifest, known_classes: Collection[str]) -> Manifest:
    labels = {label for record in set(manifest.records) for label in record[:2]}
    return manifest.rename_labels(map_label_spellings(labels, known_classes))


def select_split(manifest: Manifest, split: str, source: str) -> Manifest:
    """Select `split`, unless the manifest has a single split or no training split."""
    present = set(manifest.splits)
    unknown = sorted(present - HELD_OUT_SPLITS - {"train"})
    if len(present) < 2 or "train" not in present:
        return manifest
    if split not in present:
        raise InputError(f"{redact_url(source)} has no {split} split.")
    indices = [index for index, each in enumerate(manifest.splits) if each == split]
    rows = manifest.rows or range(len(manifest.paths))
    images = zip(manifest.paths, manifest.records, manifest.splits, rows, strict=True)
    held_out = [HeldOutRow(*image) for image in images if split == "train" != image[2]]
    count = format_count(sum(each in unknown for each in manifest.splits), "image")
    warning = (
        f"Left out {count} whose split is not train, val or test: {format_truncated_list(unknown)}."
    )
    remark = f"Taking the {format_count(len(indices), 'image')} whose split is {split}."
    selected = manifest.select_images(indices).add_messages([warning] * bool(unknown), [remark])
    return replace(selected, is_split=True, held_out=held_out)


def _exclude_unlabelled(manifest: Manifest, source: str) -> Manifest:
    """Remove the images without a label, and count them in a warning."""
    if all(labels := manifest.labels):
        return manifest
    if not any(labels):
        raise InputError(f"{redact_url(source)} has no label for any of {len(labels):,} images.")
    images = zip(manifest.paths, manifest.records, strict=True)
    unlabelled = {path: record for path, record in images if not record.suggested}
    warning = (
        f"Left out {format_count(len(unlabelled), 'unlabelled image')}: "
        f"{format_truncated_list(unlabelled)}."
    )
    cleared = {path: record for path, record in unlabelled.items() if record.given}
    selected = manifest.select_images([index for index, label in enumerate(labels) if label])
    return replace(selected, left_out=manifest.left_out | cleared).add_messages([warning])
