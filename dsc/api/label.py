"""The implementation of `dsc label`."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from dsc.api.options import LabelOptions
from dsc.api.select import list_pool_images
from dsc.api.session import open_job
from dsc.errors import InputError
from dsc.labelling.label_file import LabelFile
from dsc.labelling.server import serve_session
from dsc.labelling.session import LabellingSession
from dsc.methods.pipeline_config import PipelineConfig
from dsc.pipeline.active_learning import run_pool_coding
from dsc.pipeline.stages.pool import ImagePool
from dsc.report.labelling import render_labelling_page
from dsc.storage.outputs import check_output_location
from dsc.storage.urls import describe_error, get_suffix, is_url, make_absolute_path, redact_url


class LabellingServer(NamedTuple):
    """A running labelling page."""

    url: str
    label_file: LabelFile
    code_images: Callable[[], None]  # blocks; the page shows images as they become ready


@contextmanager
def open_labelling_server(options: LabelOptions) -> Iterator[LabellingServer]:
    """Check the inputs of `dsc label`, and serve its page until the context exits."""
    config = PipelineConfig.from_settings(options.method, options.settings)
    label_file = _open_label_file(make_absolute_path(options.out))
    decisions = label_file.read_decisions()
    pool = ImagePool(list_pool_images(options), list(decisions), options.seed)
    session = LabellingSession(pool, label_file, options.seed)

    def code_images() -> None:
        try:
            with open_job(options.model_copy(update={"out": None})) as job:
                run_pool_coding(job, config, pool)
        except Exception as error:
            if not pool.is_ready:
                raise
            # The images that are ready can still be labelled, for instance if the store is full.
            reason = str(error) if isinstance(error, InputError) else f"{describe_error(error)}."
            session.warning = f"Coding stopped at {pool.count_ready_images():,} images: {reason}"
            job.show_warning(session.warning)
        finally:
            session.is_coding = False

    page = render_labelling_page(pool.paths[: pool.listed_count], label_file.path)
    with serve_session(session, page, options.port) as url:
        yield LabellingServer(url, label_file, code_images)


def _open_label_file(path: str) -> LabelFile:
    if is_url(path) or os.path.isdir(path) or get_suffix(path) != ".csv":
        raise InputError(
            f"--out {redact_url(path)} must name a local .csv file, such as labels.csv."
        )
    check_output_location(path)
    return LabelFile(path)
