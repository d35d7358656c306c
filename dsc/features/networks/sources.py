"""Where the weights of a pretrained network come from.

A source is a local directory, or a Hugging Face repository with an optional `@revision`. A model
file supplies only a digest: the source is either pinned here, or one that the user has named on
this machine.
"""

import hashlib
import os
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import platformdirs
lazy from huggingface_hub import snapshot_download

from dsc.errors import InputError


class PinnedNetwork(NamedTuple):
    revision: str
    digest: str  # the SHA-256 of model.safetensors


MOBILENET = "timm/mobilenetv4_conv_small.e2400_r224_in1k"
DINOV2 = "facebook/dinov2-small"
PINNED_NETWORKS = {
    MOBILENET: PinnedNetwork(
        "331fb803779522b685cf942e15f914fb6741c1eb",
        "7a7102ec18f62bbfb555b6fe829bbb5af749516b84174926c29ffdfdfc03aec4",
    ),
    DINOV2: PinnedNetwork(
        "ed25f3a31f01632728cabb09d1542f84ab7b0056",
        "ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1",
    ),
}
_CHECKPOINT_FILES = ["config.json", "preprocessor_config.json", "model.safetensors"]
SOURCE_VARIABLES = "DSC_NETWORK", "DSC_DINOV2"
NO_NETWORK = "none"  # in the setting `model`, where a network is optional
DIGEST_PREFIX = "sha256:"  # in the setting `model`, for a network whose source is unknown


class Checkpoint(NamedTuple):
    """A network's files on this machine."""

    directory: Path
    digest: str
    source: str  # with its commit, unless it is a directory or a pinned network


def require_modules(*names: str) -> None:
    """Raise `InputError` unless the modules `names` are installed."""
    if missing := [name for name in names if not find_spec(name)]:
        raise InputError(
            f"A pretrained network needs {missing[0]}, from the extra `pretrained`. In dsc's "
            'checkout, run: pip install ".[pretrained]"'
        )


def normalize_source(source: str) -> str:
    """Make a directory absolute. No relative directory can shadow a pinned network."""
    is_directory = source not in PINNED_NETWORKS and os.path.isdir(source)
    return os.path.abspath(source) if is_directory else source


def fetch_checkpoint(source: str) -> Checkpoint:
    """Locate or download the weights and the configuration of a normalized `source`."""
    require_modules("huggingface_hub")
    directory, pinned = Path(source), PINNED_NETWORKS.get(source)
    try:
        if not directory.is_absolute():
            repository, _, revision = source.partition("@")
            revision = pinned.revision if pinned else revision or "main"
            directory = Path(
                snapshot_download(
                    repository, revision=revision, allow_patterns=_CHECKPOINT_FILES, max_workers=1
                )
            )
        with open(directory / "model.safetensors", "rb") as weights:
            digest = hashlib.file_digest(weights, "sha256").hexdigest()
    except (OSError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"Cannot get model.safetensors of {source}: {cause}") from error
    if pinned and digest != pinned.digest:
        raise InputError(
            f"The weights of {source} have the SHA-256 {digest}, not the pinned {pinned.digest}. "
            f"Delete {directory} to download them again."
        )
    if not pinned and not os.path.isabs(source):
        source = f"{repository}@{directory.name}"  # a snapshot is named after its commit
    return Checkpoint(directory, digest, source)


def record_source(digest: str, source: str) -> None:
    """Record in the user's cache that the user named `source`, whose weights have `digest`."""
    path = get_cache_path(digest)
    with suppress(OSError):  # with a read-only cache, SOURCE_VARIABLES still work
        if _read_record(digest) != source:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(os.fsencode(source))


def find_source(digest: str) -> str | None:
    """Return the source to load the weights with `digest` from, or None if none is known."""
    for variable in SOURCE_VARIABLES:
        if source := os.environ.get(variable):
            return normalize_source(source)
    if (source := _read_record(digest)) and (not os.path.isabs(source) or os.path.isdir(source)):
        return source
    pins = PINNED_NETWORKS.items()
    return next((name for name, pinned in pins if pinned.digest[:16] == digest[:16]), None)


def make_unknown_source_error(name: str) -> InputError:
    return InputError(
        f"The model uses the network {name!r}, and dsc opens no location that a model file names. "
        f"Set the environment variable {SOURCE_VARIABLES[0]} to that network's directory or "
        "Hugging Face repository."
    )


def get_cache_path(digest: str, suffix: str = "") -> Path:
    """Return the path of a cached file about the weights with `digest`."""
    # `digest` comes from a model file. Hex encoding keeps any value a plain file name.
    name = digest[:16].encode().hex() + suffix
    return platformdirs.user_cache_path("dsc") / "networks" / name


def _read_record(digest: str) -> str | None:
    with suppress(OSError):
        return os.fsdecode(get_cache_path(digest).read_bytes())
    return None
