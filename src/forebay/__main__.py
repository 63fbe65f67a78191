"""`python -m forebay`, and the `forebay` command."""

import gc
import sys
from collections.abc import Callable
from importlib import import_module


def run() -> None:
    # click ends a command quietly on Ctrl-C, but most of the start-up is the imports before it can.
    try:
        _import_command()(prog_name="forebay")
    except KeyboardInterrupt:
        sys.exit("Aborted!")
    except ImportError as error:
        if error.name != "fcntl":
            raise
        sys.exit(f"Error: {error}")


def _import_command() -> Callable[..., object]:
    """Keep the garbage collector from searching forebay's modules, which is a quarter of a short run.

    A user's module is imported later, so its objects are collected as usual.
    """
    gc.disable()
    from forebay.cli import COMMANDS, main

    if sys.argv[1:] and sys.argv[1] in COMMANDS:
        import_module(f"forebay.cli.{sys.argv[1]}")
    gc.freeze()
    gc.enable()
    return main


if __name__ == "__main__":
    run()
