"""Installed copies of dsc checkouts, and wall-clock timing of subprocesses."""

import compileall
import os
import shutil
import subprocess
import sys
import time
from typing import NamedTuple


class ProcessResult(NamedTuple):
    seconds: float
    stdout: str


def run_python(*arguments, executable=sys.executable, **environment):
    command, start = [executable, *map(str, arguments)], time.perf_counter()
    completed = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | environment
    )
    if completed.returncode:
        raise RuntimeError(f"{' '.join(command)} failed:\n{completed.stderr}")
    return ProcessResult(time.perf_counter() - start, completed.stdout)


class Installation:
    """A copy of a checkout's package, with the bytecode that pip would add and no kernels yet."""

    def __init__(self, checkout, directory):
        shutil.copytree(checkout / "dsc", directory / "dsc", ignore=shutil.ignore_patterns("__py*"))
        compileall.compile_dir(directory, quiet=1)
        self._directory = directory
        self._store, self._model = directory / "store", directory / "model"

    def _run_interpreter(self, *arguments, rerun_if_compiled=True):
        """Run Python with an empty store. By default, repeat a run that compiled kernels."""
        kernel_cache = self._directory / "kernels"
        environment = {"PYTHONPATH": str(self._directory), "NUMBA_CACHE_DIR": str(kernel_cache)}
        for _ in range(1 + rerun_if_compiled):
            shutil.rmtree(self._store, ignore_errors=True)
            compiled = set(kernel_cache.rglob("*.nbc"))
            result = run_python("-P", *arguments, **environment)
            if compiled == set(kernel_cache.rglob("*.nbc")):
                break
        return result

    def run_command(self, *arguments, **options):
        return self._run_interpreter("-m", "dsc", *arguments, "--store", self._store, **options)

    def run_train_command(self, images, *arguments, **options):
        return self.run_command("train", images, "--out", self._model, *arguments, **options)

    def run_predict_command(self, images):
        return self.run_command("predict", self._model, images)

    def run_fit_method(self, images):
        model = f"dsc.ImageClassifier(store={str(self._store)!r}).fit({str(images)!r})"
        return self._run_interpreter("-c", f"import dsc; {model}.save({str(self._model)!r})")

    def run_predict_method(self, images):
        model = f"dsc.load({str(self._model)!r}, store={str(self._store)!r})"
        return self._run_interpreter("-c", f"import dsc; {model}.predict({str(images)!r})")
