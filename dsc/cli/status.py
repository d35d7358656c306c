"""Conversion of exceptions and signals to one error message and an exit status."""

import errno
import io
import logging
import math
import os
import signal
import socket
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from dsc.errors import InputError
from dsc.runtime import address_space
from dsc.runtime.display import print_to_stderr
from dsc.runtime.failures import ClusterError
from dsc.storage.retries import TransientStorageError
from dsc.storage.urls import describe_error, redact_url

RESUME_HINT = "Finished work is kept: run the same command to go on."
_INTERRUPT_GRACE_SECONDS = 4
_SEMAPHORE_FILTER = "ignore:resource_tracker:UserWarning"


@contextmanager
def exit_on_error() -> Iterator[None]:
    """Report an exception and exit: with 2 for invalid input, 130 for an interrupt, else 1."""
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    _prepare_streams()
    try:
        if address_space.get_address_space_limit() < math.inf:
            address_space.limit_virtual_memory()
            # A library that runs out of memory may hang holding the GIL, which blocks handlers.
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        with _enforce_interrupt_timeout():
            yield
        sys.stdout.flush()
    except InputError as error:
        _exit_with_message(2, f"Error: {error}")
    except KeyboardInterrupt:
        _exit_with_message(130, f"Interrupted. {RESUME_HINT}")
    except BrokenPipeError:
        # The reader, such as `head`, closed the pipe. The flush at exit would raise again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except (ClusterError, TransientStorageError) as error:
        _exit_with_message(1, f"Error: {error} {RESUME_HINT}")
    except MemoryError:
        _exit_with_message(1, f"Error: out of memory. {RESUME_HINT}")
    except OSError as error:
        path_suffix = f" ({redact_url(error.filename)})" if isinstance(error.filename, str) else ""
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            _exit_with_message(
                1, f"Error: the disk is full{path_suffix}. Free some space. {RESUME_HINT}"
            )
        _exit_with_message(
            1,
            f"Error: "
            f"{describe_error(error) if error.errno else redact_url(str(error))}{path_suffix}.",
        )
    except Exception as error:
        if os.environ.get("DSC_TRACEBACK"):
            raise
        error_context = "".join(f" {note}" for note in getattr(error, "__notes__", ()))
        description = f"{type(error).__name__}{error_context}: {redact_url(str(error)).rstrip('.')}"
        _exit_with_message(1, f"Error: {description}. Set DSC_TRACEBACK=1 to see where.")
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


@contextmanager
def _enforce_interrupt_timeout() -> Iterator[None]:
    """Terminate the process if the block still runs after the grace period of SIGINT or SIGTERM.

    Python runs signal handlers only between calls, and a compiled call can take minutes, so a
    watchdog thread exits instead. The store is consistent at all times, and the workers exit too.
    """
    wakeup_reader, wakeup_writer = socket.socketpair()
    wakeup_writer.setblocking(False)
    finished = threading.Event()

    def watch_signals() -> None:
        with wakeup_reader:
            while signal_byte := wakeup_reader.recv(1):
                if signal_byte[0] in (signal.SIGINT, signal.SIGTERM) and not finished.wait(
                    _INTERRUPT_GRACE_SECONDS
                ):
                    print_to_stderr(f"Interrupted. {RESUME_HINT}")
                    os._exit(130)

    previous_wakeup_fd = signal.set_wakeup_fd(wakeup_writer.fileno())
    threading.Thread(target=watch_signals, daemon=True).start()
    try:
        yield
    finally:
        finished.set()
        signal.set_wakeup_fd(previous_wakeup_fd)
        wakeup_writer.close()


def _prepare_streams() -> None:
    # A closed stream is None. Unless reopened, its descriptor would be reused by the next open().
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
            os.set_inheritable(getattr(sys, name).fileno(), True)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    # An unreadable image is reported once, with its path, which the decoders' warnings omit.
    warnings.filterwarnings("ignore", module="PIL")
    logging.getLogger("tifffile").disabled = True
    os.environ.setdefault("OPENCV_LOG_LEVEL", "SILENT")
    # After a forced exit, multiprocessing's resource tracker, a child process, removes the local
    # cluster's semaphores as intended, but warns that they leaked.
    warning_filters = [*filter(None, os.environ.get("PYTHONWARNINGS", "").split(","))]
    if _SEMAPHORE_FILTER not in warning_filters:
        os.environ["PYTHONWARNINGS"] = ",".join([*warning_filters, _SEMAPHORE_FILTER])


def _exit_with_message(exit_code: int, message: str) -> NoReturn:
    print_to_stderr(message)
    sys.exit(exit_code)
