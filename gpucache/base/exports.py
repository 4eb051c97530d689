"""Lets a package export a name without importing that name's module until it is asked for."""

import importlib
from collections.abc import Callable


def lazy_exports(package: str, **modules: str) -> Callable[[str], object]:
    """Returns the package's `__getattr__`. Each keyword is a name, with its submodule."""

    def find(name: str) -> object:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{package}.{modules[name]}"), name)

    return find
