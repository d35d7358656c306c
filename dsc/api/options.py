"""One options model for each command.

The command line, the Python keywords, the config keys and a report's command are derived from
these models. `dsc --help` imports this module, so it must not import NumPy.
"""

import inspect
import os
import re
from collections.abc import Callable, Iterable
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ValidationInfo,
    field_validator,
    model_validator,
)

from dsc.datasets.tables.options import InputOptions
from dsc.errors import InputError
from dsc.options import Option, Options, PathText, Text, define_option
lazy from dsc.api.config import CLUSTER_FIELDS, merge_config, read_config
lazy from dsc.cache.size_limit import parse_size_limit
lazy from dsc.storage.output_formats import check_output_format


def _convert_to_list(value: Any) -> list[Any]:
    """Split comma-separated text, and wrap a scalar in a list."""
    if isinstance(value, str):
        return [item.strip() for item in value.split(",") if item.strip()] or [value]
    return list(value) if isinstance(value, Iterable) else [value]


def _get_single_item(value: Any, info: ValidationInfo) -> Any:
    if len(items := _convert_to_list(value)) != 1:
        raise InputError(
            f"Give one --{info.field_name}, not {len(items)}. `dsc evaluate` compares."
        )
    return items[0]


def _check_noise_rate(rate: float) -> float:
    if not 0 <= rate < 1:
        raise InputError(f"--label-noise is a rate from 0 to below 1, such as 0.3; not {rate:g}.")
    return rate


def _check_false_positive_rate(rate: float) -> float:
    if not 0 < rate < 1:
        raise InputError(f"--false-positive-rate is between 0 and 1, such as 0.05; not {rate:g}.")
    return rate


type CommaList[Item] = Annotated[list[Item], BeforeValidator(_convert_to_list)]
SingleName = Annotated[str, BeforeValidator(_get_single_item)]
NoiseRate = Annotated[float, AfterValidator(_check_noise_rate)]
FalsePositiveRate = Annotated[float, AfterValidator(_check_false_positive_rate)]
IGNORE_CASE = BeforeValidator(lambda text: text.strip().lower() if isinstance(text, str) else text)

# Options that several commands have, but not through a base class.
_JSON = define_option("", "Print the result as one JSON object.", False, name="json")
_UNLABELLED = define_option(
    "IMAGES",
    "Images without labels to learn from. May be repeated.",
    is_repeatable=True,
    is_path=True,
)
_FEATURES = define_option(
    "F.npy", "Your own embeddings, in the CSV's order.", in_config=False, is_input=True
)


def _define_output(metavar: str, help: str, **attributes: Any) -> Any:
    return define_option(metavar, help, in_config=False, is_output=True, **attributes)


def _define_argument(metavar: str, help: str, default: Any = ..., **attributes: Any) -> Any:
    return define_option(metavar, help, default, is_positional=True, **attributes)


class CommandOptions(Options):
    """The base of a command's model. A subclass's docstring is the command's help text."""

    command: ClassVar[str] = ""  # also names its module in `dsc.cli.commands`
    example: ClassVar[str] = ""  # arguments, for `--help`
    hidden_flags: ClassVar[tuple[str, ...]] = ()  # inherited fields that have no flag

    @classmethod
    def get_command_line_options(cls) -> dict[str, Option]:
        """Return the command's positional arguments and then its flags, by field name."""
        options = sorted(cls.get_options().items(), key=lambda item: not item[1].is_positional)
        return {
            name: option
            for name, option in options
            if option.has_flag and name not in cls.hidden_flags
            if "labels" in cls.model_fields or not option.needs_labels
        }

    @model_validator(mode="after")
    def _check_output_formats(self) -> Self:
        for name, option in self.get_options().items():
            if option.is_output and (path := getattr(self, name)):
                check_output_format(f"--{option.name}", path, option.metavar)
        return self


class RunOptions(CommandOptions):
    """The options of every command that runs a job."""

    out_is_directory: ClassVar[bool] = False

    config: PathText | None = define_option(
        "F.toml",
        "Options from a file, or a named protocol.",
        in_config=False,
        is_input=True,
        is_reproduced=False,
    )
    seed: int = define_option(
        "N", "The seed of every random choice. [default: 0]", 0, bounds=(0, 2**31 - 1)
    )
    store: PathText | None = define_option(
        "DIR_OR_URL", "The cache of intermediate results.", is_path=True
    )
    store_limit: float | None = define_option("SIZE", "The store's largest size: 50GB, or none.")
    workers: int | None = define_option(
        "N", "Start a local cluster of N processes.", bounds=(1, 1024)
    )
    scheduler: str | None = define_option("ADDRESS", "Use a running Dask cluster.")
    slurm: dict[str, Any] | None = define_option(
        "TABLE", "SLURMCluster's keywords.", has_flag=False
    )
    report: PathText | None = _define_output("F.html", "Write a page that opens offline.")
    dask_report: PathText | None = _define_output("F.html", "Save Dask's performance report.")
    dry_run: bool = define_option("", "Print the plan and its estimates, and stop.", False)
    json_output: bool = _JSON
    force: bool = define_option(
        "", "Overwrite files that dsc did not write.", False, is_reproduced=False
    )
    out: PathText | None = None  # each command declares its own
    client: Any = None  # a `distributed.Client`
    progress: bool | None = None
    observer: Any = None  # receives progress, notes and warnings
    command_line: str | None = None  # shown in reports; None unless the caller is the CLI

    @classmethod
    def resolve_values(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Return the given values, merged over those in their config file."""
        values = super().resolve_values(values)
        if not isinstance(path := values.get("config"), str | os.PathLike):
            return values
        config_values = read_config(os.fspath(path), [*COMMANDS, cls])
        return super().resolve_values(merge_config(config_values, values, cls.model_fields))

    @field_validator("store_limit", mode="before")
    @classmethod
    def _parse_store_limit(cls, limit: Any) -> float:
        return parse_size_limit(limit)

    @model_validator(mode="after")
    def _check_cluster(self) -> Self:
        names = sorted(self.model_fields_set & CLUSTER_FIELDS - {"slurm"})
        if len(names) > 1:
            raise InputError(f"Give --{names[0]} or --{names[1]}, not both.")
        if names and self.slurm is not None:
            raise InputError("A config file with [slurm] cannot also have workers or scheduler.")
        return self

    def get_input_paths(self) -> list[str | os.PathLike[str]]:
        """Return the paths that the command reads, which an output must not replace."""
        paths: list[Any] = []
        for name, option in self.get_options().items():
            if option.is_input:
                value = getattr(self, name)
                paths += value if option.is_repeatable else [value]
        return [path for path in paths if isinstance(path, str | os.PathLike)]


class ImageOptions(InputOptions, RunOptions):
    """The options of every command that reads images."""

    @property
    def input_options(self) -> InputOptions:
        """Return only the fields that control how a data set is read."""
        return self.convert_to(InputOptions)


class MethodOptions(Options):
    """A method and its settings."""

    method: SingleName | None = define_option("NAME", "See `dsc methods`. [default: residual]")
    settings: dict[str, Any] = define_option(
        "KEY=VALUE", "Change a setting. May be repeated.", {}, name="set", is_repeatable=True
    )


class DetectionOptions(Options):
    """The decision threshold of an anomaly detector or a two-class model."""

    normal_label: Text | None = define_option(
        "LABEL", "The class of the normal, or negative, images."
    )
    false_positive_rate: FalsePositiveRate | None = define_option(
        "RATE", "The fraction of normal images that may be flagged, such as 0.05."
    )


class RegionOptions(Options):
    """Labels that apply to regions of the images."""

    regions: Any = define_option(
        "MASKS_OR_FILE",
        "Label regions by masks, COCO, GeoJSON or GIS files.",
        is_path=True,
        is_input=True,
    )
    unmarked: Annotated[Literal["background", "unlabelled"], IGNORE_CASE] | None = define_option(
        "background|unlabelled", "What the area outside every region is."
    )
    tile: int | None = define_option(
        "PIXELS", "The window around a region's pixel. [default: tuned]", bounds=(8, 8192)
    )


class LabelledImageOptions(MethodOptions, ImageOptions):
    """The options of every command that learns from labelled images."""

    images: Any = _define_argument(
        "IMAGES", "A folder of class folders, a label table, or a .zip.", is_input=True
    )
    labels: Any = None
    group: str | None = define_option(
        "REGEX|none", "Paths with the same capture stay together in splits."
    )
    groups: Any = None


class InferenceOptions(ImageOptions):
    """The options of every command that applies a trained model to images."""

    model: Any = _define_argument("MODEL", "A model that `dsc train` saved.")
    sources: list[str] = _define_argument(
        "IMAGES...", "Images, folders, tables or .zip files.", is_repeatable=True, is_input=True
    )


class DemoOptions(MethodOptions, RunOptions):
    """Train and predict on built-in images, with no network."""

    command = "demo"
    example = "--out demo"
    hidden_flags = ("dask_report", "dry_run")

    # The demo refuses a directory that it has filled, so a repeated run must omit --out.
    out: PathText | None = _define_output(
        "DIR", "Keep the images and the model here.", is_reproduced=False
    )


class TrainOptions(DetectionOptions, RegionOptions, LabelledImageOptions):
    """Learn a model from labelled images."""

    command = "train"
    example = "photos --out model"
    out_is_directory = True

    out: PathText | None = _define_output(
        "MODEL", "The folder or URL to save the model to.", is_required=True
    )
    repair: SingleName | None = define_option(
        "NAME", "Repair the labels first: trust, sipb or rgc."
    )
    dictionary: PathText | None = define_option(
        "MODEL", "Reuse its features: only new images are coded.", in_config=False
    )
    unlabelled: Any = _UNLABELLED


class PredictOptions(DetectionOptions, InferenceOptions):
    """Label images: path, label, its probability, and whether the image is unfamiliar."""

    command = "predict"
    example = "model new-photos --top 3 --out labels.csv"
    hidden_flags = ("seed",)

    out: PathText | None = _define_output("F.csv", "Where to write. [default: standard output]")
    top: int = define_option(
        "K", "Output the K most probable classes.", 1, bounds=(1, None), in_config=False
    )
    tile: int | None = define_option(
        "PIXELS", "Label large images in tiles of this size.", bounds=(8, 8192), in_config=False
    )
    maps: PathText | None = _define_output("DIRECTORY", "Write a TIFF map of each image.")
    stride: int | None = define_option(
        "PIXELS", "The distance between a map's windows.", bounds=(1, 8192), in_config=False
    )
    counts: PathText | None = _define_output("F.csv", "Estimate each class's count in each group.")
    group: str | None = define_option("REGEX", "Paths with the same capture are counted together.")
    priors: Annotated[Literal["uniform", "training", "estimated"], IGNORE_CASE] = define_option(
        "uniform|training|estimated", "The class proportions that scores assume.", "uniform"
    )


class ComparisonOptions(Options):
    """The options of `evaluate` that control training, and so cannot go with `model`."""

    method: Any = define_option("A,B", "Methods to compare: see `dsc methods`.")
    train_per_class: int | None = define_option(
        "N", "Train on N per class, test on the rest.", bounds=(1, 10**9)
    )
    repeats: int | None = define_option(
        "R", "The number of random splits. [default: 10]", bounds=(1, 1000)
    )
    folds: int | None = define_option(
        "K", "Cross-validate on K folds. [default: 5]", bounds=(2, 100)
    )
    test: Any = define_option("IMAGES", "Test on these images.", is_path=True, is_input=True)
    split: Annotated[Literal["random", "first"], IGNORE_CASE] = define_option(
        "random|first", "first: each class's first N by name train.", "random"
    )
    grid: dict[str, CommaList[Any]] = define_option(
        "KEY=V1,V2", "Try each value of a setting. May be repeated.", {}, is_repeatable=True
    )
    label_noise: CommaList[NoiseRate] | None = define_option(
        "P1,P2", "Corrupt this fraction of the training labels."
    )
    noise_kind: Annotated[Literal["random", "pair"], IGNORE_CASE] = define_option(
        "random|pair", "A corrupted label becomes any other, or the next.", "random"
    )
    repair: CommaList[str] | None = define_option(
        "A,B", "Repairs to compare: none, trust, sipb, rgc."
    )
    features: Any = _FEATURES
    unlabelled: Any = _UNLABELLED


class EvaluateOptions(ComparisonOptions, DetectionOptions, RegionOptions, LabelledImageOptions):
    """Measure and compare methods on identical splits."""

    command = "evaluate"
    example = "photos --method residual,llc --train-per-class 30"

    out: PathText | None = _define_output("F.csv", "Write a row for each variant and split.")
    model: Any = define_option("MODEL", "Score a saved model instead.", in_config=False)

    @model_validator(mode="after")
    def _check_saved_model(self) -> Self:
        for name in MethodOptions.model_fields | ComparisonOptions.model_fields:
            if self.model is not None and name in self.model_fields_set:
                flag = self.get_display_name(name)
                raise InputError(
                    f"--model scores a saved model as it is, and cannot go with {flag}."
                )
        return self


class CleanOptions(LabelledImageOptions):
    """Find wrong labels and suggest the right ones."""

    command = "clean"
    example = "photos --out labels.csv --report review.html"

    out: PathText | None = _define_output(
        "F.csv", "Every image with its suggested label.", is_required=True
    )
    repair: SingleName = define_option("NAME", "trust, sipb or rgc. [default: trust]", "trust")
    features: Any = _FEATURES


class PoolOptions(MethodOptions, ImageOptions):
    """The options of every command that chooses images to label."""

    images: Any = _define_argument(
        "IMAGES", "The images to choose from: a folder, a table or a .zip.", is_input=True
    )


class SelectOptions(PoolOptions):
    """Choose the images that are most worth labelling next."""

    command = "select"
    example = "photos --labels labels.csv --image-count 50 --out next.csv"
    hidden_flags = ("report", "group_column")

    labels: Any = define_option(
        "F.csv", "The labels so far: a table, or class folders.", in_config=False, is_input=True
    )
    image_count: int = define_option(
        "N", "How many images to choose. [default: 24]", 24, bounds=(1, 100_000)
    )
    out: PathText | None = _define_output("F.csv", "Where to write. [default: standard output]")


class LabelOptions(PoolOptions):
    """Label well-chosen images in the browser."""

    command = "label"
    example = "photos --out labels.csv"
    hidden_flags = ("report", "dry_run", "json_output", "force")

    out: PathText = _define_output("F.csv", "The labels: created, or continued.", default=...)
    port: int = define_option("N", "The page's port. [default: a free one]", 0, bounds=(0, 65535))
    no_browser: bool = define_option("", "Print the page's address, but do not open it.", False)


class FeaturesOptions(InferenceOptions):
    """Export a model's pooled features, by path."""

    command = "features"
    example = "model photos --out photos.zarr"
    hidden_flags = ("seed", "report", "dry_run")
    out_is_directory = True

    out: PathText = _define_output("F.zarr", "A Zarr group that xarray opens.", default=...)


class InspectOptions(CommandOptions):
    """Show the contents of a store or model, and verify its integrity."""

    command = "inspect"
    example = "model"

    path: str | None = _define_argument("[STORE_OR_MODEL]", "[default: the default store]", None)
    json_output: bool = _JSON


class MethodsOptions(CommandOptions):
    """List every method with its settings."""

    command = "methods"
    example = "nllsc"

    name: str | None = _define_argument("[NAME]", "Explain this one's settings.", None)
    json_output: bool = _JSON


class PruneOptions(CommandOptions):
    """Free space: delete stored descriptors, codes and leftovers."""

    command = "prune"
    example = "--all"

    store: str | None = _define_argument("[STORE]", "[default: the default one]", None)
    delete_all: bool = define_option(
        "", "Delete features, dictionaries and results too.", False, name="all"
    )
    json_output: bool = _JSON


class DownloadOptions(CommandOptions):
    """Download a public image set from its owners."""

    command = "download"
    example = "eurosat --out data"

    name: str = _define_argument("NAME", "eurosat, caltech101 or caltech256.")
    out: str = _define_output("DIR", "Where to put it. [default: this folder]", default=".")


COMMANDS: tuple[type[CommandOptions], ...] = (
    *(DemoOptions, TrainOptions, PredictOptions, EvaluateOptions, CleanOptions, FeaturesOptions),
    *(SelectOptions, LabelOptions),
    *(InspectOptions, MethodsOptions, PruneOptions, DownloadOptions),
)


def expose_keywords[Function: Callable[..., Any]](
    model: type[ImageOptions],
) -> Callable[[Function], Function]:
    """Return a decorator that lists a command's own options in a function's signature.

    The function takes `(images, labels=None, **options)`. An option that its docstring omits is
    documented with its help text, before the `**options` entry.
    """

    def decorate(function: Any) -> Any:
        parameter, docstring = inspect.Parameter, inspect.getdoc(function) or ""
        signature = inspect.signature(function)
        images, labels, options = signature.parameters.values()
        documented = re.findall(r"\w+", " ".join(re.findall(r"^([\w, ]+) :", docstring, re.M)))
        keywords = []
        for name, field in model.get_ordered_fields().items():
            if name == "out" or name not in ("images", "labels", *ImageOptions.model_fields):
                keywords.append(parameter(name, parameter.KEYWORD_ONLY, default=field.default))
                if name not in documented:
                    entry = f"{name} : optional\n    {field.description}\n"
                    docstring = docstring.replace("**options\n", f"{entry}**options\n")
        function.__signature__ = signature.replace(parameters=[images, labels, *keywords, options])
        function.__doc__ = docstring
        return function

    return decorate
