"""`graft chat`: a message on each line, from a terminal or a pipe."""

import io
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import graft
from gpt.notes import note


def _messages() -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="replace")
    if not sys.stdin.isatty():
        yield from (line.rstrip("\r\n") for line in sys.stdin)
        return
    with suppress(ImportError):
        import readline  # noqa: F401  (it gives `input` editing, and lines of any length)
    note("Ctrl-C stops an answer, /clear starts afresh and Ctrl-D ends the chat.")
    while True:
        try:
            yield input("\n> ")
        except KeyboardInterrupt:
            print()
        except EOFError:
            print()
            return


def run_chat(model: graft.Model, system: str | None, sampling: dict[str, Any]) -> None:
    model.stream("", **sampling)  # never read: a bad setting ends the chat before it begins
    history = opening = [{"role": "system", "content": system}] if system else []
    for text in filter(str.strip, _messages()):
        if text.strip() == "/clear":
            history = opening
            continue
        asked, answer = [*history, {"role": "user", "content": text}], ""
        try:
            for piece in model.stream(asked, **sampling):
                answer += piece
                print(piece, end="", flush=True)
        except KeyboardInterrupt:
            pass  # what the user has seen of the answer stays in the chat
        except graft.GraftError as error:
            note(f"error: {error}")
        print(flush=True)
        if answer:
            history = [*asked, {"role": "assistant", "content": answer}]
