"""Running a chat template as transformers does. It is a stranger's code, so in a sandbox."""

import json
import re
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template
from jinja2.sandbox import ImmutableSandboxedEnvironment

from gpt.errors import GraftError


class RefusedChatError(GraftError):
    """The template has no way to write it."""


def _refuse(message: str) -> NoReturn:
    raise RefusedChatError(f"the model's chat template refuses this chat: {message}")


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter is for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@lru_cache(16)
def _compiled(source: str) -> Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    # transformers' own tag, which marks the answers and writes nothing.
    return environment.from_string(re.sub(r"(\{%-?\s*(?:end)?)generation\b", r"\1with", source))


def render(source: str, now: datetime | None = None, **variables: Any) -> str:
    strftime = (now or datetime.now()).strftime
    try:
        return _compiled(source).render(variables, raise_exception=_refuse, strftime_now=strftime)
    except GraftError:
        raise
    except Exception as error:  # a template can raise anything
        raise GraftError(f"the model's chat template fails: {error!r}") from None
