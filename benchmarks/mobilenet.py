"""The peer: MobileNetV4-small in OpenVINO with logistic regression, on all usable cores.

    python -m benchmarks.mobilenet train CLASS_DIRECTORIES MODEL.npz
    python -m benchmarks.mobilenet predict MODEL.npz DIRECTORY

It needs the extra `pretrained`, and imports nothing of dsc. The first run downloads and converts
the network, so call `load_network` before timing. Later runs import neither PyTorch nor, to
predict, scikit-learn.
"""

import csv
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from queue import SimpleQueue

import cv2
import numpy as np
import platformdirs

sys.modules["openvino_telemetry"] = None  # or else importing OpenVINO sends usage statistics
import openvino as ov  # noqa: E402

REPOSITORY = "timm/mobilenetv4_conv_small.e2400_r224_in1k"
INPUT_SIZE = 224
IMAGE_SUFFIXES = {".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff"}
THREAD_COUNT = os.process_cpu_count()


def convert_network(path):
    """Save the network without its classifier, for (1, height, width, 3) uint8 RGB input."""
    import timm
    import torch

    network = timm.create_model(f"hf-hub:{REPOSITORY}", pretrained=True, num_classes=0).eval()
    program = torch.export.export(network, (torch.zeros(1, 3, INPUT_SIZE, INPUT_SIZE),))
    shape = [1, 3, INPUT_SIZE, INPUT_SIZE]
    processor = ov.preprocess.PrePostProcessor(ov.convert_model(program, input=shape))
    processor.input().tensor().set_element_type(ov.Type.u8).set_layout(ov.Layout("NHWC"))
    processor.input().model().set_layout(ov.Layout("NCHW"))
    mean, std = ([255 * x for x in network.pretrained_cfg[key]] for key in ("mean", "std"))
    processor.input().preprocess().convert_element_type(ov.Type.f32).mean(mean).scale(std)
    ov.save_model(processor.build(), path, compress_to_fp16=False)


@cache
def load_network():
    """Return a queue of inference requests, one per core."""
    path = platformdirs.user_cache_path("dsc-benchmarks") / "mobilenet.xml"
    if not path.exists():
        convert_network(path)
    options = {"NUM_STREAMS": THREAD_COUNT, "INFERENCE_NUM_THREADS": THREAD_COUNT}
    network, requests = ov.Core().compile_model(path, "CPU", options), SimpleQueue()
    for _ in range(THREAD_COUNT):
        requests.put(network.create_infer_request())
    return requests


def embed_image(path):
    """Decode one image, stretch it to a square, and return its 1,280 pooled features."""
    image = cv2.imread(str(path), cv2.IMREAD_COLOR_RGB)
    is_large = min(image.shape[:2]) > INPUT_SIZE
    interpolation = cv2.INTER_AREA if is_large else cv2.INTER_CUBIC
    pixels = cv2.resize(image, (INPUT_SIZE, INPUT_SIZE), interpolation=interpolation)
    requests = load_network()
    request = requests.get()
    embedding = request.infer(pixels[None], share_inputs=True)[0][0]
    requests.put(request)
    return embedding


def embed_images(paths):
    load_network()
    cv2.setNumThreads(1)
    with ThreadPoolExecutor(THREAD_COUNT) as executor:
        return np.stack(list(executor.map(embed_image, paths)))


class MobileNetProbe:
    """Logistic regression on standardized embeddings. `arrays` is the fitted model."""

    def __init__(self, arrays=None):
        self.arrays = arrays

    def fit(self, paths, labels):
        from sklearn.linear_model import LogisticRegression
        from sklearn.preprocessing import StandardScaler

        scaler = StandardScaler()
        embeddings = scaler.fit_transform(embed_images(paths))
        regression = LogisticRegression(max_iter=500).fit(embeddings, labels)
        weights = regression.coef_.T / scaler.scale_[:, None]
        bias = regression.intercept_ - scaler.mean_ @ weights
        self.arrays = {"weights": weights, "bias": bias, "classes": regression.classes_}
        return self

    def predict(self, paths):
        scores = embed_images(paths) @ self.arrays["weights"] + self.arrays["bias"]
        if scores.shape[1] == 1:  # two classes
            scores = np.hstack([-scores, scores])
        return self.arrays["classes"][scores.argmax(axis=1)]


def list_images(directory):
    paths = Path(directory).rglob("*", recurse_symlinks=True)
    return sorted(path for path in paths if path.suffix.lower() in IMAGE_SUFFIXES)


def main():
    match sys.argv[1:]:
        case ["train", directory, model_path]:
            paths = list_images(directory)
            probe = MobileNetProbe().fit(paths, [path.parent.name for path in paths])
            np.savez(model_path, **probe.arrays)
        case ["predict", model_path, directory]:
            paths = list_images(directory)
            labels = MobileNetProbe(np.load(model_path)).predict(paths)
            csv.writer(sys.stdout).writerows([("path", "label"), *zip(paths, labels, strict=True)])
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    main()
