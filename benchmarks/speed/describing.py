"""Dense SIFT beside that of VLFeat and OpenCV."""

import cv2
import numpy as np

from benchmarks.speed.harness import format_speedup, time_interleaved
from dsc.features.coding.pca import normalize_rows
from dsc.features.descriptors.patches import convert_to_grey, dequantize_descriptors
from dsc.features.descriptors.sift import Sift


def measure_sift(inputs):
    """Dense SIFT, 16 × 16 patches at step 8, in ms per image. The cosine is to VLFeat's."""
    photos = [convert_to_grey(image) for image in inputs.load_images("corel10", 60)]
    for name, images in {
        "Scene-15": inputs.load_images("scene15", 60),
        "Corel-10": photos,
        "32 × 32": [cv2.resize(image, (32, 32), interpolation=cv2.INTER_AREA) for image in photos],
        "1024 × 768": [cv2.resize(image, (1024, 768)) for image in photos[::10]],
    }.items():
        [(dsc_seconds, dsc_patches)] = time_interleaved(lambda: list(map(Sift(), images)))
        vlfeat_seconds, vlfeat_descriptors = inputs.time_peer("describe_images", "vlfeat", images)
        opencv_seconds, _ = inputs.time_peer("describe_images", "opencv", images)
        values = normalize_rows(
            dequantize_descriptors(np.concatenate([patches.values for patches in dsc_patches]))
        )
        cosines = (values * np.concatenate(vlfeat_descriptors)).sum(axis=1)
        yield {
            "Images": name,
            "dsc": 1e3 * dsc_seconds / len(images),
            "VLFeat": 1e3 * vlfeat_seconds / len(images),
            "OpenCV": 1e3 * opencv_seconds / len(images),
            "Ratio": format_speedup(min(vlfeat_seconds, opencv_seconds), dsc_seconds),
            "Median cosine": float(np.median(cosines)),
        }
