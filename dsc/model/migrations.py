"""Upgrade the JSON record of a saved model to the current format, before it is deserialized.

No other module knows an earlier format. Arrays are referenced by name from the record, so they
need no migration.
"""

from collections.abc import Callable, Mapping
from typing import Any

from dsc.storage.format_marker import FORMAT_VERSIONS

type Record = dict[str, Any]

MODEL_FORMAT = FORMAT_VERSIONS["model"]

# Format 2 to format 3. None drops the field.
_MODEL_FIELD_RENAMES = {
    "sharpness": "inverse_temperature",
    "head": "scorer",
    "trained_on": "training_hashes",
    "familiarity": "ood_detector",
    "pictures": "near_duplicate_index",
}
_COMPONENT_FIELD_RENAMES: dict[str, dict[str, str | None]] = {
    "Sift": {"blur": "blur_fraction", "side": "min_image_size"},
    "Contours": {"blur": "blur_sigma", "side": "min_image_size"},
    "Colour": {"spread": "std_weight", "side": "min_image_size"},
    "Band": {"plane": "plane_index"},
    "BandLevels": {"planes": "band_count"},
    "GradientHistograms": {"blur": "blur_sigma", "pooling": "pooling_sigma"},
    "Curvatures": {"blur": "blur_sigma", "pooling": "pooling_sigma"},
    "ResidualChannel": {
        "components": "component_count",
        "position": "position_weight",
        "integers": "quantize_axes",
    },
    "TurnedChannel": {
        "components": "component_count",
        "position": "position_weight",
        "integers": "quantize_axes",
    },
    "FeaturePlan": {"whole": "global_descriptors", "scale": "normalizer"},
    "Extractor": {"plan": "spec", "learned": "fitted_channels"},
    "Familiarity": {
        "usual": "median_score",
        "knows_empty": "allows_empty_images",
        "softening": "temperature_slope",
        "sharpening": "inverse_temperature",
    },
    "Scale": {"class_deviations": "class_stds", "middles": "medians"},
    "Landmarks": {"paths": None, "keys": None},
}


def migrate_record(record: Record) -> Record:
    """Return `record` in the format `MODEL_FORMAT`, applying each migration in sequence."""
    # Records of formats 1 and 2 do not state their format; only the latter has `trained_on`.
    source_format = record.get("format", 2 if "trained_on" in record else 1)
    for migrate in (_migrate_format_1, _migrate_format_2)[source_format - 1 :]:
        record = migrate(record)
    return record | {"format": MODEL_FORMAT}


def _migrate_format_1(record: Record) -> Record:
    """Add the optional components, and wrap the single global descriptor in a list."""

    def migrate_fields(type_name: str, fields: Record) -> Record:
        if type_name != "FeaturePlan":
            return fields
        return fields | {"whole": [fields["whole"]] if fields["whole"] else [], "scale": None}

    optional_components = dict.fromkeys(("trained_on", "familiarity", "pictures"))
    return _map_components(record, migrate_fields) | optional_components


def _migrate_format_2(record: Record) -> Record:
    """Rename fields, and make explicit that a null `scale` means the decoding of format 1."""

    def migrate_fields(type_name: str, fields: Record) -> Record:
        if type_name == "FeaturePlan" and fields["scale"] is None:
            fields = fields | {"scale": {"type": "Format1Scale", "fields": {}}}
        if type_name == "PixelScale":  # it was trained on the stored values of the first series
            fields = fields | {"apply_metadata": False}
        return _rename_keys(fields, _COMPONENT_FIELD_RENAMES.get(type_name, {}))

    return _rename_keys(_map_components(record, migrate_fields), _MODEL_FIELD_RENAMES)


def _map_components(node: Any, migrate_fields: Callable[[str, Record], Record]) -> Any:
    """Apply `migrate_fields(type_name, fields)` to each built-in component in a JSON tree."""
    if isinstance(node, list):
        return [_map_components(child, migrate_fields) for child in node]
    if not isinstance(node, dict):
        return node
    node = {key: _map_components(child, migrate_fields) for key, child in node.items()}
    if node.keys() >= {"type", "fields"} and "part" not in node:  # `part` names a plug-in
        node["fields"] = migrate_fields(node["type"], node["fields"])
    return node


def _rename_keys(fields: Record, renames: Mapping[str, str | None]) -> Record:
    return {name: value for key, value in fields.items() if (name := renames.get(key, key))}
