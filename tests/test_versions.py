"""The cache keys a component's output by its version, so the two must change together.

`versions.json` pins a digest of each component's output. After incrementing a version, or adding a
case, pin it with `python -m tests.test_versions`. That never replaces a digest within a version.
"""

import io
import json
import pkgutil
import shutil
from dataclasses import replace
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from PIL import Image

import dsc
from dsc.classifiers.adaptive import AutoTunedRidge
from dsc.classifiers.joint_spaces import JointSpaces
from dsc.classifiers.svm import Svm
from dsc.duplicates.signature import SIGNATURE_DTYPE, compute_signature
from dsc.features.coding.coder import Coder
from dsc.features.coding.codes import Codes
from dsc.features.coding.dictionary import learn_dictionary
from dsc.features.coding.pyramid import SpatialPyramid
from dsc.features.dense.grid import Block
from dsc.features.dense.windows import WindowPooling
from dsc.features.descriptors import global_descriptors
from dsc.features.descriptors.bands import BandDescriptor, BandHistograms
from dsc.features.descriptors.brightness import BrightnessHistogram
from dsc.features.descriptors.colour import ColourDescriptor
from dsc.features.descriptors.contours import ContourDescriptor
from dsc.features.descriptors.geometry import SubsampledDescriptor
from dsc.features.descriptors.patches import Patches
from dsc.features.descriptors.pretrained import Dinov2, NetworkEmbedding, NetworkLayer
from dsc.features.descriptors.sift import OpenCvSift, Sift
from dsc.features.network_channel import NetworkChannel, build_network_channels
from dsc.features.networks.network import Network
from dsc.features.residual.default import build_default_channels
from dsc.imaging.decoding import DecoderVersion, decode_image, has_colour
from dsc.imaging.format1 import Format1Normalizer
from dsc.imaging.normalization import IntensityNormalizer
from dsc.imaging.normalization_fitting import compute_band_statistics, fit_normalizer
from dsc.imaging.raster import Raster
from dsc.label_noise.repairs import REPAIRS
from dsc.methods.pipeline_config import PipelineConfig
from dsc.model.extractor import FeatureSpec
from dsc.model.pixel_scorer import PixelScorer
from dsc.pipeline.maps.scoring import RegionMapper
from dsc.pipeline.maps.tile_scoring import SharedCodeMapper
from dsc.pipeline.stages.duplicates import DuplicateSearchVersion
from dsc.pipeline.stages.pool import Embedder
from dsc.pipeline.stages.scan import ScanVersion
from dsc.selection.embedding import fit_projection
from tests.anomaly.version_cases import build_anomaly_cases
from tests.duplicates.test_grouping import cluster_images

PINS_PATH = Path(__file__).with_name("versions.json")
# Relative to the output's norm. Processors differ in their rounding, by up to 1e-3.
TOLERANCE = 3e-3
PROJECTION_COUNT = 6


def generate_noise(*shape, seed=0):
    """Sample normal noise with the legacy generator, which is stable across NumPy releases."""
    return np.random.RandomState(seed).standard_normal(shape)


def normalize_rows(rows):
    return (rows / np.linalg.norm(rows, axis=-1, keepdims=True)).astype(np.float32)


def generate_image(seed=0):
    """Return an RGB image of sinusoids, a bright rectangle and noise."""
    y, x = np.mgrid[:72, :96]
    waves = np.zeros((72, 96, 3))
    for index, (a, b) in enumerate(generate_noise(6, 2, seed=seed) / 5):
        waves += np.sin(a * x + b * y)[..., None] * generate_noise(3, seed=seed + index)
    waves[20:50, 30:55] += 3
    return np.clip(110 + 20 * waves + 4 * generate_noise(72, 96, 3), 0, 255).astype(np.uint8)


def generate_clusters(row_count, class_count, dimension_count, spread, seed=1):
    labels = np.arange(row_count) % class_count
    rows = generate_noise(class_count, dimension_count)[labels] + spread * generate_noise(
        row_count, dimension_count, seed=seed
    )
    return normalize_rows(np.abs(rows)), labels


def compute_decoder_output(image_format, max_image_size):
    file, is_high_depth = io.BytesIO(), image_format == "TIFF"
    pixels = generate_image()[..., 0].astype(np.uint16) * 16 if is_high_depth else generate_image()
    Image.fromarray(pixels).save(file, image_format)
    return decode_image(file.getvalue(), max_image_size) - 110.0


def compute_scan_output():
    record = np.frombuffer(compute_signature(generate_image()), SIGNATURE_DTYPE)
    fields = [normalize_rows(record[name].ravel().astype(float)) for name in SIGNATURE_DTYPE.names]
    return np.concatenate([[has_colour(generate_image())], *fields])


def compute_duplicate_matrix():
    first = generate_image()
    images = [
        first,
        generate_image(9),
        first[:, ::-1],
        first[2:-2, 3:-3],
        first // 8 * 7,
        generate_image(20),
    ]
    group_ids = cluster_images(images)
    return group_ids[:, None] == group_ids


def compute_patch_output(descriptor):
    values, positions = descriptor(generate_image())
    return np.concatenate(
        [normalize_rows(values.ravel().astype(float)), normalize_rows(positions.ravel())]
    )


@cache
def create_network():
    """Convert a tiny network, for float32, since lower precisions depend on the processor."""
    pytest.importorskip("dsc.features.networks.runtime")
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    config = transformers.Dinov2Config(hidden_size=16, num_hidden_layers=1, num_attention_heads=2)
    network = transformers.Dinov2Model(config)
    for weights in network.parameters():
        weights.data = torch.tensor(
            generate_noise(*weights.shape, seed=weights.numel()) / 8
        ).float()
    with TemporaryDirectory() as directory:
        network.save_pretrained(directory)
        return replace(Network.from_source(directory), bfloat16=False)


def compute_network_channel_output():
    """Return the singular values of the projected rows, which no choice of axes affects."""
    (channel,) = build_network_channels(Network("", "0" * 16, layer_shapes=((4, 8),)))
    values = (generate_noise(100, 8) * np.geomspace(1, 0.1, 8)).astype(np.float32)
    _, rows = channel.fit_projection(Patches(values, np.zeros((100, 2), np.float32)))
    return np.linalg.svdvals(rows)


def compute_coder_output(method):
    """Learn a dictionary and encode. Well-separated clusters make this robust to rounding."""
    coder = (
        PipelineConfig.from_settings(method, {"atoms": 16 if method == "residual" else 8})
        .features.channels[0]
        .coder
    )
    training_descriptors, _ = generate_clusters(300, 8, 16, 0.2)
    codebook, _ = learn_dictionary(coder, training_descriptors, round_count=2, seed=0)
    codes = codebook.encode(training_descriptors[:20]).to_csr(8).toarray()
    return np.concatenate([normalize_rows(codebook.atoms.ravel()), normalize_rows(codes.ravel())])


def compute_pyramid_output(rule):
    codes = Codes.from_matrix(
        np.where(generate_noise(60, 8) > 0.5, generate_noise(60, 8, seed=1), 0)
    )
    return SpatialPyramid(rule=rule)(codes, np.abs(generate_noise(60, 2, seed=2)) % 1, 8)


def compute_residual_output(index):
    """Run a channel on synthetic patches and codes, to isolate it from other components."""
    channel = build_default_channels(16)[index]
    dimension_count = len(channel.descriptor.mirror_permutation)
    values = 100 + generate_noise(600, dimension_count) * np.geomspace(40, 0.5, dimension_count)
    positions = (np.abs(generate_noise(600, 2, seed=1)) % 1).astype(np.float32)
    sample = Patches(np.clip(values, 0, 255).astype(np.uint8), positions)
    with mock.patch("dsc.features.residual.channel.round_axes", np.asarray):
        arrays, _ = channel.fit_projection(sample)
    whitening = np.sort(np.linalg.norm(arrays["axes"], axis=0))
    # Axes of equal variance come out differently on other processors, so fixed ones replace them.
    for name in arrays.keys() - {"signs"}:
        arrays[name] = generate_noise(*arrays[name].shape, seed=3).astype(np.float32)
    arrays["origin"] = sample.values.mean(axis=0, dtype=np.float32) @ arrays["axes"]
    rows = channel.project_patches(arrays, sample)
    codes = Codes.from_matrix(np.maximum(generate_noise(600, channel.coder.atoms, seed=2), 0))
    arrays = channel.fit_pooling(arrays, rows, SimpleNamespace(encode=lambda _: codes))
    features = channel.pool_codes(
        arrays, rows[:200], codes.select_rows(np.arange(200)), positions[:200]
    )
    # Pooling ends in a square root, which magnifies the rounding of values near zero.
    return np.concatenate([normalize_rows(whitening), normalize_rows(features * np.abs(features))])


def compute_multiband_output():
    """Normalize a five-band image that has nodata values and a hot pixel."""
    values = np.dstack(
        [generate_image(), generate_image()[::-1, :, 0], generate_image()[:, ::-1, 1]]
    ) * np.uint16(9)
    values[:5], values[9, 9] = 7, 65535
    raster = Raster(values, nodata=7)
    return fit_normalizer([compute_band_statistics(raster, 5)], 5).apply(raster, 64)


def compute_quantized_output():
    return FeatureSpec(
        global_descriptors=(global_descriptors.PixelDescriptor(64),), bits=2
    ).layout.round_to_stored_precision(generate_noise(2, 4096) / 64)


def compute_classifier_scores(estimator):
    train, test_rows = (
        generate_clusters(60, 4, 48, 1.0),
        generate_clusters(12, 4, 48, 1.0, seed=2)[0],
    )
    return estimator.fit(*train).class_scores(test_rows)


def compute_repair_output(name):
    rows, labels = generate_clusters(120, 3, 24, 0.8)
    labels[::7] = (labels[::7] + 1) % 3
    repair = dsc.LabelRepair(name).fit(rows, labels)
    return np.concatenate([repair.trust_, repair.changed_])


def load_archived_model(archive, name):
    with TemporaryDirectory() as directory:
        shutil.unpack_archive(PINS_PATH.parent / "model" / f"{archive}.zip", directory)
        return dsc.load(Path(directory, "models", name))


@cache
def compute_region_map():
    return load_archived_model("format-3", "regions").predict_map(generate_image()).scores


def compute_shared_code_scores():
    mapper = SharedCodeMapper(load_archived_model("format-2", "rotated").model_, 8, 32)
    grid, padded = mapper.plan_block(Block(16, 16, 48, 48))
    image = np.asarray(Image.fromarray(generate_image()).resize((64, 64)))
    return mapper.score_block(grid, padded, Raster(image)).windows


def compute_embedding_products():
    """Return inner products, which do not depend on the signs of the axes."""
    _, embeddings = fit_projection(generate_noise(20, 300).astype(np.float32))
    return embeddings @ embeddings.T


@cache
def build_cases():
    """Map each case name to its component class and a function that computes its output."""
    cases = {}
    for case_type, max_image_size in (("PNG", 40), ("JPEG", 96), ("TIFF", 96)):
        cases[f"Decoder {case_type}"] = (
            DecoderVersion,
            partial(compute_decoder_output, case_type, max_image_size),
        )
    cases |= build_anomaly_cases(generate_image())
    planes = np.dstack([generate_image(), generate_image()])
    cases["IntensityNormalizer"] = IntensityNormalizer, compute_multiband_output
    high_depth_raster = Raster(generate_image().astype(np.uint16) * 12)
    cases["Format1Normalizer"] = (
        Format1Normalizer,
        partial(Format1Normalizer().apply, high_depth_raster, 48),
    )
    cases["BandDescriptor"] = BandDescriptor, lambda: BandDescriptor(Sift(), 4)(planes).values
    cases["BandHistograms"] = BandHistograms, partial(BandHistograms(3), planes)
    cases |= {
        "ScanVersion": (ScanVersion, compute_scan_output),
        "DuplicateSearchVersion": (DuplicateSearchVersion, compute_duplicate_matrix),
    }
    cases |= {
        "FeatureSpec": (FeatureSpec, compute_quantized_output),
        "Dinov2": (Dinov2, lambda: Dinov2("", create_network().digest, 16)(generate_image())),
        "Network": (Network, lambda: create_network().compute_layer(generate_image(), 0)),
        "NetworkEmbedding": (
            NetworkEmbedding,
            lambda: NetworkEmbedding(create_network())(generate_image()),
        ),
        "NetworkLayer": (
            NetworkLayer,
            lambda: compute_patch_output(NetworkLayer(create_network(), 0, nonnegative=True)),
        ),
        "NetworkChannel": (NetworkChannel, compute_network_channel_output),
    }
    for descriptor in (
        Sift(),
        OpenCvSift(),
        ContourDescriptor(),
        ColourDescriptor(),
        SubsampledDescriptor(Sift(), 2),
    ):
        cases[type(descriptor).__name__] = (
            type(descriptor),
            partial(compute_patch_output, descriptor),
        )
    cases["Sift root"] = (
        Sift,
        partial(compute_patch_output, Sift((2, 4), blur_fraction=0, root=True, min_image_size=128)),
    )
    for case_type in (
        global_descriptors.PixelDescriptor,
        global_descriptors.WaveletDescriptor,
        global_descriptors.GradientHistograms,
        global_descriptors.CurvatureDescriptor,
        BrightnessHistogram,
    ):
        cases[case_type.__name__] = case_type, partial(case_type(), generate_image())
    for method in ("residual", "scspm", "nensc", "llc", "spm", "nllsc", "eh-nlsc"):
        cases[f"Coder {method}"] = Coder, partial(compute_coder_output, method)
    for rule in ("max", "count"):
        cases[f"Pyramid {rule}"] = SpatialPyramid, partial(compute_pyramid_output, rule)
    for index, channel in enumerate(build_default_channels()):
        cases[f"{type(channel).__name__} {channel.name}"] = (
            type(channel),
            partial(compute_residual_output, index),
        )
    linear = {
        "Svm": (Svm, dsc.GramSVC()),
        "Svm intersection": (Svm, dsc.GramSVC(kernel="intersection")),
        "JointSpaces": (JointSpaces, dsc.JointSpacesClassifier(spaces=4)),
        "AutoTunedRidge": (AutoTunedRidge, dsc.AdaptiveRidgeClassifier()),
    }
    cases |= {
        name: (cls, partial(compute_classifier_scores, estimator_wrapper))
        for name, (cls, estimator_wrapper) in linear.items()
    }
    for estimator in (
        dsc.AlignedClassifier(grid=4, regions=2, reach=1),
        dsc.PcaClassifier(components=6, head="rbf"),
        dsc.KernelCodeClassifier(components=6, atoms=8, nonzeros=2, rounds=2, head="rbf"),
        dsc.SparseResidualClassifier(components=6, kernels=("gaussian",)),
        dsc.GRRClassifier(dimensions=4, neighbours=3, iterations=10),
        dsc.LRPPClassifier(dimensions=4, neighbours=3, iterations=2),
    ):
        cases[type(estimator).__name__] = (
            type(estimator),
            partial(compute_classifier_scores, estimator),
        )
    for cls in WindowPooling, PixelScorer, RegionMapper:
        cases[cls.__name__] = cls, compute_region_map
    cases["SharedCodeMapper"] = SharedCodeMapper, compute_shared_code_scores
    cases["Embedder"] = Embedder, compute_embedding_products
    return cases | {
        cls.__name__: (cls, partial(compute_repair_output, repair_name))
        for repair_name, cls in REPAIRS.items()
    }


def compute_pin(cls, compute):
    """Summarize the output by random projections, which approximately preserve distances."""
    output = np.asarray(compute(), float).ravel()
    length = np.linalg.norm(output)
    projections = generate_noise(PROJECTION_COUNT, len(output)) @ output / length
    digest = np.round([np.log(length), *projections], 5).tolist()
    return {"version": cls.version, "values": len(output), "digest": digest}


def compute_pin_distance(actual, pinned):
    if actual["values"] != pinned["values"]:
        return np.inf
    return np.abs(np.subtract(actual["digest"], pinned["digest"])).max()


@pytest.mark.parametrize("name", build_cases())
def test_output_changes_only_with_the_version(name):
    cls, compute = build_cases()[name]
    pinned = json.loads(PINS_PATH.read_text()).get(name, {})
    assert pinned.get("version") == cls.version, "Pin it: python -m tests.test_versions"
    assert compute_pin_distance(compute_pin(cls, compute), pinned) < TOLERANCE, (
        f"The output of {cls.__name__} has changed. Raise its `version`, so that stores compute "
        "it again, and pin it: python -m tests.test_versions"
    )


def test_small_output_change_is_detected(monkeypatch):
    monkeypatch.setattr(global_descriptors, "LOG_OFFSET", 2 * global_descriptors.LOG_OFFSET)
    with pytest.raises(AssertionError, match="Raise its `version`"):
        test_output_changes_only_with_the_version("CurvatureDescriptor")


def test_every_versioned_component_is_pinned():
    versioned = set()
    for module in pkgutil.walk_packages(dsc.__path__, "dsc."):
        if module.name.split(".")[1] not in ("__main__", "cli", "report", "runtime"):
            members = vars(import_module(module.name)).values()
            versioned |= {
                member
                for member in members
                if isinstance(member, type) and member.__module__ == module.name
            }
    versioned = {cls for cls in versioned if isinstance(getattr(cls, "version", None), int)}
    bases = {base for cls in versioned for base in cls.__mro__[1:]}
    unpinned = versioned - bases - {cls for cls, _ in build_cases().values()}
    # The values of an Embedding are the user's own.
    assert {cls.__name__ for cls in unpinned} == {"PrecomputedEmbedding"}


if __name__ == "__main__":
    pins = json.loads(PINS_PATH.read_text())
    for name, (cls, compute) in build_cases().items():
        if pins.get(name, {}).get("version") != cls.version:
            pins[name] = compute_pin(cls, compute)
    lines = [f"  {json.dumps(name)}: {json.dumps(pins[name])}" for name in build_cases()]
    PINS_PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")
