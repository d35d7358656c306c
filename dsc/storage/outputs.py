"""Atomic writes of output files, and detection of later modifications to them."""

import errno
import glob
import hashlib
import io
import os
import stat
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any, cast

import platformdirs
lazy import psutil

from dsc.errors import InputError
from dsc.storage.files import open_seekable_file
from dsc.storage.retries import UnreadableFileError, call_with_retries
from dsc.storage.urls import describe_error, get_filesystem, is_url, make_absolute_path, redact_url

_MAX_STEM_LENGTH = 50  # characters in a temporary name; file systems limit name length
_BUCKET_SCHEMES = ("s3://", "s3a://", "gs://", "gcs://")


def check_output_location(url: str) -> None:
    """Raise InputError if nothing can be created at `url`, an absolute path or a URL."""
    if url.startswith(_BUCKET_SCHEMES):
        fs, path = get_filesystem(url)
        bucket = path.partition("/")[0]
        try:
            with suppress(PermissionError):  # access may be limited to a key prefix
                call_with_retries(url, lambda: fs.info(bucket))
        except FileNotFoundError:
            raise InputError(
                f"Cannot write {redact_url(url)}: the bucket does not exist."
            ) from None
    elif not is_url(url):
        location = Path(url).parent if os.path.isfile(url) else Path(url)
        ancestor = next(filter(os.path.lexists, (location, *location.parents)), location.anchor)
        if not (os.path.isdir(ancestor) and os.access(ancestor, os.W_OK)):
            raise InputError(
                f"Cannot write {url}: {ancestor} is not a folder that you may write to."
            )


def save_bytes(path: str | os.PathLike[str], data: bytes, producer: str = "") -> None:
    """Write `data` to `path` atomically. See `open_atomic_output` for `producer`."""
    with open_atomic_output(path, producer) as file:
        file.write(data)


@contextmanager
def open_atomic_output(
    path: str | os.PathLike[str], producer: str = "", is_durable: bool = False
) -> Iterator[IO[bytes]]:
    """Open a temporary file that atomically replaces `path` if the block succeeds.

    The file's digest and `producer`, which identifies the command and option that wrote it, are
    recorded for `is_unmodified_output`. A local temporary file is `NAME.dsc-PID-THREAD.partial` in
    the same directory, and has the permissions of the file that it replaces. With `is_durable`,
    its content is synchronized to the disk first.
    """
    path = make_absolute_path(path)
    if is_url(path):
        check_output_location(path)
    with ExitStack() as stack:
        with _translate_write_errors(path):
            if is_url(path):
                temporary_path = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "draft"
            else:
                temporary_path = _prepare_temporary_path(target := Path(os.path.realpath(path)))
                stack.callback(temporary_path.unlink, missing_ok=True)
            file = stack.enter_context(io.BufferedWriter(_TemporaryOutput(temporary_path, path)))
            if not is_url(path):
                _copy_permissions(target, file.fileno())  # before any data is written
        yield file
        with _translate_write_errors(path):
            if is_durable:
                file.flush()
                os.fsync(file.fileno())
            file.close()
            digest = _hash_file(str(temporary_path))
            if is_url(path):  # an upload to an object store is atomic
                fs, fs_path = get_filesystem(path)
                fs.put_file(str(temporary_path), fs_path)
            else:
                temporary_path.replace(target)
    with suppress(OSError):  # without the record, the file only counts as modified
        record_path = _get_record_path(path)
        record_path.parent.mkdir(parents=True, exist_ok=True)
        record_path.write_bytes(digest + producer.encode())


def is_unmodified_output(path: str | os.PathLike[str], producer: str = "") -> bool:
    """Return whether `producer` wrote the file at `path`, and its content is unchanged.

    A record without a producer, as dsc 0.2 wrote them, matches every producer.
    """
    path = make_absolute_path(path)
    try:
        record, digest = _get_record_path(path).read_bytes(), _hash_file(path)
    except OSError, UnreadableFileError:
        return False
    return record in (digest, digest + producer.encode())


def _copy_permissions(source: Path, descriptor: int) -> None:
    """Give an open file the group, owner and mode of `source`, if `source` exists."""
    if os.name != "posix" or not source.exists():
        return
    file_stat = source.stat()
    with suppress(OSError):  # needs membership of the group, and root for another owner
        os.fchown(descriptor, -1, file_stat.st_gid)
        os.fchown(descriptor, file_stat.st_uid, -1)
    with suppress(OSError):  # FAT and some network file systems have no modes
        os.fchmod(descriptor, stat.S_IMODE(file_stat.st_mode))


class _TemporaryOutput(io.FileIO):
    """A temporary file whose write errors name `output_path`."""

    def __init__(self, temporary_path: Path, output_path: str) -> None:
        super().__init__(temporary_path, "w")
        self._output_path = output_path

    def write(self, data: Any) -> int:
        with _translate_write_errors(self._output_path):
            return super().write(data)


def _prepare_temporary_path(target: Path) -> Path:
    """Return a temporary path next to `target`, and delete those left by killed processes."""
    if target.exists() and not target.is_file():
        raise FileExistsError(errno.EEXIST, "not a regular file")
    target.parent.mkdir(parents=True, exist_ok=True)
    stem = target.name[:_MAX_STEM_LENGTH]
    for candidate in target.parent.glob(f"{glob.escape(stem)}.dsc-*.partial"):
        pid = candidate.suffixes[-2].removeprefix(".dsc-").partition("-")[0]
        if pid.isdecimal() and not psutil.pid_exists(int(pid)):
            with suppress(OSError):
                candidate.unlink()
    return target.with_name(f"{stem}.dsc-{os.getpid()}-{threading.get_native_id()}.partial")


@contextmanager
def _translate_write_errors(path: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # each fsspec back end has exceptions of its own
        raise InputError(f"Cannot write {redact_url(path)}: {describe_error(error)}.") from None


def _hash_file(path: str) -> bytes:
    with open_seekable_file(path, sys.maxsize) as file:
        return hashlib.file_digest(cast(Any, file), "sha256").digest()


def _get_record_path(path: str) -> Path:
    location = redact_url(path if is_url(path) else os.path.realpath(path))
    name = hashlib.sha256(location.encode()).hexdigest()
    return platformdirs.user_cache_path("dsc") / "written" / name
