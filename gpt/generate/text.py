"""Decoding tokens as they come."""

from collections.abc import Sequence

from gpt.tokenizer import Tokenizer


class TextStream:
    """Holds back the bytes of a character, an emoji say, until all of its tokens are there."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        # Behind a token, since SentencePiece drops a first space; never behind a byte, since it
        # garbles a whole run of bytes if the run starts inside a character.
        self.decode, self.window = tokenizer.decode, [tokenizer.end_id]
        self.skipped = len(self.decode(self.window))

    def push(self, token: int) -> str:
        self.window.append(token)
        if (text := self.flush()).endswith("\ufffd"):
            return ""
        del self.window[1:]
        return text

    def flush(self) -> str:
        """What has not been given out yet."""
        return self.decode(self.window)[self.skipped :]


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
