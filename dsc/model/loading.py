"""Loading a saved model of any kind."""

import os
from contextlib import suppress
from typing import Any

from dsc.errors import InputError
from dsc.model.file import read_current_group_name, read_model, resolve_model_url
from dsc.model.migrations import migrate_record
from dsc.model.model import ANOMALY_KIND, Model, reject_invalid_model
from dsc.storage import zarr_io
from dsc.types import Array
lazy from dsc.model.anomaly import AnomalyModel


def load_model(url: str | os.PathLike[str]) -> Model | AnomalyModel:
    return deserialize_model(url, *read_model(os.fspath(url)))


def deserialize_model(
    url: str | os.PathLike[str], arrays: dict[str, Array], record: dict[str, Any]
) -> Model | AnomalyModel:
    """Build and validate the model that `read_model(url)` returned."""
    if record.get("kind") != ANOMALY_KIND:
        return Model.from_contents(url, arrays, record)
    with reject_invalid_model(url, arrays):
        return AnomalyModel.from_record(arrays, migrate_record(record))


def is_anomaly_model(model: Any) -> bool:
    """Return whether a model, a fitted estimator or a saved model's path is an anomaly detector."""
    if not isinstance(model, str | os.PathLike):
        return getattr(getattr(model, "model_", model), "kind", None) == ANOMALY_KIND
    with suppress(InputError, zarr_io.CorruptBlockError):  # loading the model reports these
        url = resolve_model_url(os.fspath(model))
        if group_name := read_current_group_name(url):
            record = zarr_io.read_record(zarr_io.join_key(url, group_name))
            return (record or {}).get("kind") == ANOMALY_KIND
    return False
