"""Detection of segmentation masks. A file is a mask only if it is paired with an image."""

import re
from collections import defaultdict
from collections.abc import Callable

import numpy as np

from dsc.datasets.directories.names import IMAGE_DIRECTORY, MASK, MASK_DIRECTORY, get_stem
from dsc.storage.retries import UnreadableFileError
lazy from dsc.imaging.decoding import decode_image, read_image_bytes

_MASK_AFFIX = re.compile(rf"[ _.-]{MASK}(?:[ _-]\d+)?$|^{MASK}[ _-]", re.I)
_IMAGE_AFFIX = re.compile(r"[ _.-](?:image|img|sat|rgb)$|^(?:image|img)[ _-]", re.I)
_NEGATED_MASK = re.compile(r"(?:no|non|not|without|un)[ _-]?(?:mask|label)(?:s|ed)?", re.I)
_LOSSLESS_EXTENSION = re.compile("png|gif|bmp|tiff?", re.I)
_PROBE_COUNT, _PROBE_SIDE = 3, 512
_LEVEL_COUNT = 8
# The share of pixels in the commonest grey levels: of a file named as a mask, which may be a JPEG,
# and of a file that differs from its image by its extension alone.
_NAMED_MASK_SHARE, _UNNAMED_MASK_SHARE = 0.5, 0.9

type PathGetter = Callable[[str], str]


def find_masks(names: list[str], get_path: PathGetter, start: int = 0) -> set[str]:
    """Return the masks among one class's `names`, ignoring the first `start` directory names."""
    by_directory = defaultdict(list)
    for name in names:
        by_directory[name.rpartition("/")[0]].append(name)
    steps = {directory: _list_steps(directory)[start:] for directory in by_directory}
    image_parents = {
        parent
        for each in steps.values()
        for parent, name in each
        if IMAGE_DIRECTORY.fullmatch(name)
    }
    # One substring search of all names is much faster than a regular expression on each.
    text = "\n".join(names).lower()
    words = ("mask", "seg", "superpixel", "truth", "gt", "label", "annotation", "trimap")
    beside_images, candidates = [], []
    for directory, files in by_directory.items() if any(word in text for word in words) else ():
        parents = {parent for parent, name in steps[directory] if MASK_DIRECTORY.fullmatch(name)}
        if parents & image_parents:
            beside_images += files
        else:
            candidates += [name for name in files if parents or _MASK_AFFIX.search(get_stem(name))]
    masks: set[str] = set()
    if beside_images or candidates:
        keys = set(map(get_pair_key, set(names).difference(beside_images, candidates)))
        if _are_masks(beside_images, keys, get_path, is_beside_images=True):
            masks.update(beside_images)
        paired = [name for name in candidates if get_pair_key(name) in keys]
        if _have_few_levels(paired, get_path):
            masks.update(paired)
    return masks | _find_unnamed_masks([name for name in names if name not in masks], get_path)


def find_mask_directories(subdirectories: dict[str, list[str]], get_path: PathGetter) -> list[str]:
    """Return the subdirectories that hold the masks of their siblings."""
    candidates = [name for name in subdirectories if MASK_DIRECTORY.fullmatch(name)]
    if not candidates or any(map(_NEGATED_MASK.fullmatch, subdirectories)):
        return []
    siblings = subdirectories.keys() - candidates
    keys = {get_pair_key(name) for sibling in siblings for name in subdirectories[sibling]}
    is_beside_images = all(map(IMAGE_DIRECTORY.fullmatch, siblings))
    return [
        each
        for each in candidates
        if _are_masks(
            [f"{each}/{n}" for n in subdirectories[each]], keys, get_path, is_beside_images
        )
    ]


def _are_masks(
    names: list[str], image_keys: set[str], get_path: PathGetter, is_beside_images: bool
) -> bool:
    """Require two of: a sibling `images` directory, the images' names, and few grey levels."""
    is_paired = 2 * sum(get_pair_key(name) in image_keys for name in names) > len(names)
    if not image_keys or is_paired == is_beside_images:
        return is_paired
    return _have_few_levels(names, get_path)


def _find_unnamed_masks(names: list[str], get_path: PathGetter) -> set[str]:
    """Find masks such as `x.png` beside `x.jpg`, which have few grey levels unlike their images."""
    stems = defaultdict(set)
    for name in names:
        stem, _, extension = name.rpartition(".")
        stems[extension].add(stem)
    masks = set()
    for extension in filter(_LOSSLESS_EXTENSION.fullmatch, stems):
        for other in stems.keys() - {extension}:
            shared = sorted(stems[extension] & stems[other])
            candidates, images = ([f"{s}.{each}" for s in shared] for each in (extension, other))
            if _have_few_levels(candidates, get_path, _UNNAMED_MASK_SHARE) and not _have_few_levels(
                images, get_path, _UNNAMED_MASK_SHARE
            ):
                masks.update(candidates)
    return masks


def _list_steps(directory: str) -> list[tuple[str, str]]:
    """Return the parent and the name of each component of `directory`."""
    parts = directory.split("/")
    return [("/".join(parts[:depth]), name) for depth, name in enumerate(parts)]


def get_pair_key(name: str) -> str:
    """Return the stem that an image and its mask share, without affixes such as `_mask`."""
    return _IMAGE_AFFIX.sub("", _MASK_AFFIX.sub("", get_stem(name)))


def _have_few_levels(
    names: list[str], get_path: PathGetter, min_share: float = _NAMED_MASK_SHARE
) -> bool:
    """Return whether a few grey levels cover `min_share` of most of a sample of the files."""
    verdicts = []
    for name in names[:: len(names) // _PROBE_COUNT + 1]:
        try:
            pixels = decode_image(read_image_bytes(get_path(name)), _PROBE_SIDE)
        except UnreadableFileError:
            continue
        counts = np.sort(np.bincount(np.atleast_3d(pixels).max(axis=2).ravel()))
        verdicts.append(int(counts[-_LEVEL_COUNT:].sum()) >= min_share * int(counts.sum()))
    return 2 * sum(verdicts) > len(verdicts)
