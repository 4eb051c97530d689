"""The public modules' names, with their members and parameters."""

import dataclasses
import enum
import importlib
import inspect
import re

MODULES = [
    "gpucache",
    "gpucache.vmm",
    "gpucache.testing",
    "gpucache.engines.vllm",
    "gpucache.engines.sglang",
    "gpucache.engines.transformers",
]
# Users get these from a call and never construct them, so their constructors are private.
NOT_CONSTRUCTED = {"BlockCache", "Buffer", "Client", "PagedKV", "Transfer"}
PROTOCOLS = {"__enter__", "__exit__", "__cuda_array_interface__"}


def describe():
    yield from ((name, "module") for name in MODULES)
    modules = map(importlib.import_module, MODULES)
    public = {f"{m.__name__}.{name}": getattr(m, name) for m in modules for name in m.__all__}
    exported = list(public.values())
    for name, value in public.items():
        if not callable(value):
            yield name, f"constant {value!r}"
            continue
        if not inspect.isclass(value):
            yield from _function(name, value, exported)
            continue
        yield from _class(name, value, exported)
        is_constructed = value.__name__ not in NOT_CONSTRUCTED and not issubclass(value, enum.Enum)
        if is_constructed and inspect.isfunction(value.__init__):
            yield from _parameters(name, value)


def _is_ours(kind):
    return inspect.isclass(kind) and kind.__module__.partition(".")[0] == "gpucache"


def _class(name, kind, exported):
    bases = [base for base in kind.__mro__[1:-1] if base in exported or not _is_ours(base)]
    # The bases from `enum` differ between Pythons.
    bases = [base for base in bases if base.__module__ != "enum" and base is not BaseException]
    yield name, "class", *(f"is a {base.__name__}" for base in bases)
    if issubclass(kind, enum.Enum):
        yield from ((f"{name}.{key}", f"equals {m.value!r}") for key, m in kind.__members__.items())
        return
    if dataclasses.is_dataclass(kind):
        yield name, "dataclass", *(["hashable"] if kind.__hash__ else [])
    for member in sorted(_members(kind)):
        if member.startswith("_") and member not in PROTOCOLS:
            continue
        value = inspect.getattr_static(kind, member, None)
        if member in PROTOCOLS:
            yield (f"{name}.{member}",)
        elif inspect.isfunction(value) or isinstance(value, classmethod | staticmethod):
            yield from _function(f"{name}.{member}", getattr(kind, member), exported)
        else:
            yield f"{name}.{member}", "attribute"


def _members(kind):
    """Assigned attributes are found in the source, since some instances need a GPU or a model."""
    for each in filter(_is_ours, kind.__mro__):
        yield from vars(each)
        yield from inspect.get_annotations(each)
        yield from re.findall(r"\bself\.(\w+)(?:: [^=\n]+)? = ", inspect.getsource(each))


def _function(name, function, exported):
    yield name, "function"
    yield from _parameters(name, function)
    returned = inspect.signature(function).return_annotation
    if isinstance(returned, str):
        returned = vars(inspect.getmodule(function)).get(returned)
    if _is_ours(returned) and returned not in exported:
        yield from _class(f"{name} (result)", returned, exported)


def _parameters(name, function):
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for position, each in enumerate(parameters):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield (f"{name} {'*args' if each.kind is each.VAR_POSITIONAL else '**kwargs'}",)
            continue
        if each.kind is not each.KEYWORD_ONLY:
            only = " only" if each.kind is each.POSITIONAL_ONLY else ""
            yield f"{name} {each.name}", f"position {position}{only}"
        is_required = each.default is each.empty
        yield f"{name} {each.name}", "required" if is_required else f"default {each.default!r}"
