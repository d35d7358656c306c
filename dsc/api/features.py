"""`dsc features`: the export of a model's features for new images."""

from dsc.api.options import FeaturesOptions
from dsc.api.session import open_job, show_listing_messages
from dsc.datasets.listing import list_unlabelled_images
from dsc.datasets.sources import SkippedImage
from dsc.model.model import Model
from dsc.pipeline.stages.prediction import extract_stored_features
from dsc.storage import format_marker
from dsc.storage.urls import make_absolute_path, remove_credentials
lazy from dsc.cache.export import export_features


def save_features(options: FeaturesOptions) -> tuple[tuple[int, int], list[SkippedImage]]:
    """Run `dsc features`. Return the shape (image, feature) and the unreadable images."""
    output_url = make_absolute_path(options.out)
    manifest = list_unlabelled_images(options.sources, options.input_options)
    format_marker.check_writable(output_url, "features", options.force)
    model = Model.load(options.model)

    def run_export() -> tuple[tuple[int, int], list[SkippedImage]]:
        table, image_indices, skipped = extract_stored_features(job, model, manifest.paths)
        paths = [remove_credentials(manifest.paths[index]) for index in image_indices]
        with job.open_stage("Exporting features"):
            export_features(output_url, paths, table.length, table.read, options.force)
        return (len(paths), table.length), skipped

    with open_job(options) as job:
        show_listing_messages(job, manifest)
        return job.run_with_retries(run_export)
