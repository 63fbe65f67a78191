"""Run every benchmark, or those of the topics named: `python -m benchmarks put --rounds 3`."""

import argparse
import importlib
import pkgutil
import platform

import benchmarks

NOT_TOPICS = {"__main__", "harness", "loading", "model"}


def main() -> None:
    topics = sorted({module.name for module in pkgutil.iter_modules(benchmarks.__path__)} - NOT_TOPICS)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("topics", nargs="*", metavar="TOPIC", help=", ".join(topics))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", default="", help="only comparisons whose title has this text")
    arguments = parser.parse_args()
    print(f"Python {platform.python_version()} on {platform.machine()}, medians of {arguments.rounds} rounds")
    for topic in arguments.topics or topics:
        for comparison in importlib.import_module(f"benchmarks.{topic}").comparisons():
            if arguments.only in comparison.title:
                print(f"\n{comparison.title}", flush=True)
                for line in comparison.report(arguments.rounds):
                    print(f"  {line}", flush=True)


if __name__ == "__main__":
    main()
