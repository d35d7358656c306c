"""Paths of images that are not exactly one file.

`a_w{1|2|3}.tif` is one image with a file for each channel, and `set.npz/train_images/7` is one
image of an array in a NumPy archive.
"""

import os
import re
from collections.abc import Iterable

_CHANNELS = re.compile(r"\{([^/{}]+\|[^/{}]+)\}")
_ARRAY_ITEM = re.compile(r"(.*\.npz)/([^/]+)/([0-9]+)(\?.*|::.*)?", re.IGNORECASE | re.DOTALL)


def format_channels(channels: Iterable[str]) -> str:
    """Return the part of a path that stands for `channels`."""
    return f"{{{'|'.join(channels)}}}"


def expand_channels(path: str) -> dict[str, str]:
    """Map each channel that `path` lists to its file. The result is empty for any other path."""
    if "|" not in path or not (match := _CHANNELS.search(path)) or os.path.lexists(path):
        return {}
    return {channel: path.replace(match[0], channel) for channel in match[1].split("|")}


def remove_channels(path: str) -> str:
    """Return the name of a channel path's image: `a.tif` for `a_{1|2}.tif`."""
    if not expand_channels(path):
        return path
    return re.sub(r"/(?=\.[^/]*$)", "/image", re.sub(f"[ _.-]?{_CHANNELS.pattern}", "", path))


def parse_array_item(path: str) -> tuple[str, str, int] | None:
    """Return the archive, the array's key and the index that `path` names, if it names any."""
    if not (match := _ARRAY_ITEM.fullmatch(path)) or os.path.lexists(path):
        return None
    return match[1] + (match[4] or ""), match[2], int(match[3])


def list_files(path: str) -> list[str]:
    """Return the files that hold the image at `path`."""
    if item := parse_array_item(path):
        return [item[0]]
    return list(expand_channels(path).values()) or [path]
