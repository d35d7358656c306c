"""Conversion, caching and execution of a network's graph. Only this module imports OpenVINO."""

import math
import os
import shutil
import sys
import threading
import warnings
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from dsc._native.jit import has_cpu_feature
from dsc.errors import InputError
from dsc.features.networks import sources
from dsc.types import Array
lazy from dsc.features.networks.export import export_network

# Importing OpenVINO sends usage statistics, unless this module cannot be imported.
sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
import openvino as ov  # noqa: E402

EMBEDDING_COUNT = 2  # a graph's last outputs; those before them are its layers
_GRAPH_VERSION = 1  # of the outputs that `export_network` selects
_GRAPH_FILE_NAME = "graph.xml"
_CONVERSION_LOCK = threading.Lock()
_CORE = ov.Core()


class Session:
    """A graph, compiled on demand in single-threaded segments that each end at one layer.

    One thread may use it at a time.
    """

    def __init__(self, graph: Any, bfloat16: bool) -> None:
        self._graph = graph
        self._requests: dict[int, Any] = {}
        self.layer_count = len(graph.outputs) - EMBEDDING_COUNT
        use_bfloat16 = bfloat16 and has_cpu_feature("avx512bf16")
        self._options = {
            "INFERENCE_NUM_THREADS": 1,
            "ENABLE_CPU_PINNING": False,
            "INFERENCE_PRECISION_HINT": "bf16" if use_bfloat16 else "f32",
        }

    def run_segment(self, tensors: list[Array]) -> tuple[Array, ...]:
        """Return the next layer, or after the last one the embeddings.

        `tensors` has the (1, size, size, 3) uint8 input, followed by the layers computed so far.
        """
        index = len(tensors) - 1
        if index not in self._requests:
            compiled = _CORE.compile_model(self._cut_segment(index), "CPU", self._options)
            self._requests[index] = compiled.create_infer_request()
        return self._requests[index].infer(tensors, share_inputs=True).to_tuple()

    def _cut_segment(self, index: int) -> Any:
        """Return the subgraph that takes the first `index` layers as further inputs."""
        graph = self._graph.clone()
        parameters, results = graph.get_parameters(), graph.get_results()
        for result in results[:index]:
            layer = result.input_value(0)
            parameters.append(ov.op.Parameter(layer.element_type, layer.partial_shape))
            layer.replace(parameters[-1].output(0))
        stop = index + 1 if index < self.layer_count else None
        return ov.Model(results[index:stop], parameters)


def load_graph(name: str, digest: str, input_size: int, source: str | None) -> Any:
    """Read the graph of the weights with `digest` from the cache, or convert it from `source`."""
    directory = sources.get_cache_path(digest, f"-{input_size}-v{_GRAPH_VERSION}")
    with _CONVERSION_LOCK:
        with suppress(RuntimeError):  # missing or corrupt
            return _CORE.read_model(directory / _GRAPH_FILE_NAME)
        if source is None:
            raise sources.make_unknown_source_error(name)
        checkpoint = sources.fetch_checkpoint(source)
        if not checkpoint.digest.startswith(digest):
            raise InputError(f"The weights of {source} are not those that were trained with.")
        graph = _convert_checkpoint(checkpoint, input_size)
        with suppress(OSError, RuntimeError):  # with a read-only cache, each session converts
            _save_graph(graph, directory)
        return graph


def count_multiplications(graph: Any) -> int:
    """Count the multiplications of the convolutions and matrix products for one image."""
    count = 0
    for node in graph.get_ops():
        if (kind := node.get_type_name()) == "MatMul":
            count += math.prod(node.output(0).shape) * node.input(0).get_shape()[-1]
        elif kind in ("Convolution", "GroupConvolution"):
            count += math.prod(node.input(1).get_shape()) * node.output(0).shape[-1] ** 2
    return count


def _convert_checkpoint(checkpoint: sources.Checkpoint, input_size: int) -> Any:
    sources.require_modules("torch")
    try:
        with warnings.catch_warnings(action="ignore"):
            program = export_network(checkpoint.directory, input_size)
            return ov.convert_model(program, input=[1, input_size, input_size, 3])
    except Exception as error:  # the three libraries raise many types
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise InputError(
            f"Cannot convert the network {checkpoint.source} at size={input_size}: {cause}."
        ) from error


def _save_graph(graph: Any, directory: Path) -> None:
    """Replace `directory`, so that another process reads either all of its files or none."""
    directory.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=directory.parent) as temporary:
        staged = Path(temporary, "graph")
        ov.save_model(graph, staged / _GRAPH_FILE_NAME, compress_to_fp16=False)
        shutil.rmtree(directory, ignore_errors=True)
        os.rename(staged, directory)
