"""MVTec AD's categories and the magnetic tiles, as lists of paths. It needs no dsc."""

import random
import re
from pathlib import Path
from typing import NamedTuple

MVTEC_SETS = ("bottle", "screw", "tile", "hazelnut", "toothbrush")
SETS = (*MVTEC_SETS, "magnetic-development", "magnetic-unseen")
_MAX_FRAME_GAP = 100  # between the exposures of one magnetic tile


class AnomalySet(NamedTuple):
    training: list[Path]  # in random order
    groups: list[str]  # of `training`
    normal: list[Path]
    anomalous: list[Path]


def list_set(data: Path, name: str, seed: int = 0) -> AnomalySet:
    if name in MVTEC_SETS:
        root = next(filter(Path.exists, (data / "mvtec-masks" / name, data / "mvtec" / name)))
        parts = [[path] for path in sorted(root.glob("train/good/*"))]
        normal = sorted(root.glob("test/good/*"))
        anomalous = sorted(set(root.glob("test/*/*")) - set(normal))
    else:  # alternate parts form the two halves, and every third good part of a half is tested
        half = slice(name == "magnetic-unseen", None, 2)
        classes = {each.name: _list_parts(each)[half] for each in data.glob("magnetic-tile/MT_*")}
        good_parts = classes.pop("MT_Free")
        parts = [part for index, part in enumerate(good_parts) if index % 3]
        normal = [path for part in good_parts[::3] for path in part]
        anomalous = sorted(path for each in classes.values() for part in each for path in part)
    training = [(path, str(part[0])) for part in parts for path in part]
    random.Random(seed).shuffle(training)
    return AnomalySet(*map(list, zip(*training, strict=True)), normal, anomalous)


def _list_parts(directory: Path) -> list[list[Path]]:
    paths = directory.glob("Imgs/*.jpg")
    frames = sorted((int(re.search(r"num_(\d+)", path.name)[1]), path) for path in paths)
    parts: list[list[Path]] = []
    for index, (frame, path) in enumerate(frames):
        if not index or frame - frames[index - 1][0] > _MAX_FRAME_GAP:
            parts.append([])
        parts[-1].append(path)
    return parts
