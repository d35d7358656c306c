"""A pretrained network that computes only as many layers as its callers read."""

import os
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, ClassVar

import cv2
import numpy as np
from pydantic import Field

from dsc.errors import InputError
from dsc.features.networks import sources
from dsc.features.networks.layouts import MAX_LAYER_COUNT, convert_to_patch_rows
from dsc.types import Array
lazy from dsc.features.networks import runtime

DEFAULT_INPUT_SIZE = 224
_MEMO_SIZE = 8  # images per thread: global descriptors follow the channels by up to one batch
_thread_state = threading.local()
_idle_sessions: dict[Network, list[runtime.Session]] = {}

Digest = Annotated[str, Field(pattern="^[0-9a-f]{16,64}$")]  # the weights' SHA-256, or a prefix
InputSize = Annotated[
    int, Field(ge=32, le=1024, description="the network's input is a square of this side")
]
Length = Annotated[int, Field(ge=1, le=2**18)]


@dataclass(frozen=True)
class Network:
    """A network's identity, and the shapes of its outputs.

    Images are stretched to a square and processed one at a time. Batches are no faster on one
    core, and would make an image's rounding errors depend on the other images. Calls for the same
    image in one thread share a forward pass.
    """

    version: ClassVar[int] = 1
    libraries: ClassVar[tuple[str, ...]] = ("cv2",)
    memory: ClassVar[int] = 500_000_000  # bytes per process, at the size of DINOv2-small

    name: str  # for messages; never opened, since it may come from a model file
    digest: Digest
    input_size: InputSize = DEFAULT_INPUT_SIZE
    # Each layer's (patch count, channel count), from the shallowest.
    layer_shapes: Annotated[
        tuple[tuple[Length, Length], ...], Field(max_length=MAX_LAYER_COUNT)
    ] = ()
    embedding_lengths: Annotated[tuple[Length, ...], Field(max_length=2)] = ()
    mega_multiplications: Annotated[int, Field(ge=0, le=10**9)] = 0  # millions per image
    bfloat16: bool = False  # used only if the processor supports it

    def __post_init__(self) -> None:
        _ = self.source  # resolved in the client, so that workers receive it by pickle

    @cached_property
    def source(self) -> str | None:
        """The repository or directory to load from. It is not a field, so no model saves it."""
        return sources.find_source(self.digest)

    @property
    def seconds(self) -> float:
        """The estimated time per image on one core."""
        return 0.002 + 2e-5 * self.mega_multiplications

    @classmethod
    def from_source(cls, source: str, input_size: int = DEFAULT_INPUT_SIZE) -> Network:
        """Open `source`, a repository or directory that the user named, and convert it once."""
        if source.startswith(sources.DIGEST_PREFIX):
            raise sources.make_unknown_source_error(source)
        sources.require_modules("openvino")
        source = sources.normalize_source(source)
        name = os.path.basename(source) if os.path.isabs(source) else source
        if pinned := sources.PINNED_NETWORKS.get(source):
            digest = pinned.digest
        else:
            _, digest, source = sources.fetch_checkpoint(source)
        graph = runtime.load_graph(name, digest, input_size, source)
        sources.record_source(digest, source)
        *layers, pooled, mean_patch = (np.empty(tuple(output.shape)) for output in graph.outputs)
        network = cls(
            name,
            digest,
            input_size,
            tuple(convert_to_patch_rows(layer).shape for layer in layers),
            (pooled.size, mean_patch.size),
            runtime.count_multiplications(graph) // 10**6,
            bfloat16=layers[0].ndim == 3,  # for transformers only
        )
        vars(network)["source"] = source
        return network

    def compute_layer(self, image: Array, index: int) -> Array:
        """Return the (patch, channel) float32 output of layer `index`. Do not modify it."""
        rows = convert_to_patch_rows(self._compute_tensors(image, index + 1)[index + 1])
        if rows.shape != self.layer_shapes[index]:  # kernels do not check bounds
            raise InputError(
                f"Layer {index + 1} of the network {self.name!r} has the shape {rows.shape}, and "
                f"the model expects {self.layer_shapes[index]}."
            )
        return rows

    def compute_embeddings(self, image: Array) -> list[Array]:
        """Return two vectors: the pooled output, and the mean of the final feature map."""
        return [tensor.ravel() for tensor in self._compute_tensors(image, None)[-2:]]

    def _compute_tensors(self, image: Array, layer_count: int | None) -> list[Array]:
        """Return the input and at least `layer_count` layers, or for None all the outputs."""
        tensors = self._find_memo_entry(image)
        with self._borrow_session() as session:
            while len(tensors) <= (layer_count or session.layer_count + 1):
                tensors += session.run_segment(tensors)
        return tensors

    def _find_memo_entry(self, image: Array) -> list[Array]:
        """Return this thread's list of the input for `image` and the outputs computed so far."""
        memo = vars(_thread_state).setdefault("memo", deque(maxlen=_MEMO_SIZE))
        key = self, image.shape, image.tobytes()
        for memo_key, tensors in memo:
            if memo_key == key:
                return tensors
        rgb = cv2.cvtColor(image, cv2.COLOR_GRAY2RGB) if image.ndim == 2 else image
        size = self.input_size
        interpolation = cv2.INTER_AREA if min(image.shape[:2]) > size else cv2.INTER_CUBIC
        tensors = [cv2.resize(rgb, (size, size), interpolation=interpolation)[None]]
        memo.appendleft((key, tensors))
        return tensors

    @contextmanager
    def _borrow_session(self) -> Iterator[runtime.Session]:
        """Lend a session. A process has as many as it has ever used concurrently."""
        sessions = _idle_sessions.setdefault(self, [])
        try:
            session = sessions.pop()
        except IndexError:
            sources.require_modules("openvino")
            graph = runtime.load_graph(self.name, self.digest, self.input_size, self.source)
            session = runtime.Session(graph, self.bfloat16)
        try:
            yield session
        finally:
            sessions.append(session)
