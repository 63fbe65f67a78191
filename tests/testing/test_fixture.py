"""`forebay_inline`, as users run it. Its use with a SQLAlchemy connection is in tests/orm."""

import os
import re
import subprocess
import sys
from pathlib import Path

from tests import needs

ROOT = Path(__file__).parents[2]


def test_a_django_projects_tests(tmp_path):
    needs.module("pytest_django")
    files = [ROOT / "examples/page_views/test_views.py", Path(__file__).parent / "projects/django_cases.py"]
    options = ["-rfE", "-p", "no:cacheprovider", "--noconftest", "--import-mode=importlib"]
    environment = {"PYTHONPATH": str(ROOT / "examples"), "DJANGO_SETTINGS_MODULE": "page_views.settings"}
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *options, *files],
        cwd=tmp_path,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert re.findall(r"^(?:FAILED|ERROR) \S+::(\w+)", done.stdout, re.M) == [
        "test_fails_on_a_dead_letter",
        "test_fails_without_the_expected_dead_letter",
    ], done.stdout + done.stderr
    assert "2 failed, 9 passed" in done.stdout
    assert re.search(r"'member_id': 404.*foreign key", done.stdout)
    assert list(tmp_path.iterdir()) == []  # no spool and no database


def test_the_testing_package_needs_neither_pytest_nor_an_orm():
    code = "import sys, forebay.testing; assert not {'pytest', 'django', 'sqlalchemy'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True)
