"""Lets a package export a name, and import its module only on first use. Any thread."""

import importlib
from collections.abc import Callable


def lazy_exports(package: str, **modules: str) -> Callable[[str], object]:
    """Returns the package's `__getattr__`. Each keyword is a name, with its submodule."""

    def find(name: str) -> object:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{package}.{modules[name]}"), name)

    return find
