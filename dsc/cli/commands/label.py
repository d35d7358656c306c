"""`dsc label`."""

import os
import sys
import threading
import time
import webbrowser
from collections import Counter
from contextlib import suppress

from dsc.api.label import open_labelling_server
from dsc.api.options import LabelOptions
from dsc.cli.text import print_line
from dsc.pipeline.active_learning import SKIPPED
from dsc.report.labelling import format_train_command
from dsc.storage.urls import format_count, redact_url


def run_command(options: LabelOptions) -> None:
    with open_labelling_server(options) as server, suppress(KeyboardInterrupt):
        print_line(f"Label the images at {server.url}")
        print_line("Press Ctrl+C when you have finished.")
        sys.stdout.flush()
        if not options.no_browser and _has_graphical_browser():
            threading.Thread(target=webbrowser.open, args=[server.url], daemon=True).start()
        server.code_images()
        while True:
            time.sleep(1)
    counts = Counter(server.label_file.read_decisions().values())
    del counts[SKIPPED]
    print_line(
        f"{redact_url(options.out)} has {format_count(counts.total(), 'label')} in "
        f"{format_count(len(counts), 'class')}. Run the same command to go on."
    )
    if len(counts) > 1:
        print_line(f"To train: {format_train_command(options.out)}")


def _has_graphical_browser() -> bool:
    """Without a display, `webbrowser` would start a text browser in this terminal."""
    names = "BROWSER", "DISPLAY", "WAYLAND_DISPLAY"
    return sys.platform in ("darwin", "win32") or any(map(os.environ.get, names))
