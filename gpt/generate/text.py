"""Decoding tokens as they come."""

from collections.abc import Sequence

from gpt.tokenizer import Tokenizer


class TextStream:
    """Holds back the bytes of a character, an emoji say, until all of its tokens are there."""

    def __init__(self, tokenizer: Tokenizer, prompt: list[int]) -> None:
        self.decode = tokenizer.decode
        self.window = prompt[-1:]  # some vocabularies drop a leading space without it
        self.shown = len(self.window)

    def push(self, token: int) -> str:
        self.window.append(token)
        text = self.flush()
        if text.endswith("\ufffd"):
            return ""
        self.window = self.window[self.shown :]
        self.shown = len(self.window)
        return text

    def flush(self) -> str:
        """What has not been given out yet."""
        return self.decode(self.window)[len(self.decode(self.window[: self.shown])) :]


def before_stop(text: str, start: int, stops: Sequence[str]) -> tuple[int, bool]:
    """How much of `text` can be shown, and whether a stop string follows it.

    An ending that may yet become one is held back. None begins before `start`.
    """
    if found := [at for stop in stops if (at := text.find(stop, start)) >= 0]:
        return min(found), True
    for at in range(start, len(text) if stops else start):
        if any(stop.startswith(text[at:]) for stop in stops):
            return at, False
    return len(text), False
