"""Options that control how a data set is read."""

import codecs
from typing import ClassVar, Literal

from pydantic import field_validator

from dsc.datasets.labels import normalize_label
from dsc.errors import InputError
from dsc.options import Options, Text, define_option
lazy from dsc.storage.files import path_exists
lazy from dsc.storage.urls import is_http_url, make_absolute_path, redact_url


class InputOptions(Options):
    """How to read a data set. A field that is None is inferred.

    A field declared here becomes a flag, a Python keyword and a config key of every command that
    reads images. A column is identified by its heading or its number, and `label_column` may
    list several one-hot columns, separated by commas.
    """

    min_class_count: ClassVar[int] = 2
    default_label: ClassVar[str | None] = None  # of the images in a directory without classes
    allows_empty_labels: ClassVar[bool] = False

    pattern: Text | None = define_option(
        "GLOB", "Which parts of a path are the {label}, {group}, {split} or {channel}."
    )
    path_column: Text | None = define_option("NAME", "The table's column of images.")
    label_column: Text | None = define_option(
        "NAME", "The table's column of labels.", needs_labels=True
    )
    group_column: Text | None = define_option(
        "NAME", "The table's column of groups.", needs_labels=True
    )
    image_folder: Text | None = define_option("DIR", "Where the table's images are.", is_path=True)
    sheet: Text | None = define_option("NAME", "The workbook's sheet that holds the table.")
    encoding: Text | None = define_option(
        "NAME", "The encoding of a table, or of a ZIP file's member names, such as cp1251."
    )
    multi_label: Literal["keep", "skip"] | None = define_option(
        "keep|skip", "Make 'cat dog' a class, or leave such rows out.", needs_labels=True
    )
    missing_label: Text | None = define_option(
        "VALUE|none", "The label that marks an unlabelled row, such as NA or -1.", needs_labels=True
    )
    split_codes: Text | None = define_option(
        "CODE=SPLIT,...|none",
        "The split of each code in a table's split column, such as 0=train,1=test.",
        needs_labels=True,
    )
    labels_from: Literal["folders", "names"] | None = define_option(
        "folders|names", "Take classes from subdirectories or file names.", needs_labels=True
    )

    @field_validator("image_folder")
    @classmethod
    def _check_image_folder(cls, directory: str) -> str:
        if not (is_http_url(directory) or path_exists(make_absolute_path(directory))):
            raise InputError(f"--image-folder {redact_url(directory)}: no such directory.")
        return directory

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, encoding: str) -> str:
        try:
            "".encode(codecs.lookup(encoding).name)
        except LookupError, ValueError:
            raise InputError(
                f"--encoding {encoding!r} is not known. Examples: utf-8, cp1251, shift_jis."
            ) from None
        return encoding

    @field_validator("split_codes")
    @classmethod
    def _check_split_codes(cls, split_codes: str) -> str:
        parse_split_codes(split_codes)
        return split_codes


class OneClassInputOptions(InputOptions):
    """How to read a data set that may hold only normal images, with or without a label."""

    min_class_count = 1
    default_label = "normal"


class PartlyLabelledInputOptions(InputOptions):
    """How to read a table in which an empty cell marks an image that is not yet labelled."""

    allows_empty_labels = True


def parse_split_codes(split_codes: str | None) -> dict[str, str]:
    """Parse `0=train,1=test` into a mapping from normalized code to split."""
    splits: dict[str, str] = {}
    for item in [] if split_codes is None or split_codes == "none" else split_codes.split(","):
        code, _, split = map(str.strip, item.rpartition("="))
        code = normalize_label(code, is_cell=True)
        if not code or code in splits or split not in ("train", "val", "test"):
            raise InputError(
                f"--split-codes has the invalid or repeated item {item!r}. Assign each code once "
                "to train, val or test, as in 0=train,1=test, or give none."
            )
        splits[code] = split
    return splits


INFERRED = InputOptions.model_construct()
