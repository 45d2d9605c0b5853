"""Finding the question in a text that also holds its passage."""

import re

MAX_CHARS = 300
"""Of a question, with the words that lead up to it."""
SIGN_OFF_CHARS = 40
"""What may follow a closing question, such as "Thanks!"."""

_LABEL = re.compile(r"(?i)\b(question|q):")
# The dot of "U.S." or "Dr." ends no sentence, unless a question word follows.
_SENTENCE_END = re.compile(
    r"""(?<!\b[A-Za-z])(?<!\b[DMS][rt])[.!?]["'”]?\s"""
    r"|[.!?]\s(?=(Wh(at|o|en|ere|ich|y)|How|Is|Are|Was|Were|Do|Does|Did|Can)\b)"
)
_ASKING = re.compile(r"(?i)\s*(wh(at|o|om|ose|en|ere|ich|y)|how)\b")
_SPEECH = re.compile(r"(?im)^(?!(question|q|answer|a|context|passage|text|source):)\S+: ")


def _start(text: str, stop: int) -> int:
    """Of the question that ends at `stop`: after its label, or else its line or its sentence."""
    earliest = max(0, stop - MAX_CHARS)
    line = text.rfind("\n", earliest, stop) + 1
    if labels := list(_LABEL.finditer(text, line or earliest, stop)):
        return labels[-1].end()
    ends = [found.end() for found in _SENTENCE_END.finditer(text, earliest, stop - 1)]
    return line or (ends[-1] if ends else 0)


def find_question(text: str) -> slice | None:
    """Where a question opens or closes `text`."""
    stop = text.rfind("?", -SIGN_OFF_CHARS) + 1
    last = _start(text, len(text))
    is_labelled = text[:last].endswith(":")
    if not stop and (is_labelled or (_ASKING.match(text, last) and not text.endswith("."))):
        stop = len(text)
    stop = stop or text.rfind("?", 0, MAX_CHARS) + 1
    return slice(_start(text, stop), stop) if stop else None


def is_spoken(text: str, question: slice) -> bool:
    """Whether it is a turn in a dialogue, and so not put to the reader."""
    line = text.rfind("\n", 0, question.stop) + 1
    return bool(_SPEECH.match(text, line)) and len(_SPEECH.findall(text, 0, 5000)) > 2


def split_question(text: str) -> tuple[str, str]:
    """The passage and the question, which is the last line or sentence if none stands out."""
    question = find_question(text) or slice(_start(text, len(text)), len(text))
    before = re.sub(rf"{_LABEL.pattern}\Z", "", text[: question.start])
    parts = (part.strip() for part in (before, text[question.stop :]))
    return "\n".join(filter(None, parts)), text[question].strip()
