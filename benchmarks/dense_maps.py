"""Measure `train --regions` on texture mosaics and on defects, and the cost of `--stride`.

    python -m benchmarks.dense_maps DATA WORK [TASK ...] [--seed N]

DATA holds the sets `eurosat`, `kth-tips2`, `magnetic-tile` and `deeppcb`. A task is the name of a
set, or `stride`. Seed 0 was used in development.
"""

import argparse
import json
import re
import time
from pathlib import Path

import cv2
import numpy as np
import tifffile
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import roc_auc_score

import dsc
from benchmarks.markdown_tables import format_table

MOSAIC_SIZE, REGIONS_PER_MOSAIC = 768, 36
FILTER_SIGMAS = 0.7, 1.0, 1.6, 3.5, 5.0, 10.0  # ilastik's
FALSE_REJECT_RATE = 0.05


def write_image(path, image):
    path.parent.mkdir(parents=True, exist_ok=True)
    cv2.imwrite(path, image)
    return path


def build_mosaic(class_files, rng):
    """Return an image of warped Voronoi regions, its true labels, and a stroke in each region."""
    warp = [
        cv2.resize(rng.normal(0, 14, (12, 12)), (MOSAIC_SIZE,) * 2, interpolation=cv2.INTER_CUBIC)
        for _ in "yx"
    ]
    y, x = np.indices((MOSAIC_SIZE,) * 2) + warp
    centres = (
        (np.indices((6, 6)).reshape(2, -1).T + rng.random((REGIONS_PER_MOSAIC, 2)))
        * MOSAIC_SIZE
        / 6
    )
    region_ids = np.argmin([(y - row) ** 2 + (x - column) ** 2 for row, column in centres], axis=0)
    image = np.zeros((MOSAIC_SIZE, MOSAIC_SIZE, 3), np.uint8)
    truth, strokes = np.zeros((2, MOSAIC_SIZE, MOSAIC_SIZE), np.uint8)
    for region_id, label in enumerate(
        rng.permutation(np.resize(rng.permutation(len(class_files)), REGIONS_PER_MOSAIC))
    ):
        rows, columns = np.nonzero(mask := region_ids == region_id)
        sheet = cv2.imread(rng.choice(class_files[label]))
        if len(sheet) == 64:  # a region takes 5 × 5 tiles, or else one larger photograph
            tiles = [cv2.imread(path) for path in rng.choice(class_files[label], 25)]
            sheet = np.vstack([np.hstack(tiles[i::5]) for i in range(5)])
        sheet = cv2.copyMakeBorder(sheet, 0, MOSAIC_SIZE, 0, MOSAIC_SIZE, cv2.BORDER_REFLECT)
        image[mask], truth[mask] = sheet[rows - rows.min(), columns - columns.min()], label + 1
        inner = np.argwhere(cv2.erode(mask.view(np.uint8), np.ones((13, 13))))
        stroke = np.zeros_like(strokes)
        cv2.polylines(stroke, [rng.choice(inner, 3)[:, ::-1].astype(np.int32)], False, 1)
        strokes[mask & (stroke > 0)] = label + 1
    return image, truth, strokes


def write_mosaics(directory, work, seed):
    """Write three mosaics to train on, and return two of other tiles or physical samples."""
    rng, splits = np.random.default_rng(seed), ([], [])
    for class_directory in sorted(directory.iterdir()):
        items = rng.permutation(sorted(class_directory.iterdir()))[:1000]
        for split, half in zip(splits, np.array_split(items, 2), strict=True):
            split.append(
                [
                    file
                    for item in half
                    for file in (sorted(item.iterdir()) if item.is_dir() else [item])
                ]
            )
    for index in range(3):
        image, _, strokes = build_mosaic(splits[0], rng)
        write_image(work / "images" / f"{index}.png", image)
        write_image(work / "masks" / f"{index}.png", strokes)
    mosaics = [build_mosaic(splits[1], rng) for _ in range(2)]
    return [
        (write_image(work / "test" / f"{i}.png", image), truth)
        for i, (image, truth, _) in enumerate(mosaics)
    ]


def iter_filter_responses(plane):
    """Yield ilastik's features: smoothing, Laplacian, gradient, DoG, structure tensor, Hessian."""

    def blur(values, sigma):
        return cv2.GaussianBlur(values, (0, 0), sigma)

    def compute_eigenvalues(yy, xy, xx):
        root = cv2.magnitude(yy - xx, 2 * xy)
        return yy + xx + root, yy + xx - root

    yield blur(plane, 0.3)
    for sigma in FILTER_SIGMAS:
        dy, dx = np.gradient(smooth := blur(plane, sigma))
        (dyy, dxy), dxx = np.gradient(dy), np.gradient(dx, axis=1)
        yield from (smooth, dyy + dxx, cv2.magnitude(dy, dx), smooth - blur(plane, 0.66 * sigma))
        yield from compute_eigenvalues(dyy, dxy, dxx)
        dy, dx = np.gradient(blur(plane, sigma / 2))
        yield from compute_eigenvalues(
            *(blur(product, sigma) for product in (dy * dy, dy * dx, dx * dx))
        )


def compute_filter_bank(path, mask):
    planes = cv2.split(cv2.imread(path).astype(np.float32))
    return np.array(
        [response[mask] for plane in planes for response in iter_filter_responses(plane)]
    ).T


def measure_mosaics(directory, work, seed):
    tests = write_mosaics(directory, work, seed)
    model = dsc.ImageClassifier().fit(
        work / "images", regions=work / "masks", unmarked="unlabelled"
    )
    strokes = {
        path: cv2.imread(work / "masks" / path.name, 0)
        for path in sorted((work / "images").iterdir())
    }
    forest = RandomForestClassifier(100, n_jobs=-1, random_state=0).fit(
        np.vstack([compute_filter_bank(path, mask > 0) for path, mask in strokes.items()]),
        np.concatenate([mask[mask > 0] for mask in strokes.values()]),
    )
    is_tested, accuracies = np.zeros((MOSAIC_SIZE,) * 2, bool), []
    is_tested[2::5, 2::5] = True
    for path, truth in tests:
        labels = model.classes_.astype(int)[model.predict_map(path).indices[is_tested] - 1]
        forest_labels = forest.predict(compute_filter_bank(path, is_tested))
        accuracies.append(np.mean([labels, forest_labels] == truth[is_tested], axis=1))
    accuracy, forest_accuracy = 100 * np.mean(accuracies, axis=0)
    return {
        "Labelled %": 100 * np.mean([mask > 0 for mask in strokes.values()]),
        "Window": str(model.model_.summary["window"]),
        "Cross-validated %": 100 * model.cross_validation_["accuracy"],
        "dsc %": accuracy,
        "Random forest %": forest_accuracy,
    }


def write_magnetic_tiles(directory, work, seed):
    """Write 10 masks of each defect and 60 good tiles. Return the tiles of all other parts."""
    rng, good_tests, defective_tests = np.random.default_rng(seed), [], []
    for label, name in enumerate(["Free", "Blowhole", "Break", "Crack", "Fray", "Uneven"]):
        frames = {
            path: int(re.findall(r"\d+", path.stem)[-1])
            for path in sorted(directory.glob(f"MT_{name}/Imgs/*.jpg"))
        }
        paths = sorted(frames, key=frames.get)
        # A part is photographed at several exposures, in nearby frames.
        parts = np.split(paths, np.flatnonzero(np.diff(sorted(frames.values())) > 100) + 1)
        parts = [rng.permutation(parts[index]) for index in rng.permutation(len(parts))]
        count = 10 if label else 60
        part_count = min(count, len(parts) // 2)
        ranked = sorted(
            (rank, index, path)
            for index, part in enumerate(parts[:part_count])
            for rank, path in enumerate(part)
        )
        for _, index, path in ranked[:count]:
            mask = cv2.imread(path.with_suffix(".png"), 0) > 127
            write_image(
                work / "images" / f"{name}{index}" / f"{path.stem}.png", cv2.imread(path, 0)
            )
            write_image(
                work / "masks" / f"{name}{index}" / f"{path.stem}.png", mask * np.uint8(label)
            )
        (defective_tests if label else good_tests).extend(np.concatenate(parts[part_count:]))
    return work / "masks", good_tests, defective_tests


def write_circuit_boards(directory, work, seed):
    """Write 60 boards with boxes and 30 good boards. Return good boards of the other designs.

    Each of those is also returned with one defect pasted in from its defective counterpart.
    """
    rng = np.random.default_rng(seed)
    train_paths, test_paths = (
        rng.permutation([path for group in groups for path in sorted(group.glob("*/*_test.jpg"))])
        for groups in np.array_split(rng.permutation(sorted(directory.glob("group*"))), 2)
    )

    def read_board(path):
        boxes = np.loadtxt(f"{path.parent}_not/{path.stem.removesuffix('_test')}.txt", int, ndmin=2)
        return (
            cv2.imread(path, 0),
            cv2.imread(path.with_name(path.name.replace("test", "temp")), 0),
            boxes.tolist(),
        )

    coco = {
        "images": [],
        "annotations": [],
        "categories": [{"id": i, "name": f"defect{i}"} for i in range(1, 7)],
    }
    for index, path in enumerate(train_paths[:90]):
        defective, good, boxes = read_board(path)
        name = f"{path.parent.name}/{index}.png"
        write_image(work / "images" / name, defective if index < 60 else good)
        coco["images"].append({"id": index, "file_name": name, "width": 640, "height": 640})
        coco["annotations"] += [
            {
                "image_id": index,
                "category_id": label,
                "bbox": [left, top, right - left, bottom - top],
            }
            for left, top, right, bottom, label in boxes * (index < 60)
        ]
    (work / "boxes.json").write_text(json.dumps(coco))
    good_tests, defective_tests = [], []
    for index, path in enumerate(test_paths[:150]):
        defective, board, boxes = read_board(path)
        good_tests.append(write_image(work / "good" / f"{index}.png", board))
        left, top, right, bottom, _ = boxes[rng.integers(len(boxes))]
        board[top:bottom, left:right] = defective[top:bottom, left:right]
        defective_tests.append(write_image(work / "pasted" / f"{index}.png", board))
    return work / "boxes.json", good_tests, defective_tests


def measure_defects(directory, work, seed):
    is_board = directory.name == "deeppcb"
    regions, *tests = (write_circuit_boards if is_board else write_magnetic_tiles)(
        directory, work, seed
    )
    model = dsc.ImageClassifier().fit(
        work / "images", regions=regions, unmarked="background", group=r"/images/(\w+)/"
    )
    is_normal, scores = model.classes_ == "background", []
    for paths in tests:
        probabilities = model.predict_proba(paths)
        scores.append(
            np.log(probabilities[:, ~is_normal].max(axis=1) / probabilities[:, is_normal][:, 0])
        )
    good, defective = scores
    threshold = np.quantile(good, 1 - FALSE_REJECT_RATE, method="higher")
    return {
        "Good, defective": f"{len(good)}, {len(defective)}",
        "Window": str(model.model_.summary["window"]),
        "AUROC %": 100
        * roc_auc_score(np.arange(len(good) + len(defective)) >= len(good), np.r_[good, defective]),
        "Found at 5% false rejects": 100 * np.mean(defective > threshold),
        "Verdicts: found, false rejects": f"{np.mean(defective > 0):.1%}, {np.mean(good > 0):.1%}",
    }


def measure_strides(data, work, seed):
    """Yield the processor time of a map of 2,048 × 2,048 pixels, for both kinds of model."""
    (path, _), _ = write_mosaics(data / "eurosat", work, seed)
    tifffile.imwrite(
        work / "scene.tif",
        np.tile(cv2.imread(path)[..., ::-1], (3, 3, 1))[:2048, :2048],
        tile=(256, 256),
    )
    tiles = [
        file
        for directory in sorted((data / "eurosat").iterdir())
        for file in sorted(directory.iterdir())[:20]
    ]
    models = {
        "regions": dsc.ImageClassifier().fit(
            work / "images", regions=work / "masks", unmarked="unlabelled", tile=64
        ),
        "tiles": dsc.ImageClassifier(settings={"turns": "always"}).fit(
            tiles, [file.parent.name for file in tiles]
        ),
    }
    for name, model in models.items():
        model.predict_map(tiles[0])  # loads the kernels
        seconds = []
        for stride in 64, 16:
            start = time.process_time()
            model.predict_map(work / "scene.tif", stride=stride)
            seconds.append(time.process_time() - start)
        yield {
            "Trained on": name,
            "Stride 64, s": seconds[0],
            "Stride 16, s": seconds[1],
            "Ratio": seconds[1] / seconds[0],
        }


def main():
    set_names = ["eurosat", "kth-tips2", "magnetic-tile", "deeppcb"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("tasks", nargs="*", default=[*set_names, "stride"])
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    for task in arguments.tasks:
        work = arguments.work / f"{task}-{arguments.seed}"
        if task == "stride":
            rows = list(measure_strides(arguments.data, work, arguments.seed))
        else:
            measure = measure_mosaics if task in set_names[:2] else measure_defects
            rows = [{"Set": task} | measure(arguments.data / task, work, arguments.seed)]
        print(format_table(rows), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
