"""The ownership rules of docs/internals/architecture.md that import-linter cannot check."""

import ast
import re
from pathlib import Path

import pytest

import forebay

SOURCE = Path(forebay.__file__).parent
CORE = SOURCE / "engine" / "core"


def foreign_assignments(code):
    """Assignments to an attribute of one of the core's objects, or of another part reached through `self`."""
    owners = r"self\.|(core|state|counters|admission|scheduler|results|replay|lane|call|batch|job|engine)\b"
    return [
        ast.unparse(node)
        for node in ast.walk(ast.parse(code))
        if isinstance(node, ast.Attribute)
        and isinstance(node.ctx, ast.Store | ast.Del)
        and re.match(owners, ast.unparse(node.value))
    ]


def test_the_check_finds_an_assignment_to_the_state():
    assert foreign_assignments("self.x = self._core.state.held = 1") == ["self._core.state.held"]


def test_no_part_assigns_to_the_core_or_to_another_part():
    files = [*SOURCE.glob("*batcher.py"), *set(SOURCE.glob("engine/**/*.py")) - set(CORE.rglob("*.py"))]
    assert [found for file in files for found in foreign_assignments(file.read_text())] == []


@pytest.mark.parametrize("module", ["time", "threading", "_thread", "asyncio", "os", "logging"])
def test_the_core_has_no_clock_thread_or_io(module):
    pattern = rf"^\s*(import|from) {module}\b"
    assert [file.name for file in CORE.rglob("*.py") if re.search(pattern, file.read_text(), re.M)] == []


def test_only_process_and_integrations_name_a_server():
    naming = {
        file for file in SOURCE.rglob("*.py") if re.search("uwsgi|uvicorn|gevent", file.read_text(), re.I)
    }
    assert {file.relative_to(SOURCE).parts[0] for file in naming} <= {"process", "integrations"}
