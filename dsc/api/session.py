"""Job creation from command options, and validation of the job's output paths."""

import os
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from itertools import permutations
from pathlib import Path, PurePath, PurePosixPath

from dsc.api.options import LabelledImageOptions, RunOptions
from dsc.datasets.manifest import Manifest
from dsc.datasets.path_list import PathList
from dsc.errors import InputError
from dsc.runtime.cluster_config import ClusterConfig
from dsc.runtime.display import create_python_observer
from dsc.runtime.job import Job
from dsc.storage import format_marker
from dsc.storage.csv_output import is_label_file
from dsc.storage.outputs import check_output_location, is_unmodified_output, save_bytes
from dsc.storage.urls import get_filesystem, is_url, make_absolute_path, redact_url
from dsc.units import format_bytes
lazy from dsc.api.inputs import list_images

_OUTPUT_FIELDS = "out", "counts", "maps", "report", "dask_report", "store"


class OutputFile:
    """An output file. Without `force`, it replaces only an unedited output of the same producer.

    The producer is the command together with the flag of `field_name`, which names the file.
    """

    def __init__(self, options: RunOptions, field_name: str = "out") -> None:
        self.url, self.force = make_absolute_path(getattr(options, field_name)), options.force
        self.flag = flag = options.get_display_name(field_name)
        # Dask's performance report is the same kind of file for every command.
        self.producer = flag if field_name == "dask_report" else f"{options.command} {flag}"
        self.input_paths = options.get_input_paths()
        self.check_writable()

    def check_writable(self) -> None:
        """Raise InputError unless the file may be written now."""
        fs, path = get_filesystem(self.url)
        name = redact_url(self.url)
        check_output_location(self.url)
        if fs.isdir(path):
            raise InputError(f"{name} is a folder. Give the name of a file.")
        if is_label_file(self.url):
            raise InputError(f"{name} holds the decisions of `dsc label`. Choose another name.")
        if self.force or not fs.exists(path):
            return
        if _resolve_path(self.url) in map(_resolve_path, self.input_paths):
            raise InputError(f"{name} is an input. Choose another name, or add --force.")
        if not is_unmodified_output(self.url, self.producer):
            raise InputError(
                f"{name} exists, and was edited or not written by dsc as this command's "
                f"{self.flag}. Choose another name, or add --force."
            )


def _resolve_path(path: str | os.PathLike[str]) -> PurePath:
    """Return a path or URL in a form that can be compared, with symbolic links resolved."""
    location = make_absolute_path(path)
    return PurePosixPath(location) if is_url(location) else Path(os.path.realpath(location))


def _check_outputs(options: RunOptions) -> None:
    """Raise InputError if an output is not writable, is another's path, or is below a file."""
    names = [name for name in _OUTPUT_FIELDS if getattr(options, name, None)]
    directories = {"store", "maps", "out"} if options.out_is_directory else {"store", "maps"}
    paths = {name: _resolve_path(getattr(options, name)) for name in names}
    for parent, child in permutations(names, 2):
        if paths[child].is_relative_to(paths[parent]):
            parent_flag, child_flag = map(options.get_display_name, (parent, child))
            if paths[parent] == paths[child]:
                raise InputError(f"{parent_flag} and {child_flag} must be different paths.")
            if parent not in directories:
                raise InputError(
                    f"{child_flag} cannot be inside {parent_flag}, which names a file."
                )
    for name in names:
        if name not in directories:
            OutputFile(options, name)
    if options.store:
        format_marker.check_writable(make_absolute_path(options.store), "store")


@contextmanager
def open_job(options: RunOptions) -> Iterator[Job]:
    """Check the output paths, and yield the job of a command or a Python call."""
    _check_outputs(options)
    cluster_config = ClusterConfig(
        client=options.client,
        scheduler=options.scheduler,
        workers=options.workers,
        # Workers import the main script again, and a user's script may have no main guard.
        allow_local_cluster=options.command_line is not None,
        performance_report=options.dask_report,
        slurm=options.slurm,
    )
    observer = options.observer or create_python_observer(options.progress)
    with Job(options.store, cluster_config, observer, options.seed, options.store_limit) as job:
        yield job
    if job.has_opened_store:
        job.show_info(
            f"Store: {redact_url(job.store.url)} ({format_bytes(job.store.get_size())}; `dsc "
            f"prune` frees it)"
        )


def list_input_images(options: LabelledImageOptions, classes: Collection[str] = ()) -> Manifest:
    """List a command's labelled images. `classes` are a saved model's, if it is tested on them."""
    images, labels, group, groups = options.images, options.labels, options.group, options.groups
    if getattr(options, "tile", None) and getattr(options, "regions", None) is None:
        raise InputError("In training, --tile is the window of --regions, which is not given.")
    return list_images(
        images,
        labels,
        group=group,
        groups=groups,
        options=options.input_options,
        known_classes=classes,
        regions=getattr(options, "regions", None),
        unmarked=getattr(options, "unmarked", None),
    )


def show_listing_messages(job: Job, listing: Manifest | PathList) -> None:
    """Show how the images were found, and the warnings from listing them."""
    for info_message in listing.remarks:
        job.show_info(info_message)
    for warning in listing.notes:
        job.show_warning(warning)


def save_report(job: Job, options: RunOptions, render_page: Callable[[str], str]) -> None:
    """Write the HTML report. `render_page` receives the command line, or "" for a Python call."""
    assert options.report
    with job.open_stage("Writing the report"):
        text = job.run_with_retries(lambda: render_page(options.command_line or ""))
        output = OutputFile(options, "report")
        save_bytes(output.url, text.encode(errors="backslashreplace"), output.producer)
    job.show_info(f"Report: {redact_url(options.report)}")
