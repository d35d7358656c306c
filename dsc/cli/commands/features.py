"""`dsc features`."""

from dsc.api.features import save_features
from dsc.api.options import FeaturesOptions
from dsc.cli.printing import summarize_images
from dsc.cli.text import print_json, print_line
from dsc.storage.urls import make_absolute_path, redact_url


def run_command(options: FeaturesOptions) -> None:
    (image_count, feature_count), skipped = save_features(options)
    output_path = redact_url(make_absolute_path(options.out))
    if options.json_output:
        print_json(
            {"out": output_path, "features": feature_count} | summarize_images(image_count, skipped)
        )
    else:
        print_line(
            f"Wrote {feature_count:,} features for each of {image_count:,} images to {output_path}."
        )
