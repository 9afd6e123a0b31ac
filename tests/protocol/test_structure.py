"""Rules of the code's shape that no linter knows."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
CORE = ["config", "layout", "manager", "messages", "observability", "protocol", "transport"]
MUTATORS = {"add", "append", "clear", "discard", "pop", "popleft", "remove", "setdefault", "update"}


def trees(*folders):
    paths = [path for folder in folders for path in sorted((ROOT / folder).rglob("*.py"))]
    return [(path.relative_to(ROOT), ast.parse(path.read_text())) for path in paths]


def changed_attributes(tree):
    """Each `a.b.c` that is assigned, deleted, or changed as a container."""
    for node in ast.walk(tree):
        if isinstance(getattr(node, "ctx", None), ast.Store | ast.Del):
            target = node.value if isinstance(node, ast.Subscript) else node
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", None) in MUTATORS:
            target = node.func.value
        else:
            continue
        if isinstance(target, ast.Attribute):
            yield re.sub(r"\[.*?\]", "", ast.unparse(target))


def foreign_changes(tree):
    # A room's stats and its sources are plain records of its own.
    own = r"(self|self\.stats|self\._sources|source)\.\w+"
    return [name for name in changed_attributes(tree) if not re.fullmatch(own, name)]


@pytest.mark.parametrize(
    "line", ["node.rooms[1] = self", "del self._node.rooms[1]", "peer.legs.pop(1)", "room.dp = 1"]
)
def test_a_change_to_another_objects_table_is_seen(line):
    assert foreign_changes(ast.parse(line))


def test_in_the_protocol_an_object_changes_only_its_own_tables():
    assert [
        (p, name) for p, tree in trees("kvbus/protocol") for name in foreign_changes(tree)
    ] == []


def test_each_class_of_the_core_says_what_it_is():
    assert [
        f"{path}: {node.name}"
        for path, tree in trees(*(f"kvbus/{package}" for package in CORE))
        for node in ast.walk(tree)
        if isinstance(node, ast.ClassDef) and not ast.get_docstring(node)
    ] == []


def test_no_test_or_benchmark_imports_a_test_module():
    assert [
        f"{path}: {ast.unparse(node)}"
        for path, tree in trees("tests", "benchmarks")
        for node in ast.walk(tree)
        if isinstance(node, ast.Import | ast.ImportFrom)
        and re.search(r"\b(test_\w+|conftest)\b", ast.unparse(node))
    ] == []
