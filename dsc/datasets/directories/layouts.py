"""Descent from the given directory, through wrappers and splits, to the class directories."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from dsc.datasets.directories.duplicates import (
    Subdirectories,
    find_copies,
    get_top_directories,
    strip_common_directories,
)
from dsc.datasets.directories.masks import find_mask_directories
from dsc.datasets.directories.names import UNLABELLED_DIRECTORY, parse_split
from dsc.datasets.directories.walk import FileTree
from dsc.errors import InputError
from dsc.storage.urls import (
    format_count,
    format_truncated_list,
    join_path,
    quote_for_shell,
    redact_url,
)

AS_CLASSES = "add --labels-from folders"
# A directory with such a name makes its sibling `no_label` a class.
_LABEL_CLASS = re.compile(r"(?!_*no_label)(?:.*[ _-])?label", re.I)


@dataclass
class Layout:
    """The location of the images to use. Directories are relative to `root` and end with "/"."""

    root: str
    tree: FileTree
    prefix: str = ""  # the directory that holds the classes
    subdirectories: Subdirectories = field(default_factory=dict)  # of `prefix`
    loose_images: list[str] = field(default_factory=list)  # directly in `prefix`
    other_splits: list[str] = field(default_factory=list)
    excluded: list[str] = field(default_factory=list)  # copies and masks
    unlabelled: dict[str, int] = field(default_factory=dict)  # image counts, as of `no_label/`
    warnings: list[str] = field(default_factory=list)

    @property
    def directory(self) -> str:
        """Return the full path of `prefix`."""
        return self.resolve_path(self.prefix)

    def resolve_path(self, name: str) -> str:
        """Return the full path of `name`, which is relative to `root`."""
        return join_path(self.root, name) if name else self.root

    def get_image_path(self, name: str) -> str:
        """Return the full path of the image `name`, which is relative to `prefix`."""
        return self.tree.images[self.prefix + name]


def find_layout(
    root: str, tree: FileTree, split: str, known_classes: Collection[str], is_literal: bool
) -> Layout:
    """Descend from `root` to the images of `split`, excluding copies and mask directories.

    If `is_literal`, a directory named as a split or as unlabelled is a class.
    """
    layout = Layout(root, tree)
    names: Iterable[str] = tree.images
    while True:
        subdirectories, layout.loose_images = _group_by_directory(names)
        layout.subdirectories = subdirectories
        for find_directories, noun in (
            (find_copies, "duplicate image"),
            (find_mask_directories, "segmentation mask"),
        ):
            if directories := find_directories(subdirectories, layout.get_image_path):
                count = format_count(
                    sum(len(subdirectories.pop(each)) for each in directories), noun
                )
                layout.excluded += [f"{layout.prefix}{each}/" for each in directories]
                layout.warnings.append(f"Left out {count} in {format_truncated_list(directories)}.")
        child = None if is_literal else _choose_split(layout, split, known_classes)
        if not (child or is_literal or any(map(_LABEL_CLASS.fullmatch, subdirectories))):
            for name in list(filter(UNLABELLED_DIRECTORY.fullmatch, subdirectories)):
                if name not in known_classes:
                    layout.unlabelled[layout.prefix + name] = len(subdirectories.pop(name))
        if not (child := child or _find_wrapper(subdirectories, known_classes)):
            return layout
        layout.prefix, names = f"{layout.prefix}{child}/", subdirectories[child]


def _group_by_directory(names: Iterable[str]) -> tuple[Subdirectories, list[str]]:
    """Group `names` by their first directory. Also return those that have none."""
    subdirectories, loose_images = defaultdict(list), []
    for name in names:
        directory, separator, rest = name.partition("/")
        if separator:
            subdirectories[directory].append(rest)
        else:
            loose_images.append(name)
    return dict(subdirectories), loose_images


def _choose_split(layout: Layout, split: str, known_classes: Collection[str]) -> str | None:
    """Return the subdirectory of `split`, if there is one, and record the other splits."""
    children = layout.subdirectories
    splits = {
        name: kind
        for name in sorted(children)
        if name not in known_classes and (kind := parse_split(name))
    }
    # One such name is no evidence: "train" is also a vehicle.
    is_nested = any(get_top_directories(children[name]) for name in splits)
    if len(set(splits.values())) > 1 and (is_nested or len(splits) == len(children)):
        chosen = [name for name in splits if splits[name] == split]
        with_classes = [
            name for name in chosen if get_top_directories(strip_common_directories(children[name]))
        ]
        if len(chosen := with_classes or chosen) != 1:
            example = quote_for_shell(
                layout.resolve_path(layout.prefix + (chosen or list(splits))[0])
            )
            raise InputError(
                f"{redact_url(layout.directory)} holds {format_truncated_list(splits, 6)}. If "
                f"these are splits, give the one to use, such as {example}  If they are classes, "
                f"{AS_CLASSES}."
            )
    else:  # in `cat/ dog/ test/cat/ test/dog/`, the top-level classes are the training split
        held_out = [
            name
            for name, kind in splits.items()
            if kind != "train" and get_top_directories(children[name]) & (children.keys() - {name})
        ]
        if not (chosen := [name for name in held_out if splits[name] == split]):
            if held_out and split != "train":
                raise InputError(f"{redact_url(layout.directory)} has no {split} split.")
            for name in held_out:
                del children[name]
                layout.other_splits.append(f"{layout.prefix}{name}/")
            return None
    layout.other_splits += [f"{layout.prefix}{n}/" for n in sorted(children) if n != chosen[0]]
    return chosen[0]


def _find_wrapper(subdirectories: Subdirectories, known_classes: Collection[str]) -> str | None:
    """Return the only subdirectory, if most of its images are in subdirectories of its own."""
    if len(subdirectories) != 1:
        return None
    [(directory, names)] = subdirectories.items()
    if directory in known_classes or 2 * sum("/" in name for name in names) <= len(names):
        return None
    if not known_classes:
        return directory
    # A test set may hold a single class that is new to the model and has subdirectories.
    parts = {directory} | {part for name in names for part in name.split("/")[:-1]}
    return directory if any(part in known_classes or parse_split(part) for part in parts) else None
