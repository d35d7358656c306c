"""COCO's object annotations: polygons, run-length encoded masks and boxes."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from dsc.datasets.region import Region
from dsc.datasets.regions.annotations import Annotation, Scene, read_labels_and_groups
from dsc.datasets.regions.shapes import Shape, rasterize_shapes
from dsc.datasets.tables.options import InputOptions
from dsc.errors import InputError
from dsc.imaging.raster import check_image_size


def is_coco(document: Any) -> bool:
    return isinstance(document, dict) and {"images", "annotations"} <= document.keys()


def read_coco_annotations(
    name: str, document: Any, scenes: Mapping[str, Scene | None], options: InputOptions
) -> dict[str, list[Annotation]]:
    """Return the annotations by scene name. `scenes` has the scene, if any, of each `file_name`."""
    items = document["annotations"]
    if any("segments_info" in item for item in items):
        raise InputError(f"{name} is COCO panoptic. Give --regions masks with a value per class.")
    images = {str(image["id"]): image for image in document["images"]}
    if len(images) < len(document["images"]):
        raise ValueError("two images have the same id")
    categories = {str(category["id"]): category for category in document["categories"]}
    records = [categories[str(item["category_id"])] | item.get("attributes", {}) for item in items]
    labels_and_groups = read_labels_and_groups(name, records, options, "name")
    indices_by_file = defaultdict(list)
    for index, item in enumerate(items):
        indices_by_file[images[str(item["image_id"])]["file_name"]].append(index)
    annotations: dict[str, list[Annotation]] = {}
    for image in images.values():
        if (scene := scenes[image["file_name"]]) is None:
            continue
        width, height = scene.extent[:2]
        declared_size = int(image.get("width") or width), int(image.get("height") or height)
        if declared_size != (width, height):
            raise InputError(
                f"{name} annotates {declared_size[0]}×{declared_size[1]} pixels, but {scene.name} "
                f"has {width}×{height}. It was resized or rotated: use the annotated image."
            )
        annotations.setdefault(scene.name, []).extend(
            Annotation(_read_region(items[index], height, width), *labels_and_groups[index])
            for index in indices_by_file.pop(image["file_name"], ())
        )
    return annotations


def _read_region(item: dict[str, Any], height: int, width: int) -> Region:
    segmentation = item.get("segmentation")
    if isinstance(segmentation, dict):
        if list(segmentation["size"]) != [height, width]:
            raise ValueError(f"a mask has the size {segmentation['size']}, not {[height, width]}")
        check_image_size(width, height)
        counts = segmentation["counts"]
        counts = _decode_counts(counts) if isinstance(counts, str) else counts
        if sum(counts) != height * width:
            raise ValueError(f"a mask's runs cover {sum(counts)} of {height * width} pixels")
        is_inside = np.repeat(np.arange(len(counts)) % 2 == 1, counts)
        return Region.from_mask(is_inside.reshape(width, height).T)
    if segmentation and any(segmentation):
        outlines = segmentation if isinstance(segmentation[0], list) else [segmentation]
        shapes = [Shape("polygon", [np.array(xy, float).reshape(-1, 2)]) for xy in outlines]
        return rasterize_shapes(shapes, height, width)
    x, y, box_width, box_height = map(float, item["bbox"])
    corners = np.array([(0, 0), (1, 0), (1, 1), (0, 1)]) * (box_width, box_height)
    corners += x, y
    return replace(rasterize_shapes([Shape("polygon", [corners])], height, width), is_box=True)


def _decode_counts(text: str) -> list[int]:
    """Decode compressed run lengths.

    Each is a signed integer in groups of five bits, least significant first, with a sixth bit that
    announces another group. From the fourth on, it is relative to the second before it.
    """
    counts: list[int] = []
    value = bit_count = 0
    for code in (ord(character) - ord("0") for character in text):
        value += code % 32 << bit_count
        bit_count += 5
        if code < 32:
            value -= (code >= 16) << bit_count
            counts.append(value + (counts[-2] if len(counts) > 2 else 0))
            value = bit_count = 0
    return counts
