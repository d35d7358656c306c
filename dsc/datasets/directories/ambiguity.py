"""Second interpretations of a tree of class directories."""

import glob
import re
from collections import Counter, defaultdict

from dsc.datasets.directories.duplicates import get_top_directories, strip_common_directories
from dsc.datasets.directories.layouts import AS_CLASSES, Layout
from dsc.datasets.directories.names import parse_split
from dsc.errors import InputError
from dsc.storage.urls import format_truncated_list, quote_for_shell, redact_url

_DATA_SET = re.compile(r"data|images|(?:\w+[ _-])?dataset", re.I)
_VARIANT = re.compile(
    r"colou?r|gr[ae]yscale|segmented|raw|original|augmented|(?:pre)?processed|resized", re.I
)
_CHANNEL_NAME = r"dapi|hoechst|[cgry]fp|fitc|tritc|mcherry|cy[357]|red|green|blue|yellow|nir"
# A channel marker in a path: `_w2`, `-ch02`, `_B8A`, `C1-`, `_DAPI`.
_CHANNEL = re.compile(
    rf"(?P<lead>(?<![^/])|[ _.-]|(?<=\d))(?:(?P<name>{_CHANNEL_NAME})(?![a-z])"
    r"|(?P<prefix>(?:w|c|ch|channel|b|band)[ _]?)(?P<number>\d\d?|8A)(?!\d|A\b))",
    re.I,
)
_MAX_CHANNEL_COUNT = 16
_MIN_COMPLETE_SHARE = 0.8  # of the images, which must have a file for every channel


def check_nested_data_sets(layout: Layout) -> None:
    """Raise InputError if a subdirectory may be either a class or a set of classes."""
    children = layout.subdirectories
    for directory, names in children.items():
        if not all("/" in name for name in names):
            continue
        inner = get_top_directories(strip_common_directories(names))
        path = quote_for_shell(layout.resolve_path(layout.prefix + directory))
        shared = inner & children.keys()
        siblings = sorted(shared - {directory})
        # In `red/red red/blue blue/red blue/blue`, no directory is a copy of the others.
        if len(siblings) > 1 and all(
            len(get_top_directories(children[name]) & shared) < 2 for name in siblings
        ):
            raise InputError(
                f"{path} holds {format_truncated_list(siblings)}, which are classes beside it too. "
                "If it is a copy, move it away, or merge its images into those. If it is a class, "
                f"{AS_CLASSES}."
            )
        is_data_set = _DATA_SET.fullmatch(directory) or all(map(_VARIANT.fullmatch, children))
        if len(inner) > 1 and is_data_set:
            raise InputError(
                f"{redact_url(layout.directory)} holds {format_truncated_list(sorted(children))}, "
                f"and {directory!r} holds {format_truncated_list(sorted(inner))}. If the latter "
                f"are the classes, give that directory: {path}  If the former are, {AS_CLASSES}."
            )


def suggest_patterns(layout: Layout, names: list[str]) -> list[str]:
    """Return warnings with the `--pattern` for other readings of `names`, relative to `layout`."""
    classes = sorted(layout.subdirectories)
    warnings, file_pattern = suggest_channel_pattern(names, len(classes))
    # In `PATIENT/CLASS/`, the same directory names recur under several top-level directories.
    directories = [each.split("/") for each in {name.rpartition("/")[0] for name in names}]
    for depth in range(1, min(map(len, directories), default=0) - file_pattern.count("/")):
        pairs = {(parts[0], parts[depth]) for parts in directories}
        inner = sorted({name for _, name in pairs})
        if not 1 < len(inner) < len(pairs) or any(map(parse_split, inner)):
            continue
        parts = [
            "*" if layout.other_splits and parse_split(part) else glob.escape(part)
            for part in layout.prefix.split("/")[:-1]
        ]
        is_channel = not warnings and all(re.fullmatch(_CHANNEL_NAME, c, re.I) for c in classes)
        parts += ["{channel}" if is_channel else "{group}", *["*"] * (depth - 1), "{label}"]
        parts += ["**"] * (max(map(len, directories)) > depth + 1) + [file_pattern]
        return [
            *warnings,
            f"Taking {format_truncated_list(classes)} as the classes. If the classes are their "
            f"subdirectories {format_truncated_list(inner)}, add --pattern "
            f"{quote_for_shell('/'.join(parts))}",
        ]
    return warnings


def suggest_channel_pattern(names: list[str], class_count: int = 0) -> tuple[list[str], str]:
    """Return a warning and a pattern if `names` form sets that differ only in a channel marker.

    Otherwise return no warning, and the pattern `*`.
    """
    for marker in reversed(list(_CHANNEL.finditer(names[0]))):
        # The first directory is a class. Without labels, any directory may be one.
        if marker.start() < (names[0].find("/") if class_count else names[0].rfind("/")):
            continue
        prefix = marker["prefix"] or ""
        channels = defaultdict(set)  # by the text before and after the marker
        for name in names:
            matches = [m for m in _CHANNEL.finditer(name) if (m["prefix"] or "") == prefix]
            start, end = matches[-1].span("number" if prefix else "name") if matches else (0, 0)
            channels[name[:start], name[end:]].add(name[start:end])
        [(values, count)] = Counter(map(frozenset, channels.values())).most_common(1)
        is_complete = count > max(class_count, 1) and count >= _MIN_COMPLETE_SHARE * len(channels)
        if is_complete and 1 < len(values) <= _MAX_CHANNEL_COUNT:
            head = "" if names[0][: marker.start()][-1:] in "/" and not marker["lead"] else "*"
            tail = glob.escape(names[0][marker.end() :])
            if len({after for _, after in channels}) > 1:
                tail = re.sub(r"(?<=.)[^/]+", "*", tail)
            pattern = f"{head}{marker['lead']}{prefix}{{channel}}{tail}"
            warning = (
                f"Taking each file as one image. If {format_truncated_list(sorted(values), 6)} are "
                f"the channels of one image, add --pattern {quote_for_shell(pattern)}"
            )
            return [warning], pattern
    return [], "*"
