"""Imports run one way, those inside functions too."""

import ast
from pathlib import Path

import forebay

PACKAGE = Path(forebay.__file__).parent
LAYERS = [
    {"batch", "errors", "http_status", "letter", "options", "parcel", "rows", "stats"},
    {"receipt", "waiting"},
    {"channels", "storage"},
    {"engine"},
    {"async_batcher", "batcher", "dead_letters", "executor", "face", "task_group"},
    {"__init__"},
    {"integrations", "sinks", "sources", "testing"},
    {"cli", "__main__"},
]
RANK = {name: rank for rank, layer in enumerate(LAYERS) for name in layer}


def imported(node):
    """The parts of the package that running `node` can import."""
    if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
        return
    if isinstance(node, ast.Import | ast.ImportFrom):
        prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
        for alias in node.names:
            top, _, rest = f"{prefix}{alias.name}".partition(".")
            if top == "forebay":
                part = rest.partition(".")[0]
                yield part if part in RANK else "__init__"
    for child in ast.iter_child_nodes(node):
        yield from imported(child)


def test_no_module_imports_from_a_layer_above_its_own():
    upward = [
        f"{file.relative_to(PACKAGE)} imports {part}"
        for file in PACKAGE.rglob("*.py")
        for part in imported(ast.parse(file.read_text()))
        if RANK[part] > RANK[file.relative_to(PACKAGE).parts[0].removesuffix(".py")]
    ]
    assert upward == []
