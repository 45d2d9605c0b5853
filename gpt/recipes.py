"""From a recipe and `key=value` overrides to a checked config."""

from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from importlib.resources import files
from pathlib import Path
from typing import Any, TypeVar, get_args

import yaml
from pydantic import BaseModel, ValidationError

from gpt.errors import GraftError

Overrides = Mapping[str, Any] | Sequence[str]
"""Dotted keys with their values, or `key=value` as on the command line."""
Config = TypeVar("Config", bound=BaseModel)


class _Loader(yaml.SafeLoader):
    """YAML without its silent surprises: a repeated key, and `010` or `2024-01-02` as non-text."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        for index, (key, _) in enumerate(node.value):
            if any(key.value == earlier.value for earlier, _ in node.value[:index]):
                raise yaml.MarkedYAMLError(None, None, f"{key.value} is set twice", key.start_mark)
        return super().construct_mapping(node, deep)


# Numbers and dates stay as they were typed; the config knows which keys take numbers.
for _tag in ("int", "float", "timestamp"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda _, node: node.value)


def shipped_recipes(*folder: str) -> list[str]:
    names = (entry.name for entry in files("configs").joinpath(*folder).iterdir())
    return sorted(name.removesuffix(".yaml") for name in names if name.endswith(".yaml"))


def read_recipe(recipe: str, overrides: Overrides = (), *folder: str) -> dict[str, Any]:
    """The keys of a file or shipped recipe, with `overrides` applied."""
    shipped = shipped_recipes(*folder)
    if Path(recipe).is_file():
        content = Path(recipe).read_bytes()
    elif (name := recipe.removeprefix("configs/").removesuffix(".yaml")) in shipped:
        content = files("configs").joinpath(*folder, f"{name}.yaml").read_bytes()
    else:
        raise GraftError(f"{recipe} is neither a file nor one of {', '.join(shipped)}")
    try:
        keys = yaml.load(content, _Loader) or {}
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        raise GraftError(f"{recipe}, line {line}: {error.problem}") from None
    except yaml.YAMLError:
        raise GraftError(f"{recipe} is not UTF-8 text: save it again as UTF-8") from None
    if not isinstance(keys, dict):
        raise GraftError(f"{recipe} must hold sections such as `run:` and `data:`")
    keys = {section: value for section, value in keys.items() if value is not None}
    for path, value in as_overrides(overrides):
        _apply(keys, path, value)
    return keys


def as_overrides(overrides: Overrides) -> list[tuple[str, Any]]:
    if isinstance(overrides, Mapping):
        return [(key, _as_text(value)) for key, value in overrides.items()]
    return list(map(_parse, overrides))


def _as_text(value: Any) -> Any:
    """Paths become text, as they would be in a recipe."""
    if isinstance(value, list | tuple):
        return list(map(_as_text, value))
    return str(value) if isinstance(value, Path) else value


def _parse(override: str) -> tuple[str, Any]:
    path, equals, text = override.partition("=")
    if not (equals and path):
        raise GraftError(f"{override}: write a setting as key=value, such as train.max_steps=100")
    value: Any = None if text == "null" else text
    if text.startswith(("[", "{")) and text.endswith(("]", "}")):
        try:
            value = yaml.load(text, _Loader)
        except yaml.YAMLError:
            raise GraftError(f"{override}: not a valid list or mapping") from None
    return path, value


def _apply(keys: dict[str, Any], path: str, value: Any) -> None:
    *sections, last = path.split(".")
    for section in sections:
        keys[section] = keys.get(section) or {}
        keys = keys[section]
        if not isinstance(keys, dict):
            raise GraftError(f"{path}: {section} is a value, not a section")
    keys[last] = value


def known_keys(kind: type[BaseModel], prefix: str = "") -> list[str]:
    keys = []
    for name, field in kind.model_fields.items():
        keys.append(prefix + name)
        for option in (field.annotation, *get_args(field.annotation)):
            if isinstance(option, type) and issubclass(option, BaseModel):
                keys += known_keys(option, f"{prefix}{name}.")
    return keys


def check(kind: type[Config], keys: dict[str, Any]) -> Config:
    try:
        return kind.model_validate(keys)
    except ValidationError as error:
        # A misspelt key also shows up as a missing one, and is the one to name.
        problem = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
        known, place = known_keys(kind), [str(part) for part in problem["loc"]]
        if problem["type"] == "extra_forbidden":
            key = ".".join(place)
            hints = [f"; did you mean {close}?" for close in get_close_matches(key, known, 1, 0.75)]
            raise GraftError(f"unknown key {key}{''.join(hints)}") from None
        while place and ".".join(place) not in known:
            place.pop()
        key, message = ".".join(place) or "config", problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "missing":
            raise GraftError(f"{key} is not set") from None
        given = "" if isinstance(problem["input"], dict) else f" (it is {problem['input']!r:.60})"
        raise GraftError(f"{key}: {message}{given}") from None


def load_config(kind: type[Config], recipe: str, overrides: Overrides = ()) -> Config:
    return check(kind, read_recipe(recipe, overrides))
