"""The tree's folders are small, and its packages and classes with state have docstrings."""

import ast
import re
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "gpucache"
MOST_FILES = 20


def files_of_code():
    for top in ("benchmarks", "examples", "gpucache", "scripts", "tests"):
        for path in (ROOT / top).rglob("*"):
            inside = path.relative_to(ROOT)
            is_generated = any(part.startswith((".", "__pycache__")) for part in inside.parts)
            if path.is_file() and not is_generated:
                yield inside


def modules_not_named(init):
    """Returns the modules and subpackages that the package's docstring leaves out."""
    words = re.findall(r"\w+", ast.get_docstring(ast.parse(init.read_text())) or "")
    modules = [path.stem for path in init.parent.glob("*.py") if not path.stem.startswith("__")]
    modules += [path.parent.name for path in init.parent.glob("*/__init__.py")]
    return sorted(set(modules) - set(words)) if words else ["(no docstring)"]


def has_state(definition):
    """Whether the class's `__init__` assigns an attribute of `self`."""
    return any(
        isinstance(node, ast.Attribute)
        and isinstance(node.ctx, ast.Store)
        and ast.unparse(node.value) == "self"
        for method in definition.body
        if isinstance(method, ast.FunctionDef) and method.name == "__init__"
        for node in ast.walk(method)
    )


def test_no_folder_has_more_than_20_files():
    counts = Counter(str(path.parent) for path in files_of_code())
    assert {folder: count for folder, count in counts.items() if count > MOST_FILES} == {}


def test_no_benchmark_imports_the_commands():
    importing = [
        str(path.relative_to(ROOT))
        for path in (ROOT / "benchmarks").rglob("*.py")
        if re.search(r"(from|import) gpucache(\.| import .*)cli\b", path.read_text())
    ]
    assert importing == []


def test_each_package_names_all_its_modules_in_its_docstring():
    lacking = [
        f"{init.relative_to(ROOT)}: {', '.join(modules)}"
        for init in sorted(PACKAGE.rglob("__init__.py"))
        if (modules := modules_not_named(init))
    ]
    assert not lacking, "\n".join(lacking)


def test_each_class_with_state_has_a_docstring():
    lacking = [
        f"{path.relative_to(ROOT)}:{node.lineno}: {node.name}"
        for path in sorted(PACKAGE.rglob("*.py"))
        if "def __init__" in (source := path.read_text())
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.ClassDef) and has_state(node) and not ast.get_docstring(node)
    ]
    assert not lacking, "\n".join(lacking)


def test_the_server_neither_reaches_into_the_store_nor_writes_its_records():
    record = r"(lease|fill|pin|holder|segment|keyspace|move)"
    reaching = re.compile(
        rf"(store|contents|room|moves|holders)\._[a-z]|\.rows\b|_rows\b"
        rf"|\b{record}\.\w+ [-+|&]?= |\b{record}\.\w+\.(add|discard|update|pop|append)\("
    )
    found = [
        f"{path.relative_to(ROOT)}: {line.strip()}"
        for path in sorted((PACKAGE / "server").rglob("*.py"))
        if path.name != "locations.py"  # It has rows of its own.
        for line in path.read_text().splitlines()
        if reaching.search(line)
    ]
    assert found == []
