"""Prints pip requirements for the oldest release of each dependency that pyproject.toml allows."""

import tomllib
from itertools import chain
from pathlib import Path

# Packages of the tests that must match an old s3fs, opentelemetry-api or NumPy. Left to choose them, pip
# would search for many minutes.
COMPANIONS = ["aiobotocore==2.21.1", "boto3==1.37.1", "opentelemetry-sdk==1.30.0", "pandas==2.2.3"]

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
for requirement in chain(project["dependencies"], *project["optional-dependencies"].values()):
    if requirement.startswith(f"{project['name']}["):
        continue
    versions, separator, marker = requirement.partition(";")
    if ">=" not in versions:
        raise SystemExit(f"pyproject.toml gives no oldest version of {versions}; add one with >=")
    print(versions.replace(">=", "==") + separator + marker)
print(*COMPANIONS, sep="\n")
