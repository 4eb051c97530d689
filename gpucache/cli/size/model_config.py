"""Finds a model's `config.json`, and reads the fields of its language model. Main thread."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec

from gpucache.base import text_files
from gpucache.cli.size.families import FAMILIES, NESTED_SHAPES
from gpucache.errors import ConfigError

MAX_FILE_BYTES = 16 << 20
MAX_COUNT = 1 << 24
_FILE_NAME = "config.json"
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(?<!\.json)(?<!\.gz)", re.ASCII)
_NESTINGS = ("thinker_config", "text_config", "llm_config", "language_config")
_INHERITED = ("dtype", "torch_dtype", "quantization_config")
_Count = Annotated[int, msgspec.Meta(ge=0, le=MAX_COUNT)]


class MissingField(ConfigError):
    """The config lacks a field that has no default."""


@dataclass(frozen=True, slots=True)
class ModelConfig:
    """A language model's fields. Where several names are given, the first that is set counts."""

    model_type: str
    fields: Mapping[str, Any]

    def get(self, kind: Any, *names: str) -> Any:
        """The field as a `kind`, or None if it is absent or null."""
        for name in names:
            if (value := self.fields.get(name)) is not None:
                try:
                    return msgspec.convert(value, kind, strict=False)
                except (msgspec.ValidationError, UnicodeError) as why:
                    raise ConfigError(f"{name} is {value!a:.60}: {why}") from None
        return None

    def count_or_zero(self, *names: str) -> int:
        return int(self.get(_Count, *names) or 0)

    def count(self, *names: str) -> int:
        if not (count := self.count_or_zero(*names)):
            raise MissingField(f"it needs a {names[0]} of 1 or more")
        return count

    def changed(self, fields: Mapping[str, Any]) -> "ModelConfig":
        return ModelConfig(self.model_type, {**self.fields, **fields})


def find_config(model: str) -> Path:
    """`model` is a file, a model's directory, or else a name on the Hugging Face hub."""
    path = Path(os.path.expanduser(model))
    if os.path.isdir(path):
        return path / _FILE_NAME
    if os.path.lexists(path) or not _HUB_NAME.fullmatch(model):
        return path
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        why = "fetching a model's config needs pip install 'gpucache[hub]'"
    else:
        try:
            return Path(hf_hub_download(model, _FILE_NAME))
        except Exception as error:  # noqa: BLE001 - The hub and its HTTP client have their own.
            first_line = str(error).strip().partition("\n")[0]
            why = f"the hub did not give its config ({first_line:.200})"
    raise ConfigError(f"{model!r:.200} is no file, and {why}; give the path of its {_FILE_NAME}")


def read_config(path: Path) -> ModelConfig:
    """A mistake is a ConfigError, to which the caller adds the model's name."""
    try:
        with path.open("rb") as file:
            fields = json.loads(text_files.decode(file.read(MAX_FILE_BYTES + 1), MAX_FILE_BYTES))
    except OSError as error:
        raise ConfigError(f"cannot read {path.name}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"it is not JSON ({error!s:.120}); give its {_FILE_NAME}") from None
    if not isinstance(fields, dict):
        raise ConfigError(f"it is not a JSON object; give the model's {_FILE_NAME}")
    return language_model(fields)


def language_model(fields: dict[str, Any]) -> ModelConfig:
    """Takes the language model out of a multimodal one, and fills in its family's defaults."""
    is_nested = False
    for nesting in _NESTINGS:
        if isinstance(inner := fields.get(nesting), dict):
            names = ("model_type", *_INHERITED)
            fields = inner | {name: inner.get(name) or fields.get(name) for name in names}
            is_nested = True
    if not isinstance(model_type := fields.get("model_type"), str):
        raise ConfigError(f"it has no model_type; give the model's {_FILE_NAME}")
    if (family := model_type.removesuffix("_text")) not in FAMILIES:
        raise ConfigError(
            f"the cache of the model_type {model_type!a:.60} is not known here; run the model "
            "once, and read the size of its blocks in gpucache status"
        )
    shape = NESTED_SHAPES.get(family, {}) if is_nested else {}
    return ModelConfig(model_type, shape | FAMILIES[family] | fields)
