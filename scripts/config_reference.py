"""Prints docs/config.md, from the config's own fields."""

import json
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel

from adapters.config import SftConfig
from gpt.config import PretrainConfig, RunConfig

INTRODUCTION = """# Config reference

A recipe is a YAML file with these keys. On the command line, `key=value` overrides one; write lists
as `[a,b]` and no value as `null`. An unknown key is an error.
`python scripts/config_reference.py > docs/config.md` writes this page."""


def rows(section: BaseModel, prefix: str = "") -> Iterator[tuple[str, str, str]]:
    values = section.model_dump(mode="json")
    for name, field in type(section).model_fields.items():
        if isinstance(inner := getattr(section, name), BaseModel):
            yield from rows(inner, f"{prefix}{name}.")
        else:
            default = "required" if field.is_required() else f"`{json.dumps(values[name])}`"
            yield f"`{prefix}{name}`", default, field.description or ""


def main() -> None:
    keys: dict[str, Any] = {"run": {"dir": "."}, "data": {"path": "."}}
    shared = list(rows(RunConfig.model_validate({"run": keys["run"]})))
    pretraining = rows(PretrainConfig.model_validate(keys))
    fine_tuning = rows(SftConfig.model_validate(keys | {"model": {"base": "."}}))
    tables = {
        "Every run": shared,
        "Pretraining": [row for row in pretraining if row not in shared],
        "Fine-tuning, with the defaults that differ": [r for r in fine_tuning if r not in shared],
    }
    print(INTRODUCTION)
    for title, table in tables.items():
        print(f"\n## {title}\n\n| key | default | meaning |\n|---|---|---|")
        for row in table:
            print(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    main()
