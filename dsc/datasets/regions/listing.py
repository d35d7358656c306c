"""The manifest of `--regions`, which has a row for each labelled region."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from dsc import limits
from dsc.datasets.directories.walk import is_image
from dsc.datasets.listing import locate_source
from dsc.datasets.manifest import LabelRecord, Manifest
from dsc.datasets.region import BACKGROUND, Region, resolve_overlaps
from dsc.datasets.regions import masks
from dsc.datasets.regions.annotations import Annotation, Scene, read_json, translate_read_errors
from dsc.datasets.regions.coco import is_coco, read_coco_annotations
from dsc.datasets.regions.layers import Layer, parse_geojson, read_ogr_layer
from dsc.datasets.regions.pairing import (
    LAYER_SUFFIXES,
    create_unlabelled_manifest,
    get_relative_names,
    list_region_files,
    list_scenes,
    pair_files,
)
from dsc.datasets.sources import (
    SkippedImage,
    check_skipped,
    convert_to_sources,
    format_source_name,
)
from dsc.datasets.tables.options import INFERRED, InputOptions
from dsc.datasets.tables.resolver import ImagePathResolver
from dsc.errors import InputError
from dsc.imaging.gdal import is_gdal_raster
from dsc.imaging.georeferencing import read_georeference
from dsc.imaging.tiles.grid import read_image_extent
from dsc.imaging.tiles.windows import ImageExtent
from dsc.storage.concurrent_requests import map_requests
from dsc.storage.urls import (
    format_count,
    format_truncated_list,
    get_parent_path,
    get_suffix,
    redact_url,
)

MAX_REGIONS = 1_000_000

type AnnotationsByScene = dict[str, list[Annotation]]  # a scene without a file of regions is absent


def list_regions(
    images: Any,
    regions: Any,
    unmarked: str | None = None,
    options: InputOptions = INFERRED,
    is_test: bool = False,
) -> Manifest:
    """List the labelled regions of `images`. The regions of one image are disjoint.

    Parameters
    ----------
    images : path, or sequence of paths or arrays
    regions : path, or sequence of paths or arrays
        A mask, a COCO file, a vector layer, or a directory with a mask or a layer for each image.
        A sequence has the mask of each image.
    unmarked : {"background", "unlabelled"}, optional
        What the area outside every region is. It is required unless the labels leave no doubt.
    options : InputOptions
    is_test : bool, default=False
        Whether the regions test a saved model, for which one class is enough.
    """
    is_path = isinstance(regions, str | os.PathLike)
    location, is_directory = locate_source(os.fspath(regions)) if is_path else ("", False)
    if isinstance(images, str | os.PathLike):
        manifest, names = list_scenes(os.fspath(images), location, options, is_test)
    else:
        manifest = create_unlabelled_manifest(convert_to_sources(images))
        names = get_relative_names(manifest.paths)
    image_count = len(names)
    reader = _AnnotationReader(manifest.paths, names, options)
    if not is_path:
        annotations = reader.read_masks(convert_to_sources(regions))
    elif is_directory and not _is_zipped_shapefile(location):
        annotations = reader.read_directory(location)
    else:
        annotations = reader.read_file(location)
    rows = _build_rows(reader, annotations, unmarked)
    manifest = manifest.select_images([index for index, _ in rows])
    records = [
        LabelRecord.from_label(annotation.label, record.group or annotation.group)
        for record, (_, annotation) in zip(manifest.records, rows, strict=True)
    ]
    classes = sorted({record.suggested for record in records})
    summary = (
        f"{format_count(len(rows), 'region')} of {format_count(len(classes), 'class')} "
        f"({format_truncated_list(classes, 8)})"
    )
    if not (1 if is_test else 2) <= len(classes) <= limits.MAX_CLASSES:
        raise InputError(
            f"--regions has {summary}, and from 2 to {limits.MAX_CLASSES:,} classes are needed. "
            "Check --label-column and --unmarked."
        )
    used_count = len({index for index, _ in rows})
    remark = f"Found {summary} in {used_count:,} of {format_count(image_count, 'image')}."
    regions = [annotation.region for _, annotation in rows]
    return replace(manifest, records=records, regions=regions).add_messages(
        reader.warnings, [*reader.info_messages, remark]
    )


def _is_zipped_shapefile(path: str) -> bool:
    return get_suffix(path) == ".zip" and ".shp" in map(get_suffix, list_region_files(path))


class _AnnotationReader:
    """Reads the regions of the images `sources`, which have the relative `names`."""

    def __init__(self, sources: list[Any], names: list[str], options: InputOptions) -> None:
        self._sources, self._names, self._options = sources, names, options
        self.scenes: dict[int, Scene] = {}  # by index, without the unreadable images
        skipped = []
        for index, extent in enumerate(map_requests(read_image_extent, sources)):
            name = format_source_name(sources[index], index)
            if isinstance(extent, ImageExtent):
                self.scenes[index] = Scene(sources[index], name, extent)
            else:
                skipped.append(SkippedImage(name, str(extent)))
        check_skipped(skipped, len(sources))
        self.warnings = [f"Skipped {path}: {reason}." for path, reason in skipped]
        self.info_messages: list[str] = []
        self.is_file_per_image = False

    def read_file(self, path: str) -> AnnotationsByScene:
        name, suffix = redact_url(path), get_suffix(path)
        with translate_read_errors(path):
            if is_image(path) or (suffix not in LAYER_SUFFIXES and is_gdal_raster(path)):
                return self.read_masks([path])
            if suffix not in (".json", ".geojson"):
                return self._read_shared_layer(read_ogr_layer(path, self._options))
            if is_coco(document := read_json(path, self._options)):
                return self._read_coco(path, document)
            return self._read_shared_layer(parse_geojson(name, document, self._options))

    def read_directory(self, directory: str) -> AnnotationsByScene:
        if not all(isinstance(source, str) for source in self._sources):
            raise InputError("Arrays have no names to pair with files. Give a mask for each.")
        self.is_file_per_image = True
        files = list_region_files(directory)
        pairs = pair_files(self._sources, self._names, files)
        if not any(pairs):
            raise InputError(
                f"{redact_url(directory)} has no mask or layer with the relative path and the stem "
                f"of an image, such as {self._names[0]!r}. It has "
                f"{format_truncated_list(list(files)) or 'none at all'}."
            )
        if unused := sorted(set(files.values()).difference(pairs, self._sources)):
            count = format_count(len(unused), "file")
            self.warnings.append(
                f"Ignored {count} of --regions without an image: {format_truncated_list(unused)}."
            )
        if get_suffix(next(iter(files))) not in LAYER_SUFFIXES:
            return self.read_masks(pairs)
        annotations: AnnotationsByScene = {}
        for index, scene in self.scenes.items():
            if path := pairs[index]:
                with translate_read_errors(path):
                    annotations |= self._rasterize_layer(self._read_layer(path), [scene])
                    annotations.setdefault(scene.name, [])
        return annotations

    def read_masks(self, sources: Sequence[Any]) -> AnnotationsByScene:
        if len(sources) != len(self._sources):
            raise InputError(
                f"--regions has {format_count(len(sources), 'mask')} for "
                f"{format_count(len(self._sources), 'image')}: "
                f"{format_truncated_list(self._names)}. Give a directory of masks, or select or "
                "join the images with --pattern."
            )
        runs_by_index, max_run_count = {}, masks.MAX_RUNS
        for index, scene in self.scenes.items():
            if (source := sources[index]) is not None:
                with translate_read_errors(f"the mask {format_source_name(source, index)}"):
                    runs_by_index[index] = masks.read_mask(source, scene, max_run_count)
                max_run_count -= len(runs_by_index[index].runs)
        if masks.is_antialiased(list(runs_by_index.values())):
            runs_by_index = {i: masks.threshold_mask(mask) for i, mask in runs_by_index.items()}
            self.info_messages.append("The masks are anti-aliased: values from 128 count as 255.")
        annotations, max_region_count = {}, MAX_REGIONS
        for index, mask in runs_by_index.items():
            _, name, extent = self.scenes[index]
            annotations[name] = masks.split_mask(mask, extent.width, self._options.missing_label)
            if (max_region_count := max_region_count - len(annotations[name])) < 0:
                raise InputError(
                    f"The masks have over {MAX_REGIONS:,} regions, which is the limit."
                )
        return annotations

    def _read_layer(self, path: str) -> Layer:
        if get_suffix(path) in (".json", ".geojson"):
            return parse_geojson(redact_url(path), read_json(path, self._options), self._options)
        return read_ogr_layer(path, self._options)

    def _read_shared_layer(self, layer: Layer) -> AnnotationsByScene:
        scenes = list(self.scenes.values())
        if len(scenes) > 1 and not all(map(layer.is_georeferenced_on, scenes)):
            raise InputError(
                f"{layer.name} is in the pixels of one image, but there are {len(scenes):,}: "
                f"{format_truncated_list(self._names)}. Give that image, or give --regions a "
                "directory with a file named after each image."
            )
        footprints = [read_georeference(s.source) for s in scenes if s.extent.depth == 1]
        if len(set(footprints)) < len(footprints) and not self._options.pattern:
            raise InputError(
                f"Several single-band images cover the same area, among "
                f"{format_truncated_list(self._names, 8)}. Join the bands of a scene with an "
                "option such as --pattern 'scene_{channel}.tif'. If they are separate scenes, "
                "select them with a --pattern that has no {channel}."
            )
        return self._rasterize_layer(layer, scenes)

    def _rasterize_layer(self, layer: Layer, scenes: list[Scene]) -> AnnotationsByScene:
        features = {scene.name: layer.rasterize_features(scene) for scene in scenes}
        scene_counts = Counter(index for each in features.values() for index in each)
        if len(layer) and not scene_counts:
            raise InputError(layer.describe_mismatch(scenes[0]))
        if missing_count := len(layer) - len(scene_counts):
            count = format_count(missing_count, "shape")
            self.warnings.append(
                f"Left out {count} of {layer.name}: outside the images, or smaller than a pixel."
            )
        # A shape on several images is one group, so that it is never on both sides of a split.
        return {
            name: [
                annotation._replace(group=annotation.group or f"shape {index + 1}")
                if scene_counts[index] > 1
                else annotation
                for index, annotation in each.items()
            ]
            for name, each in features.items()
            if each
        }

    def _read_coco(self, path: str, document: Any) -> AnnotationsByScene:
        name = redact_url(path)
        scenes = {str(scene.source): scene for scene in self.scenes.values()}
        files = {self._names[index]: str(scene.source) for index, scene in self.scenes.items()}
        directory = get_parent_path(next(iter(scenes)))
        file_names = [image["file_name"] for image in document["images"]]
        resolver = ImagePathResolver(name, directory, directory, True, files)
        resolve_name = resolver.create_search_mapping(file_names, None)
        matches = {file_name: scenes.get(resolve_name(file_name)) for file_name in file_names}
        missing = [file_name for file_name, scene in matches.items() if scene is None]
        message = (
            f"{len(missing):,} of the {len(matches):,} images of {name} are not among the images: "
            f"{format_truncated_list(missing)}."
        )
        if len(missing) == len(matches):
            raise InputError(message)
        self.warnings += [message] * bool(missing)
        return read_coco_annotations(name, document, matches, self._options)


def _build_rows(
    reader: _AnnotationReader, annotations: AnnotationsByScene, unmarked: str | None
) -> list[tuple[int, Annotation]]:
    """Return the image index and the annotation of each labelled region, without overlaps."""
    # An image that has no defect often has no mask either.
    is_absent_background = unmarked == "background" and reader.is_file_per_image
    if absent := [scene.name for scene in reader.scenes.values() if scene.name not in annotations]:
        action = "Taking as background" if is_absent_background else "Left out"
        reader.warnings.append(
            f"{action} {format_count(len(absent), 'image')} that --regions does not cover: "
            f"{format_truncated_list(absent)}."
        )
    rows, unmarked_rows, image_area = [], [], 0
    for index, (_, name, (width, height, *_)) in reader.scenes.items():
        if name in annotations or is_absent_background:
            items = [Annotation(Region.from_shape(height, width), BACKGROUND)]
            items += annotations.get(name, ())
            regions = resolve_overlaps([item.region for item in items], width)
            first, *others = (
                item._replace(region=region) for item, region in zip(items, regions, strict=True)
            )
            rows += [(index, item) for item in others]
            unmarked_rows += [(index, first)] * bool(len(first.region.runs))
            image_area += width * height
    if empty_count := sum(not len(item.region.runs) for _, item in rows):
        count = format_count(empty_count, "region")
        reader.warnings.append(f"Left out {count} outside the image, or hidden by smaller ones.")
    if unlabelled_count := sum(not item.label for _, item in rows):
        reader.info_messages.append(
            f"Left out {format_count(unlabelled_count, 'unlabelled region')}."
        )
    rows = [(index, item) for index, item in rows if item.label and len(item.region.runs)]
    labels = sorted({item.label for _, item in rows})
    if unmarked is None and unmarked_rows and labels:
        unmarked_area = sum(item.region.pixel_count for _, item in unmarked_rows)
        unmarked = _infer_unmarked(labels, unmarked_area / image_area)
        reader.info_messages.append(f"The area outside the regions is {unmarked} (--unmarked).")
    return sorted(rows + unmarked_rows * (unmarked == "background"), key=lambda row: row[0])


def _infer_unmarked(labels: list[str], unmarked_fraction: float) -> str:
    if BACKGROUND in map(str.casefold, labels):
        return "unlabelled"
    if len(labels) == 1:
        return "background"
    raise InputError(
        f"{unmarked_fraction:.1%} of the images' area is outside the regions of "
        f"{format_truncated_list(labels, 8)}. Add --unmarked background if it holds none of these "
        "classes, or --unmarked unlabelled if the regions are only examples."
    )
