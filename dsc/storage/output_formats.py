"""Rejection of output names whose extension denotes a format that is not written."""

from dsc.errors import InputError
from dsc.storage.urls import get_suffix, redact_url

_MAP_SUFFIXES = ".tif .tiff .png .jpg .jpeg .jp2 .bmp .gif .webp .shp .gpkg .geojson .kml .vrt"
_FORMAT_SUFFIXES = (
    f"{_MAP_SUFFIXES} .csv .tsv .xls .xlsx .ods .json .jsonl .xml .yaml .yml .toml .parquet "
    ".feather .arrow .sqlite .db .html .pdf .svg .docx .npy .npz .mat .nc .h5 .hdf5 .zarr "
    ".pkl .pickle .joblib .pt .pth .onnx .keras .safetensors .zip .tar .tgz .gz .bz2 .xz .zst .7z"
)
_FORMAT_NAMES = {".csv": "a CSV file", ".html": "an HTML page"}


def check_output_format(flag: str, path: str, metavar: str) -> None:
    """Raise InputError if the extension of `path` names a format that `flag` does not write.

    `metavar` has the extension that is written, as in "F.csv", or none for a directory. An
    extension that names no known format, such as .txt or .v2, is accepted.
    """
    suffix, expected_suffix = get_suffix(path.rstrip("/")), get_suffix(metavar)
    if suffix in _FORMAT_SUFFIXES.split() and suffix != (expected_suffix or ".zarr"):
        advice = f"ends in {expected_suffix}" if expected_suffix else "has no extension"
        if suffix in _MAP_SUFFIXES.split():
            advice += ". `dsc predict --maps DIRECTORY` writes a map of each image"
        raise InputError(
            f"{flag} writes {_FORMAT_NAMES.get(expected_suffix, 'a directory')}, but "
            f"{redact_url(path)} names a {suffix} file. Give a name that {advice}."
        )
