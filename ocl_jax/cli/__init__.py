"""The `ocl-jax` command: picks a verb, and turns what goes wrong into one line."""

import contextlib
import errno
import importlib
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence

import ocl_jax
from ocl_jax.cli import process
from ocl_jax.cli.parser import HelpShown
from ocl_jax.errors import UserError, describe, reporting_os_errors

__all__: list[str] = []

_VERBS = {
    "train": "run a config, or continue its run",
    "evaluate": "score a finished run, clean and under attack, or a classifier on test images",
    "sweep": "run a paper's table, or a grid of configs and seeds",
    "report": "turn results into tables and plots",
    "update": "make or update a classifier of your own images",
    "predict": "classify images, and flag the unknown ones",
    "discover": "find the classes to label next",
    "export": "write a classifier for serving",
}
_ON_CONTENTS = {
    "classes": "list a classifier's classes",
    "images": "list its stored images, or those whose labels may be wrong",
    "rename": "rename a class",
    "merge": "make one class of several",
    "remove": "remove classes or images",
    "erase": "remove images from its history too",
    "corrections": "list the changes that outlast later deliveries",
    "revoke": "take such changes back",
}
_ALL_VERBS = _VERBS | _ON_CONTENTS
_RESUMABLE = ("train", "sweep", "update")
_BROKEN_PIPE = 141  # 128 + SIGPIPE, which Windows lacks.


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a verb and returns the exit status: 1 for a bad input, 128 + N after signal N."""
    verb, *rest = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    try:
        if verb == "--version":
            print(ocl_jax.__version__)
        elif verb in ("-h", "--help"):
            print("usage: ocl-jax VERB [--help]\n")
            print("\n".join(f"  {name:<11}  {purpose}" for name, purpose in _ALL_VERBS.items()))
        elif verb in _ALL_VERBS:
            process.prepare()
            command = _command(verb)
            with _reporting_machine_faults():
                command(rest)
            if arguments is None and "--rollback" in rest:
                # A kill while Python shuts down would pass for a failure, and invite a second one.
                sys.stdout.flush()
                os._exit(0)
        elif verb in ("history", "rollback"):
            raise UserError(f"that is an option of update: ocl-jax update MODEL --{verb}")
        else:
            raise UserError(f"there is no verb {verb!r}; the verbs are {', '.join(_ALL_VERBS)}")
    except HelpShown:
        pass
    except BrokenPipeError:  # The reader, such as `head`, has had enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt as stop:
        advice = "; the same command continues the run" if verb in _RESUMABLE else ""
        print(f"{str(stop) or 'stopped'}{advice}", file=sys.stderr)
        return 128 + getattr(stop, "number", signal.SIGINT)
    return 0


def _command(verb: str) -> Callable[[Sequence[str]], None]:
    """Imported only now: JAX takes seconds to load, and must see the process's settings."""
    module, function = ("contents", verb) if verb in _ON_CONTENTS else (verb, "main")
    return getattr(importlib.import_module(f"ocl_jax.cli.{module}"), function)


@contextlib.contextmanager
def _reporting_machine_faults() -> Iterator[None]:
    """Turns what any verb may meet into a `UserError`: a bad path, no accelerator, no memory."""
    from ocl_jax import _backend

    with reporting_os_errors("a file"):
        try:
            yield
        except (AssertionError, MemoryError, RuntimeError) as error:
            if isinstance(error, MemoryError) or str(error).startswith("RESOURCE_EXHAUSTED"):
                raise UserError(
                    f"there is not enough memory ({describe(error)}); "
                    "use smaller batches, images or networks, or a larger machine"
                ) from error
            cause = error.__context__
            if isinstance(cause, OSError) and cause.errno == errno.ELOOP:
                raise cause from None  # Before Python 3.13, `Path.resolve` hides it.
            _backend.local_devices()
            raise
