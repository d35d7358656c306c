"""The completed batches of a prediction run, from which an interrupted run resumes.

A journal is a file with one line for each batch: a key of the model, a hash of the batch's files,
and the batch's arrays in base64. It is deleted when the run completes.
"""

import hashlib
import json
import os
import secrets
import time
from base64 import b64decode, b64encode
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import platformdirs

from dsc.fingerprints import compute_fingerprint
from dsc.storage.concurrent_requests import map_requests
from dsc.storage.files import get_version
from dsc.storage.urls import is_url
from dsc.types import Array

RETENTION_SECONDS = 7 * 24 * 3600


def hash_file_versions(paths: Sequence[str | os.PathLike[str]]) -> str:
    """Hash `paths` and their files' versions. A file without a version never matches again."""
    files = list(dict.fromkeys(os.fspath(path) for path in paths))  # tiles share a file
    map_files = map_requests if any(map(is_url, files)) else map
    versions = [version or secrets.token_hex() for version in map_files(get_version, files)]
    return hashlib.sha256(ascii([*paths, *versions]).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Journal:
    file: Path
    key: str  # fingerprint of everything that affects a prediction, except the image

    @classmethod
    def for_run(cls, key: str, sources: Sequence[str], output_path: str | None) -> Journal:
        """Create the journal next to a local output, or otherwise in the user's cache.

        The output directory outlasts a container, whose cache directory may not.
        """
        if output_path and not is_url(output_path):
            return cls(
                Path(output_path).with_name(
                    f".dsc-{compute_fingerprint(Path(output_path).name)}.journal"
                ),
                key,
            )
        return cls(
            _get_journal_directory() / f"{compute_fingerprint(key, sources, output_path)}.journal",
            key,
        )

    def replay_batches(
        self, batches: Iterable[Sequence[str]], truncate: bool = False
    ) -> Iterator[tuple[Sequence[str], dict[str, Array]]]:
        """Yield the leading `batches` whose files are unchanged, each with its named arrays.

        With `truncate`, drop the remaining lines, so that `append_batch` continues from there.
        """
        try:
            file = self.file.open("r+b" if truncate else "rb")
        except OSError:
            return
        with file:
            end = 0
            for line, batch in zip(file if _is_recent(self.file) else (), batches, strict=False):
                prefix = f"{self.key} {hash_file_versions(batch)} ".encode()
                try:
                    columns = json.loads(line[len(prefix) :])
                except ValueError:  # a truncated line, from a killed run
                    break
                if not (line.startswith(prefix) and line.endswith(b"\n")):
                    break
                end += len(line)
                yield batch, {name: _decode_array(*column) for name, column in columns.items()}
            if truncate:
                file.truncate(end)

    def append_batch(self, batch_hash: str, arrays: Mapping[str, Array]) -> None:
        """Record a batch. Raise OSError if the journal cannot be written."""
        columns = {name: _encode_array(array) for name, array in arrays.items()}
        if self.file.parent == _get_journal_directory():
            _get_journal_directory().mkdir(0o700, parents=True, exist_ok=True)
        with self.file.open("ab") as file:
            file.write(f"{self.key} {batch_hash} {json.dumps(columns)}\n".encode())

    def remove_file(self) -> None:
        """Delete this journal, and the expired journals in the user's cache."""
        with suppress(OSError):
            self.file.unlink(missing_ok=True)
            for journal_path in _get_journal_directory().glob("*.journal"):
                if not _is_recent(journal_path):
                    journal_path.unlink()


def _encode_array(array: Array) -> tuple[str, tuple[int, ...], str]:
    return array.dtype.str, array.shape, b64encode(array.tobytes()).decode()


def _decode_array(dtype: str, shape: list[int], data: str) -> Array:
    return np.frombuffer(b64decode(data), dtype).reshape(shape)


def _get_journal_directory() -> Path:
    return platformdirs.user_cache_path("dsc") / "journals"


def _is_recent(file: Path) -> bool:
    return time.time() - file.stat().st_mtime < RETENTION_SECONDS
