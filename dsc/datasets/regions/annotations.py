"""What the readers of region formats have in common: their output, and the choice of a label."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from dsc import limits
from dsc.datasets.labels import normalize_label
from dsc.datasets.region import Region
from dsc.datasets.tables.options import InputOptions
from dsc.errors import InputError
from dsc.imaging.tiles.windows import ImageExtent
from dsc.storage.files import read_file_bytes
from dsc.storage.retries import UnreadableFileError
from dsc.storage.text_decoding import detect_encoding
from dsc.storage.urls import format_truncated_list, redact_url

_LABEL_ATTRIBUTE = re.compile(r"(?:label|class|classification|category)(?:[ _]?name)?", re.I)
_ID_ATTRIBUTE = re.compile(r"f?id|ogc_fid|objectid|shape_(?:area|leng(?:th)?)", re.I)
_DEFAULT_LABEL = "region"  # of the shapes in a layer without attributes


class Annotation(NamedTuple):
    """A region as it was drawn, which may overlap others or be empty."""

    region: Region
    label: str  # empty if the region is neither labelled nor background
    group: str = ""


class Scene(NamedTuple):
    """An image whose regions are being read."""

    source: Any
    name: str  # for messages
    extent: ImageExtent


@contextmanager
def translate_read_errors(name: str) -> Iterator[None]:
    """Convert the errors of reading, or of interpreting, the file `name` to InputError."""
    try:
        yield
    except InputError:
        raise
    except UnreadableFileError as reason:
        raise InputError(f"Cannot read {redact_url(name)}: {reason}.") from None
    except (LookupError, TypeError, AttributeError, ValueError, RecursionError) as error:
        detail = f"{error} is missing or undefined" if isinstance(error, KeyError) else error
        raise InputError(f"{redact_url(name)} is malformed: {detail}. Export it again.") from None


def read_json(path: str, options: InputOptions) -> Any:
    data = read_file_bytes(path, limits.MAX_FILE_BYTES)
    encoding = options.encoding or detect_encoding(data) or "utf-8"
    return json.loads(data.decode(encoding).removeprefix("\ufeff"))


def read_labels_and_groups(
    name: str, records: Sequence[Mapping[str, Any]], options: InputOptions, default: str = ""
) -> list[tuple[str, str]]:
    """Return each shape's label and group, from its attributes in `records`.

    The label is in `options.label_column`, in the attribute `default`, or in the only attribute
    that is likely to hold it.
    """
    attributes = list(dict.fromkeys(key for record in records for key in record))
    for flag, key in ("label", options.label_column), ("group", options.group_column):
        if key and records and key not in attributes:
            raise InputError(
                f"--{flag}-column {key!r} is not an attribute of {name}, which has "
                f"{format_truncated_list(attributes, 20) or 'none'}."
            )
    candidates = [key for key in attributes if not _ID_ATTRIBUTE.fullmatch(key)]
    candidates = list(filter(_LABEL_ATTRIBUTE.fullmatch, candidates)) or candidates or attributes
    if not (label_key := options.label_column or default):
        if not attributes:
            return [(_DEFAULT_LABEL, "")] * len(records)
        if len(candidates) > 1 or _ID_ATTRIBUTE.fullmatch(candidates[0]):
            raise InputError(
                f"It is unclear which attribute of {name} holds the labels. Give --label-column "
                f"one of {format_truncated_list(attributes, 20)}."
            )
        label_key = candidates[0]
    labels = (_format_value(record.get(label_key)) for record in records)
    groups = (_format_value(record.get(options.group_column or "")) for record in records)
    return [
        ("" if label == options.missing_label != "none" else label, group)
        for label, group in zip(labels, groups, strict=True)
    ]


def _format_value(value: Any) -> str:
    if isinstance(value, dict):  # QuPath's classification; a derived one has several names
        value = value.get("name") or ": ".join(value.get("names", ()))
    if value is None or value != value:
        return ""
    return normalize_label(str(value).strip(), is_cell=True)
