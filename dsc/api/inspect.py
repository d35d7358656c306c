"""Content summaries and integrity checks of stores and models."""

from typing import Any

from dsc.cache.namespace import Block, CacheNamespace
from dsc.cache.store import Store
from dsc.errors import InputError
from dsc.model.file import read_model, resolve_model_url
from dsc.model.loading import deserialize_model
from dsc.model.model import Model
from dsc.runtime.threads import map_on_threads
from dsc.storage import zarr_io
from dsc.storage.format_marker import read_marker
from dsc.storage.urls import redact_url


def inspect_path(url: str) -> dict[str, Any]:
    """Summarize the store or model at `url`, reading every chunk to verify its checksum."""
    url = resolve_model_url(url)
    marker = read_marker(url)
    if marker.get("kind") not in ("model", "store"):
        raise InputError(f"{redact_url(url)} is neither a model nor a store that dsc wrote.")
    summary = (
        _summarize_model(url) if marker["kind"] == "model" else _summarize_store(Store.open(url))
    )
    return {"kind": marker["kind"], "path": redact_url(url), "format": marker["format"], **summary}


def _summarize_model(url: str) -> dict[str, Any]:
    arrays, metadata = read_model(url)
    model = deserialize_model(url, arrays, metadata)
    spec = model.extractor.spec if isinstance(model, Model) else model.spec
    return {
        "whole": True,
        "bytes": metadata["bytes"],
        "version": metadata.get("version"),
        "method": model.method,
        "settings": model.settings,
        "classes": model.classes,
        **(
            {"features": model.extractor.spec.length}
            if isinstance(model, Model)
            else model.describe()
        ),
        **spec.normalizer.summary(),
        **model.summary,
    }


def _summarize_store(store: Store) -> dict[str, Any]:
    contents = [
        {"kind": kind, **_summarize_namespace(namespace)}
        for kind, namespace in store.iter_namespaces()
    ]
    return {
        "whole": not any(entry["damaged"] or entry["unfinished"] for entry in contents),
        "bytes": sum(entry["bytes"] for entry in contents),
        "contents": [entry for entry in contents if entry["blocks"] or entry["unfinished"]],
    }


def _summarize_namespace(namespace: CacheNamespace) -> dict[str, Any]:
    blocks = namespace.list_blocks()
    return {
        "fingerprint": namespace.url.rpartition("/")[2],
        "made_by": blocks[0].record.get("made_by", "") if blocks else "",
        "images": len({key for block in blocks for key in block.record["keys"]}),
        "bytes": sum(block.record["bytes"] for block in blocks),
        "blocks": len(blocks),
        "damaged": sum(map_on_threads(_is_block_corrupt, blocks)),
        "unfinished": len(namespace.list_block_urls()) - len(blocks),
    }


def _is_block_corrupt(block: Block) -> bool:
    try:
        block.read()
    except zarr_io.CorruptBlockError:
        return True
    return False
