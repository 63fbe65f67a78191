import pytest

from tests.process.program import Program


@pytest.fixture
def program(tmp_path):
    program = Program(tmp_path)
    yield program
    program.kill()
