"""Compare dsc's speed with its peers'. Print one Markdown table per part.

    python -m benchmarks.speed DATA [PART ...] [--peer-python PATH] [--baseline CHECKOUT]

docs/performance.md names the image sets in DATA, and the peers. Run nothing else meanwhile.
"""

import argparse
import inspect
import sys
import time
import traceback
from pathlib import Path

from benchmarks.markdown_tables import format_table, replace_table
from benchmarks.speed import classifying, coding, commands, describing, steps
from benchmarks.speed.harness import BenchmarkInputs, describe_hardware
from dsc.thread_limits import limit_to_one_thread

DOCUMENTED_PARTS = {
    "first": commands.measure_first_run,  # must precede any other command
    "large": commands.measure_large_jobs,
    "small": commands.measure_small_jobs,
    "bands": commands.measure_bands,
    "scene15": commands.measure_scene15,
    "steps": steps.measure_steps,
}
PARTS = DOCUMENTED_PARTS | {
    "sift": describing.measure_sift,
    "coders": coding.measure_coders,
    "dictionary": coding.measure_dictionary_learning,
    "estimators": classifying.measure_estimators,
}


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", choices=PARTS, help="by default, all")
    parser.add_argument("--peer-python", default=sys.executable, help="an interpreter with SPAMS")
    parser.add_argument("--baseline", type=Path, help="a checkout of another commit to time too")
    parser.add_argument("--update-docs", action="store_true", help="replace the manual's tables")
    parser.add_argument("--smoke-test", action="store_true", help="use only a few images")
    return parser.parse_intermixed_args()


def main():
    arguments, failed_parts = parse_arguments(), []
    print(describe_hardware())
    with BenchmarkInputs(
        arguments.data, arguments.baseline, arguments.peer_python, arguments.smoke_test
    ) as inputs:
        for name in [name for name in PARTS if name in (arguments.parts or PARTS)]:
            print(f"\n`{name}`: {inspect.getdoc(PARTS[name])}\n", flush=True)
            start = time.perf_counter()
            try:
                with limit_to_one_thread():
                    rows = list(PARTS[name](inputs))
            except Exception:  # continue with the other parts
                traceback.print_exc()
                failed_parts.append(name)
                continue
            print(f"{format_table(rows)}\n\nTook {time.perf_counter() - start:.0f} s.", flush=True)
            if arguments.update_docs and name in DOCUMENTED_PARTS:
                rows = [{k: v for k, v in row.items() if "baseline" not in k} for row in rows]
                replace_table(f"speed-{name}", format_table(rows))
    sys.exit(f"Failed: {', '.join(failed_parts)}" if failed_parts else None)


if __name__ == "__main__":
    main()
