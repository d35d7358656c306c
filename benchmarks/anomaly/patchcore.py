"""anomalib's PatchCore with ResNet-18, at its defaults. `speed.py` runs it in its own environment.

It reads {"training": paths, "test": paths} from standard input, and prints its times and scores.
The model is called directly, without Lightning's overhead, in PyTorch and in OpenVINO.
"""

import json
import statistics
import sys
import tempfile
import time
from itertools import batched

import cv2
import torch

sys.modules["openvino_telemetry"] = None  # or else importing OpenVINO sends usage statistics
import openvino as ov  # noqa: E402
from anomalib.models.image.patchcore.torch_model import PatchcoreModel  # noqa: E402

MEAN, DEVIATION = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]


class ScoreAndMap(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, images):
        batch = self.model(images)
        return batch.pred_score, batch.anomaly_map


def read_frame(path):
    return cv2.imread(path, cv2.IMREAD_COLOR_RGB)


def preprocess_frame(frame):
    pixels = torch.from_numpy(cv2.resize(frame, (256, 256), interpolation=cv2.INTER_AREA))
    return ((pixels.permute(2, 0, 1) / 255 - MEAN) / DEVIATION)[None].contiguous()


def run_frames(predict, frames):
    """Return the median seconds for a frame, and the scores."""
    seconds, scores = [], []
    for frame in frames:
        start = time.perf_counter()
        scores.append(predict(preprocess_frame(frame))[0].item())
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds), scores


@torch.no_grad()
def main():
    paths = json.load(sys.stdin)
    torch.manual_seed(0)
    model = PatchcoreModel(["layer2", "layer3"], "resnet18").train()
    model.feature_extractor.eval()
    start = time.perf_counter()
    for batch in batched(paths["training"], 8, strict=False):
        model(torch.cat([preprocess_frame(read_frame(path)) for path in batch]))
    model.subsample_embedding(0.1)
    training_seconds = time.perf_counter() - start
    network, frames = ScoreAndMap(model).eval(), [*map(read_frame, paths["test"])]
    example = preprocess_frame(frames[0])
    with tempfile.TemporaryDirectory() as directory:  # through ONNX, as anomalib exports it
        torch.onnx.export(network, (example,), path := f"{directory}/model.onnx", verbose=False)
        compiled = ov.compile_model(path, "CPU", {"PERFORMANCE_HINT": "LATENCY"})
    openvino_seconds, scores = run_frames(lambda images: compiled(images.numpy()), frames)
    result = {
        "training_seconds": training_seconds,
        "frame_seconds": {
            "OpenVINO": openvino_seconds,
            "PyTorch": run_frames(network, frames[:7])[0],
        },
        "bytes": sum(tensor.nbytes for tensor in model.state_dict().values()),
        "scores": scores,
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
