"""`dsc select`."""

import sys

from dsc.api.options import SelectOptions
from dsc.api.select import run_selection
from dsc.cli.printing import print_plan
from dsc.cli.text import print_json, print_line
from dsc.runtime.display import escape_control_characters
from dsc.storage.csv_output import write_csv
from dsc.storage.urls import format_count, redact_url


def run_command(options: SelectOptions) -> None:
    result = run_selection(options)
    if not isinstance(result, dict):
        print_plan(result, options.json_output)
        return
    paths, output_path = list(result.values()), options.out and redact_url(options.out)
    if options.json_output:
        print_json({"out": output_path, "paths": paths})
    elif output_path:
        print_line(f"Wrote {output_path}: {format_count(len(paths), 'image')} to label next.")
    else:
        cells = map(escape_control_characters, paths) if sys.stdout.isatty() else paths
        write_csv(sys.stdout, ["path"], zip(cells))
