"""One decoder for each image format, and the table that selects among them."""

import re
import struct
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from io import BytesIO
from types import ModuleType
from typing import Any, Protocol

import numpy as np
from PIL import Image
lazy import cv2
lazy import imagecodecs

from dsc import limits
from dsc.imaging.conversion import (
    apply_orientation,
    compute_reduced_size,
    convert_to_uint8_array,
    get_exif_orientation,
)
from dsc.imaging.formats import SIGNATURES
from dsc.imaging.raster import Raster, check_image_size
from dsc.imaging.stream_repair import append_jpeg_end_marker, remove_png_metadata
from dsc.storage.retries import UnreadableFileError
from dsc.types import Array
lazy from dsc.imaging.tiff import get_tiff_size, read_tiff

_PNG_BIT_DEPTH_OFFSET, _PNG_COLOUR_TYPE_OFFSET = 24, 25
# The magic number, then width, height and maxval. The group captures the last of the three.
_PPM_HEADER = re.compile(rb"P[36](?:(?:\s|#[^\r\n]*+)++(\d++)){3}")


class ImageDecoder(Protocol):
    """Decodes one format. `apply_metadata` is described in `IntensityNormalizer`."""

    @property
    def name(self) -> str: ...

    def can_open(self, data: bytes) -> bool:
        """Return whether `data` starts with the signature of this format."""

    def open(self, data: bytes, max_size: int, apply_metadata: bool) -> Array | Raster:
        """Return an upright 8-bit image reduced to `max_size`, or an upright full-size raster."""

    def get_size(self, data: bytes, apply_metadata: bool) -> tuple[int, int]:
        """Return the upright width and height, without decoding the pixels."""


@dataclass(frozen=True)
class _SignatureMatcher:
    name: str  # a key of SIGNATURES

    def can_open(self, data: bytes) -> bool:
        return SIGNATURES[self.name].match(data) is not None


class PillowDecoder(_SignatureMatcher):
    """Decodes with the Pillow plug-in `name`. Subclasses handle what the plug-in gets wrong."""

    def open(self, data: bytes, max_size: int, apply_metadata: bool) -> Array | Raster:
        try:
            return self._decode(data, max_size, apply_metadata)
        except OSError, ValueError:
            with suppress(OSError, ValueError):
                if repaired := self._repair(data):
                    return self._decode(repaired, max_size, apply_metadata)
            raise

    def get_size(self, data: bytes, apply_metadata: bool) -> tuple[int, int]:
        try:
            image = self._read_header(data)
        except ValueError:
            image = self._read_header(self._repair(data) or data)
        # A PNG's own `getexif` would decode the pixels.
        is_transposed = get_exif_orientation(lambda: Image.Image.getexif(image)) >= 5
        return (image.height, image.width) if is_transposed else image.size

    def _read_header(self, data: bytes) -> Image.Image:
        # Image.open would try every format, and apply Pillow's process-wide pixel limit.
        return _import_plugin(self.name)(BytesIO(data))

    def _decode(self, data: bytes, max_size: int, apply_metadata: bool) -> Array | Raster:
        return convert_pillow_image(self._read_header(data), max_size)

    def _repair(self, data: bytes) -> bytes | None:
        """Return a version of `data` with the same pixels that Pillow accepts, or None."""
        return None


class JpegDecoder(PillowDecoder):
    def _decode(self, data: bytes, max_size: int, apply_metadata: bool) -> Array:
        image = self._read_header(data)
        check_image_size(*image.size, max_pixels=limits.MAX_JPEG_PIXELS)
        size = compute_reduced_size(image.size, max_size)
        image.draft(None, (2 * size[0], 2 * size[1]))  # the bicubic filter does the last halving
        return convert_to_uint8_array(image, max_size, size)

    def _repair(self, data: bytes) -> bytes | None:
        return append_jpeg_end_marker(data)


class PngDecoder(PillowDecoder):
    """Pillow keeps only the high byte of 16-bit colour, so OpenCV decodes that."""

    def _decode(self, data: bytes, max_size: int, apply_metadata: bool) -> Array | Raster:
        image = self._read_header(data)
        if data[_PNG_BIT_DEPTH_OFFSET] != 16 or data[_PNG_COLOUR_TYPE_OFFSET] == 0:
            return convert_pillow_image(image, max_size)
        check_image_size(*image.size)
        orientation = get_exif_orientation(image.getexif)
        image.load()  # detects corruption, which OpenCV may not
        image.close()
        return Raster(apply_orientation(decode_with_opencv(data), orientation))

    def _repair(self, data: bytes) -> bytes:
        return remove_png_metadata(data)


class PpmDecoder(PillowDecoder):
    """Colour with a maxval above 255 is scaled to 16 bits, as Pillow does for greyscale."""

    def _decode(self, data: bytes, max_size: int, apply_metadata: bool) -> Array | Raster:
        image, header = self._read_header(data), _PPM_HEADER.match(data)
        if not header or (maxval := int(header[1])) < 256:
            return convert_pillow_image(image, max_size)
        if not apply_metadata and (maxval < 65535 or re.search(b"P3|#", header[0])):
            return convert_pillow_image(image, max_size)
        check_image_size(*image.size)
        values = decode_with_opencv(data)
        if maxval < 65535:
            values = np.rint(values.clip(0, maxval) * np.float32(65535 / maxval)).astype(np.uint16)
        return Raster(values)


class Jpeg2000Decoder(PillowDecoder):
    """imagecodecs decodes more than 8 bits or 4 bands, which Pillow would discard."""

    def get_size(self, data: bytes, apply_metadata: bool) -> tuple[int, int]:
        return self._parse_siz_marker(data)[:2]

    def _decode(self, data: bytes, max_size: int, apply_metadata: bool) -> Array | Raster:
        width, height, band_count, bit_depth = self._parse_siz_marker(data)
        if bit_depth <= 8 and band_count <= 4:
            return super()._decode(data, max_size, apply_metadata)
        check_image_size(width, height, band_count)
        return Raster(imagecodecs.jpeg2k_decode(data, planar=False))

    def _parse_siz_marker(self, data: bytes) -> tuple[int, int, int, int]:
        """Return the width, height, band count and bit depth."""
        start = data.index(b"\xff\x4f\xff\x51") + 8
        right, bottom, left, top, band_count, depth = struct.unpack_from(">4I16xHB", data, start)
        return right - left, bottom - top, band_count, (depth & 0x7F) + 1


class HeicDecoder(PillowDecoder):
    def _read_header(self, data: bytes) -> Image.Image:
        return import_extra("pillow_heif", "heic").HeifImageFile(BytesIO(data))


class TiffDecoder(PillowDecoder):
    """tifffile decodes all but a single 8-bit page."""

    def open(self, data: bytes, max_size: int, apply_metadata: bool) -> Array | Raster:
        return read_tiff(data, apply_metadata) or super().open(data, max_size, apply_metadata)

    def get_size(self, data: bytes, apply_metadata: bool) -> tuple[int, int]:
        return get_tiff_size(data, apply_metadata)


class DicomDecoder(_SignatureMatcher):
    def open(self, data: bytes, max_size: int, apply_metadata: bool) -> Raster:
        return import_extra("dsc.imaging.dicom", "dicom").read_dicom(data, apply_metadata)

    def get_size(self, data: bytes, apply_metadata: bool) -> tuple[int, int]:
        return import_extra("dsc.imaging.dicom", "dicom").get_dicom_size(data, apply_metadata)


DECODERS: tuple[ImageDecoder, ...] = (
    DicomDecoder("Dicom"),  # first, because its preamble may be a TIFF header
    JpegDecoder("Jpeg"),
    PngDecoder("Png"),
    TiffDecoder("Tiff"),
    PillowDecoder("Gif"),
    PillowDecoder("Bmp"),
    PillowDecoder("WebP"),
    PpmDecoder("Ppm"),
    Jpeg2000Decoder("Jpeg2K"),
    PillowDecoder("Avif"),  # before HEIC, with which it shares the brand mif1
    HeicDecoder("Heic"),
)


def find_decoder(data: bytes) -> ImageDecoder | None:
    """Return the first decoder that can open `data`, of which `HEAD_BYTES` suffice."""
    for decoder in DECODERS:
        if decoder.can_open(data):
            return decoder
    return None


def convert_pillow_image(image: Image.Image, max_size: int) -> Array | Raster:
    """Return an 8-bit `image` reduced to `max_size`, and any other as a full-size raster."""
    check_image_size(*image.size)
    if image.mode[0] not in "IF":
        return convert_to_uint8_array(image, max_size)
    values = np.asarray(image)  # first, because loading applies a TIFF's orientation
    return Raster(apply_orientation(values, get_exif_orientation(image.getexif)))


def decode_with_opencv(data: bytes) -> Array:
    """Return the stored values, of shape (H, W) or (H, W, bands), in RGB order."""
    pixels = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    if pixels is None:
        raise ValueError("OpenCV cannot decode the file")
    if pixels.ndim == 3:
        pixels[..., [0, 2]] = pixels[..., [2, 0]]
    return pixels


@cache
def _import_plugin(name: str) -> Any:
    return getattr(import_module(f"PIL.{name}ImagePlugin"), f"{name}ImageFile")


def import_extra(module_name: str, extra: str) -> ModuleType:
    """Import an optional dependency, or raise UnreadableFileError that names its `extra`."""
    try:
        return import_module(module_name)
    except ImportError:
        command = f'pip install ".[{extra}]"'
        subject = "it" if extra == "geo" else extra.upper()
        raise UnreadableFileError(f"{subject} needs the {extra} extra: {command}") from None
