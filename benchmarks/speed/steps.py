"""Time the default method's steps against their lower bounds.

A lower bound is the step's multiplications at the peak multiply-add rate,
or the bytes that it must move at the L2 cache's copy rate.
"""

import tempfile
import time
from collections import Counter
from functools import cache
from io import BytesIO

import numpy as np
from PIL import Image

from dsc._native.float16 import convert_to_float16, convert_to_float32
from dsc._native.jit import kernel
from dsc._native.simd import TILE_LANES, load_vector, reduce_sum
from dsc.cache.namespace import CacheNamespace
from dsc.classifiers.adaptive import AutoTunedRidge
from dsc.classifiers.rotation_invariance import tune_block_weights
from dsc.duplicates.signature import compute_signature
from dsc.features.coding.dictionary import learn_dictionary
from dsc.features.coding.quantization import QuantizedMatrix
from dsc.features.descriptors.colour import ColourDescriptor
from dsc.features.descriptors.contours import ContourDescriptor
from dsc.features.descriptors.geometry import upscale_small_image
from dsc.features.descriptors.patches import Patches, concatenate_patches
from dsc.features.descriptors.planes import PLANE_COUNT
from dsc.features.descriptors.sift import Sift
from dsc.features.residual.rotation_invariant import RotationInvariantChannel
from dsc.imaging.decoding import decode_image, has_colour
from dsc.methods.pipeline_config import PipelineConfig
from dsc.model.extractor import FeatureExtractor, FittedChannel
from dsc.ood.image_statistics import compute_image_statistics

DATASET = "imagenette/val"
DESCRIPTORS = {ContourDescriptor: "Contours", Sift: "SIFT", ColourDescriptor: "Colour"}
PROJECTING, CODING, POOLING = "Projection", "Sparse coding", "Pooling"
JOB_IMAGE_COUNT = 1000  # per-job steps are amortized over this many images


class StepTimer(Counter):
    """The calling thread's CPU seconds, accumulated by step."""

    def __call__(self, step, function, *arguments):
        start = time.thread_time()
        result = function(*arguments)
        self[step] += time.thread_time() - start
        return result


def _measure_min_seconds(run_steps, run_count=3):
    """Return each step's minimum seconds over `run_count` calls of `run_steps(timer)`."""
    timers = [StepTimer() for _ in range(run_count)]
    for timer in timers:
        run_steps(timer)
    return {step: min(timer[step] for timer in timers) for step in timers[0]}


@kernel
def _run_multiply_add_loop(values, rounds):
    x = load_vector(values, 0, TILE_LANES)
    a, b, c, d, e, f = x + 1, x + 2, x + 3, x + 4, x + 5, x + 6
    for _ in range(rounds):
        a, b, c, d, e, f = a * x + x, b * x + x, c * x + x, d * x + x, e * x + x, f * x + x
    return reduce_sum(a + b + c + d + e + f)


@cache
def _measure_peak_rates():
    """Return float32 multiply-adds per second, and bytes copied per second."""
    values, (source, target) = np.full(TILE_LANES, 0.5, np.float32), np.ones((2, 2**18), np.uint8)

    def run_steps(timer):
        timer("multiply", _run_multiply_add_loop, values, 10**6)
        timer("copy", lambda: [np.copyto(target, source) for _ in range(200)])

    seconds = _measure_min_seconds(run_steps, 5)
    return 6e6 * TILE_LANES / seconds["multiply"], 200 * source.size / seconds["copy"]


def _fit_extractor(spec, images, timer):
    """Fit the channels as the pipeline stages do, but on all of `images`."""
    learned = []
    for channel, channel_patches in zip(
        spec.channels, zip(*map(spec.extract_patches, images), strict=True), strict=True
    ):
        values, positions = concatenate_patches(list(channel_patches))
        rows = np.random.default_rng(0).permutation(len(values))[: channel.templates]
        arrays, templates = timer(
            "", channel.fit_projection, Patches(values[rows], positions[rows])
        )
        codebook, state = timer("", learn_dictionary, channel.coder, templates, channel.rounds, 0)
        arrays = timer("", channel.fit_pooling, arrays, templates, codebook)
        learned.append(FittedChannel(codebook, arrays, state.objectives))
    return FeatureExtractor(spec, tuple(learned))


def _encode_images(extractor, images, timer):
    """Extract features as the extractor does, timing each step. Return the arrays to store."""
    spec, vectors = extractor.spec, []
    channels = [
        (
            channel,
            channel.create_projector(fitted_channel.arrays),
            fitted_channel.codebook,
            fitted_channel.arrays,
        )
        for channel, fitted_channel in zip(spec.channels, extractor.fitted_channels, strict=True)
    ]
    for image in images:
        for descriptor in {
            c.descriptor for c in spec.channels if type(c.descriptor) in DESCRIPTORS
        }:
            timer(DESCRIPTORS[type(descriptor)], descriptor, image)
        parts = []
        for (channel, project, codebook, arrays), patches in zip(
            channels, spec.extract_patches(image), strict=True
        ):
            rows = timer(PROJECTING, project, patches)
            codes = timer(CODING, codebook.encode, rows)
            parts.append(timer(POOLING, channel.pool_codes, arrays, rows, codes, patches.positions))
        vectors.append(
            timer("Quantization", lambda p: convert_to_float16(np.concatenate(p)), parts)
        )
    features = timer("Brightness", extractor.append_global_features, vectors, images)
    return timer("Quantization", spec.layout.pack_features, features)


def _compute_lower_bounds(extractor, images):
    """Return each step's lower bound in seconds, summed over `images`."""
    (multiply_rate, copy_rate), spec, lower_bounds = (
        _measure_peak_rates(),
        extractor.spec,
        Counter(),
    )
    for image in images:
        for channel, learned, patches in zip(
            spec.channels, extractor.fitted_channels, spec.extract_patches(image), strict=True
        ):
            (rows, codes), coder = learned.encode_patches(channel, patches), channel.coder
            columns = rows.shape[1] + 8 * isinstance(channel, RotationInvariantChannel)
            # An instruction multiplies four times as many bytes as floats, and twice as many int16.
            lower_bounds[PROJECTING] += patches.values.size * columns / 4 / multiply_rate
            # A step updates a slope, marks it with its atom, and compares it.
            operation_count = len(rows) * coder.atoms * (rows.shape[1] / 2 + 3 * coder.steps)
            lower_bounds[CODING] += operation_count / multiply_rate
            lower_bounds[POOLING] += 2 * len(codes.values) * rows[0].nbytes / copy_rate
        for descriptor in {
            c.descriptor for c in spec.channels if type(c.descriptor) in DESCRIPTORS
        }:
            pixels = np.prod(
                upscale_small_image(image, descriptor.min_image_size, descriptor.cells).shape[:2]
            )
            pixels *= sum(4.0**-octave for octave in range(len(getattr(descriptor, "steps", [0]))))
            # Planes are written once and read once per scale; a copy both reads and writes.
            moved_bytes = (
                pixels * 4 * PLANE_COUNT * (1 + len(descriptor.cells)) / 2
                + descriptor(image).values.size
            )
            lower_bounds[DESCRIPTORS[type(descriptor)]] += moved_bytes / copy_rate
        lower_bounds[POOLING] += 4 * spec.length / copy_rate
        lower_bounds["Quantization"] += 4 * spec.length / copy_rate
        lower_bounds["Brightness"] += image.size / copy_rate
    return lower_bounds


def _scan_image(image):
    return compute_signature(image), compute_image_statistics(image), has_colour(image)


def _measure_image_steps(inputs):
    """Return each step's (ms per image, lower bound), and the fitted extractor."""
    files = [path.read_bytes() for path in inputs.sample_paths(DATASET, inputs.select_size(48, 4))]
    spec, image_count, learning_timer = (
        PipelineConfig.from_settings("residual", {}).features,
        len(files),
        StepTimer(),
    )
    images = [decode_image(data, spec.side) for data in files]
    _fit_extractor(spec, images[:1], StepTimer())  # loads the kernels
    extractor = _fit_extractor(spec, images, learning_timer)
    arrays, keys = (
        _encode_images(extractor, images, StepTimer()),
        list(map(str, range(image_count))),
    )
    (multiply_rate, copy_rate), lower_bounds = (
        _measure_peak_rates(),
        _compute_lower_bounds(extractor, images),
    )

    def run_steps(timer):
        for data, image in zip(files, images, strict=True):
            for _ in range(2):  # to scan it, and to code it
                timer("Decoding", decode_image, data, spec.side)
                timer("Pillow", lambda d: Image.open(BytesIO(d)).load(), data)
            timer("Signature, statistics", _scan_image, image)
        _encode_images(extractor, images, timer)
        directory = tempfile.mkdtemp(dir=inputs.temp_directory)
        timer("Storing", CacheNamespace(directory).write_block, arrays, keys)
        timer("file", arrays["packed"].tofile, f"{directory}/plain")

    seconds = _measure_min_seconds(run_steps)
    lower_bounds["Decoding"], lower_bounds["Storing"] = (
        seconds.pop("Pillow"),
        seconds.pop("file"),
    )
    lower_bounds["Signature, statistics"] = sum(4 * image.size for image in images) / copy_rate
    timings = {
        step: (seconds[step] / image_count, lower_bounds[step] / image_count) for step in seconds
    }
    descriptor_timings = [timings[step] for step in DESCRIPTORS.values()] + [timings["Decoding"]]
    timings["Sampling"] = tuple(np.dot([1, 1, 1, 0.5], descriptor_timings) * 250 / JOB_IMAGE_COUNT)
    products = sum(
        c.rounds * c.templates * c.coder.atoms * c.component_count for c in spec.channels
    )
    timings["Dictionaries"] = (
        learning_timer[""] / JOB_IMAGE_COUNT,
        products / 2 / multiply_rate / JOB_IMAGE_COUNT,
    )
    return {step: 1e3 * np.array(pair) for step, pair in timings.items()}, extractor


def _measure_classifier_steps(inputs, extractor):
    """Return (ms per image, lower bound) for the steps that do not depend on image size."""
    paths, spec = (
        inputs.sample_paths(DATASET, inputs.select_size(JOB_IMAGE_COUNT, 30)),
        extractor.spec,
    )
    labels, image_count = (
        np.unique([p.parent.name for p in paths], return_inverse=True)[1],
        len(paths),
    )
    features = np.stack(
        [convert_to_float16(extractor(decode_image(p.read_bytes(), spec.side))) for p in paths]
    )
    *packed_blocks, dense_block = np.split(
        features, np.cumsum([length for _, length in spec.parts])[:-1], axis=1
    )
    packed, dense_block = (
        [QuantizedMatrix.quantize_rows(convert_to_float32(part)) for part in packed_blocks],
        convert_to_float32(dense_block),
    )

    def run_steps(timer):
        grams = [timer("Gram matrices", part.multiply_rows, part) for part in packed]
        grams = np.stack([*grams, dense_block @ dense_block.T])
        tuned = timer("Tuning", tune_block_weights, "auto", spec.parts, grams, labels)
        timer("Tuning", AutoTunedRidge().select_head, tuned, grams, labels, 0)

    # Ten fits each factorise, invert, and take two products in int16, of which one is symmetric.
    multiplications = {
        "Gram matrices": image_count**2 / 2 * spec.length / 4,
        "Tuning": 10 * image_count**3 * (1 / 3 + 3 / 4),
    }
    return {
        step: 1e3
        * np.array([seconds, multiplications[step] / _measure_peak_rates()[0]])
        / image_count
        for step, seconds in _measure_min_seconds(run_steps, 2).items()
    }


def measure_steps(inputs):
    """The default's CPU milliseconds per image, in training on 1,000 photos."""
    timings, extractor = _measure_image_steps(inputs)
    timings |= _measure_classifier_steps(inputs, extractor)
    timings["All"] = sum(timings.values())
    for step, (milliseconds, lower_bound) in timings.items():
        yield {"Step": step, "ms": f"{milliseconds:.2f}", "Bound": f"{lower_bound:.2f}"}
