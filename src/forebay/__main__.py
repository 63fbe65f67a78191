"""`python -m forebay`, and the `forebay` command."""

import sys


def run() -> None:
    # click ends a command quietly on Ctrl-C, but most of the start-up is the imports before it can.
    try:
        from forebay.cli import main

        main(prog_name="forebay")
    except KeyboardInterrupt:
        sys.exit("Aborted!")
    except ImportError as error:
        if error.name != "fcntl":
            raise
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    run()
