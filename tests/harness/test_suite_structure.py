"""The rules that keep the test files independent of each other."""

import ast
from pathlib import Path

TESTS = Path(__file__).parent.parent


def imported_names(file):
    """Yields the dotted name of everything that the file imports, inside functions too."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            prefix = "tests." if node.level else ""
            yield from (f"{prefix}{node.module}.{alias.name}" for alias in node.names)


def test_no_file_imports_a_test_file():
    ours = [
        (str(file.relative_to(TESTS)), name)
        for file in TESTS.rglob("*.py")
        for name in imported_names(file)
        if name.startswith("tests.")
    ]
    assert len(ours) > 100
    found = [(file, name) for file, name in ours if ".test_" in name or ".conftest" in name]
    assert found == [], "move what test files share to tests/support/"
