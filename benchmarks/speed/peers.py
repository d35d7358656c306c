"""Well-tuned baseline implementations. SPAMS has no build for Python 3.15, so this script runs in
an environment of its own, and imports nothing from dsc.

python peers.py evaluate WORKERS IMAGES TRAIN_PER_CLASS
python peers.py train|predict WORKERS IMAGES MODEL.npz
python peers.py time  # see `time_function`
"""

import ctypes
import ctypes.util
import pickle
import sys
import time
from functools import cache, partial
from multiprocessing import get_context
from pathlib import Path

import cv2
import numpy as np
import spams
from PIL import Image

HALF_LAMBDA = 0.15  # SPAMS halves the squared error


class _VlDsiftFilter(ctypes.Structure):
    """The leading fields of VLFeat's VlDsiftFilter, whose setters and getters are inline."""

    _fields_ = (
        ("size_and_steps", ctypes.c_int * 4),
        ("bounds", ctypes.c_int * 4),
        ("geometry", ctypes.c_int * 5),
        ("flat_window", ctypes.c_int),
        ("window_size", ctypes.c_double),
        ("frames", ctypes.c_int),
        ("length", ctypes.c_int),
        ("keypoints", ctypes.c_void_p),
        ("descriptors", ctypes.POINTER(ctypes.c_float)),
    )


def _compute_patch_origins(image_size):
    return np.arange((image_size - 16) % 8 // 2, image_size - 15, 8)


@cache
def _create_vlfeat_filter(height, width):
    library = ctypes.CDLL(ctypes.util.find_library("vl"))
    library.vl_dsift_new_basic.restype = ctypes.POINTER(_VlDsiftFilter)
    sift = library.vl_dsift_new_basic(width, height, 8, 4)
    sift.contents.flat_window = 1
    # VLFeat's bounds hold the cells' centres.
    ys, xs = _compute_patch_origins(height) + 2, _compute_patch_origins(width) + 2
    sift.contents.bounds[:] = [int(xs[0]), int(ys[0]), int(xs[-1]) + 12, int(ys[-1]) + 12]
    library._vl_dsift_update_buffers(sift)
    return library, sift


def compute_vlfeat_sift(grey):
    library, sift = _create_vlfeat_filter(*grey.shape)
    smooth = cv2.GaussianBlur(grey.astype(np.float32), (0, 0), 0.8)
    library.vl_dsift_process(sift, smooth.ctypes.data_as(ctypes.c_void_p))
    return np.ctypeslib.as_array(sift.contents.descriptors, (sift.contents.frames, 128)).copy()


@cache
def _build_keypoint_grid(height, width):
    """Return the key points, each one's cell in the 4 × 4 pyramid level, and a SIFT extractor."""
    centres = np.array(
        [
            (y + 8, x + 8)
            for y in _compute_patch_origins(height)
            for x in _compute_patch_origins(width)
        ]
    )
    points = [cv2.KeyPoint(x - 0.5, y - 0.5, 16 / 6, 0) for y, x in centres.tolist()]
    return points, (centres * 4 // (height, width)) @ (4, 1), cv2.SIFT.create()


def compute_opencv_sift(grey):
    points, _, sift = _build_keypoint_grid(*grey.shape)
    return sift.compute(grey, points)[1] / np.float32(512)


def solve_spams_lasso(atoms, descriptors, ridge=0.0, nonnegative=False):
    """Solve in float32, SPAMS's faster type. Return a sparse (descriptor, atom) matrix."""
    return spams.lasso(
        descriptors.T, D=atoms.T, lambda1=HALF_LAMBDA, lambda2=ridge, pos=nonnegative, numThreads=1
    ).T


def solve_spams_pursuit(atoms, descriptors, nonzero_count):
    # Without its two thresholds, SPAMS sometimes returns empty codes.
    return spams.omp(descriptors.T, atoms.T, L=nonzero_count, eps=0.0, lambda1=0.0, numThreads=1).T


def solve_faiss_llc(atoms, descriptors, local_ridge, k=5):
    import faiss
    from scipy.sparse import csr_array

    faiss.omp_set_num_threads(1)
    _, nearest = faiss.knn(descriptors, atoms, k)
    shifted = atoms[nearest] - descriptors[:, None]
    covariance = shifted @ shifted.transpose(0, 2, 1)
    trace = np.trace(covariance, axis1=1, axis2=2)[:, None, None]
    covariance += (local_ridge * trace + 1e-12) * np.eye(k, dtype=np.float32)
    weights = np.linalg.solve(covariance, np.ones((k, 1), np.float32))[..., 0]
    weights /= weights.sum(axis=1, keepdims=True)
    offsets = np.arange(len(descriptors) + 1) * k
    return csr_array((weights.ravel(), nearest.ravel(), offsets), (len(descriptors), len(atoms)))


def describe_images(library, images):
    return list(
        map({"vlfeat": compute_vlfeat_sift, "opencv": compute_opencv_sift}[library], images)
    )


def compute_spams_features(atoms, images):
    """Compute ScSPM features in one SPAMS call, so that the atoms' Gram matrix is formed once."""
    codes = solve_spams_lasso(
        atoms, np.concatenate([compute_opencv_sift(image) for image in images])
    )
    cells = np.concatenate(
        [16 * i + _build_keypoint_grid(*image.shape)[1] for i, image in enumerate(images)]
    )
    finest = np.zeros((len(images), 4, 4, len(atoms)), np.float32)
    flat_indices = cells.repeat(np.diff(codes.indptr)) * len(atoms) + codes.indices
    np.maximum.at(finest.reshape(-1), flat_indices, np.abs(codes.data, dtype=np.float32))
    quarters = finest.reshape(-1, 2, 2, 2, 2, len(atoms)).max(axis=(2, 4))
    levels = [level.reshape(len(images), -1) for level in (quarters.max((1, 2)), quarters, finest)]
    features = np.hstack(levels)
    return features / np.linalg.norm(features, axis=1, keepdims=True)


def learn_spams_dictionary(templates, atom_count, batch_count, batch_size=512, thread_count=1):
    dictionary = spams.trainDL(
        templates.T, K=atom_count, lambda1=HALF_LAMBDA, iter=batch_count, batchsize=batch_size,
        numThreads=thread_count, verbose=False,
    )  # fmt: skip
    return np.ascontiguousarray(dictionary.T)


def _read_grey_image(path):
    is_large = path.stat().st_size > 300_000 and max(Image.open(path).size) >= 8 * 300
    grey = cv2.imread(
        str(path), cv2.IMREAD_REDUCED_GRAYSCALE_8 if is_large else cv2.IMREAD_GRAYSCALE
    )
    scale = 300 / max(grey.shape)
    return (
        cv2.resize(grey, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
        if scale < 1
        else grey
    )


def _sample_templates(path):
    return np.random.default_rng(0).permutation(compute_opencv_sift(_read_grey_image(path)))[:250]


def _extract_batch_features(atoms, paths):
    return compute_spams_features(atoms, [_read_grey_image(path) for path in paths])


def _learn_atoms(pool, paths, worker_count):
    """Learn atoms in one pass over up to 100,000 templates: a quarter of dsc's work."""
    descriptors = np.concatenate(pool.map(_sample_templates, paths[:400]))
    templates = np.random.default_rng(0).permutation(descriptors)
    return learn_spams_dictionary(templates, 1024, len(templates) // 512, thread_count=worker_count)


def _extract_features(pool, atoms, paths, worker_count):
    blocks = np.array_split(paths, min(max(len(paths) // 32, worker_count), len(paths)))
    return np.concatenate(pool.map(partial(_extract_batch_features, atoms), blocks, chunksize=1))


def _train_svm(features, labels, worker_count):
    from sklearn.multiclass import OneVsRestClassifier
    from sklearn.svm import LinearSVC

    svm = LinearSVC(C=5, dual=True, tol=0.1)
    # Each class's process converts all the features again, which pays off only for large classes.
    svm = (
        OneVsRestClassifier(svm, n_jobs=worker_count)
        if len(labels) >= 100 * len(set(labels))
        else svm
    )
    return svm.fit(features, labels)


def _list_images(directory):
    image_paths = sorted(Path(directory).glob("*/*")) or [Path(directory)]  # or one image
    paths = np.random.default_rng(0).permutation(np.array(image_paths))
    return paths, np.array([path.parent.name for path in paths])


def evaluate(pool, worker_count, directory, train_per_class):
    """Run ScSPM on one split, and return its mean per-class accuracy."""
    from sklearn.metrics import balanced_accuracy_score

    paths, labels = _list_images(directory)
    is_train = np.zeros(len(paths), bool)
    for name in set(labels):
        is_train[np.flatnonzero(labels == name)[: int(train_per_class)]] = True
    features = _extract_features(
        pool, _learn_atoms(pool, paths[is_train], worker_count), paths, worker_count
    )
    predicted = _train_svm(features[is_train], labels[is_train], worker_count).predict(
        features[~is_train]
    )
    return balanced_accuracy_score(labels[~is_train], predicted)


def train(pool, worker_count, directory, model_path):
    paths, labels = _list_images(directory)
    atoms = _learn_atoms(pool, paths, worker_count)
    svm = _train_svm(_extract_features(pool, atoms, paths, worker_count), labels, worker_count)
    estimators = getattr(svm, "estimators_", [svm])
    weights, bias = (
        np.concatenate([getattr(p, n) for p in estimators]) for n in ("coef_", "intercept_")
    )
    if len(bias) == 1:
        weights, bias = np.concatenate([-weights, weights]), np.concatenate([-bias, bias])
    np.savez(
        model_path, atoms=atoms, weights=weights.astype(np.float32), bias=bias, classes=svm.classes_
    )


def predict(pool, worker_count, directory, model_path):
    """Return the saved model's accuracy on `directory`."""
    (paths, labels), saved = _list_images(directory), np.load(model_path)
    scores = (
        _extract_features(pool, saved["atoms"], paths, worker_count) @ saved["weights"].T
        + saved["bias"]
    )
    return np.mean(saved["classes"][scores.argmax(axis=1)] == labels)


def time_function():
    """Unpickle (function name, arguments, run count) from stdin. Pickle (seconds, result)."""
    from threadpoolctl import threadpool_limits

    function_name, arguments, run_count = pickle.load(sys.stdin.buffer)
    times = []
    for _ in range(run_count):
        with threadpool_limits(1):
            start = time.perf_counter()
            result = globals()[function_name](*arguments)
            times.append(time.perf_counter() - start)
    pickle.dump((min(times), result), sys.stdout.buffer)


def run_pipeline(action, worker_count, *arguments):
    # Forked workers need not import the libraries again.
    with get_context("fork").Pool(int(worker_count)) as pool:
        actions = {"evaluate": evaluate, "train": train, "predict": predict}
        print(actions[action](pool, int(worker_count), *arguments))


if __name__ == "__main__":
    cv2.setNumThreads(0)
    if sys.argv[1] == "time":
        time_function()
    else:
        run_pipeline(*sys.argv[1:])
