"""Finding the question in a text that also holds its passage."""

import re

MAX_CHARS, MAX_LABELLED_CHARS = 300, 2000
"""Of a question, with the words that lead up to it."""
SIGN_OFF_CHARS = 40
"""What may follow a closing question, such as "Thanks!"."""

_LABEL = re.compile(r"(?i)\b(question|q):\s*")
_ASKING = r"(?i:((in|on|at|to|by|for|from) )?(wh(at|o|om|ose|en|ere|ich|y)|how)\b)"
_VERB = r"(Is|Are|Was|Were|Do|Does|Did|Can)\b"
_ANY_STOP = r"""[.!?]["'”]?\s+"""
# The dot of "U.S." or "Dr." ends no sentence, unless a question opens after it.
_SURE_STOP = (
    rf"(?<![ .][A-Za-z])(?<!\b(Mr|Ms|Dr|St|No|vs))(?<!\b(Mrs|Inc|Ltd)){_ANY_STOP}"
    rf"|{_ANY_STOP}(?={_ASKING}|{_VERB})"
)
_SPEECH = re.compile(r"(?im)^(?!(question|q|answer|a|context|passage|text|source):)\S+: ")


def _after_label(text: str, stop: int) -> int:
    """Where a labelled question that ends at `stop` begins, or 0."""
    ends = [label.end() for label in _LABEL.finditer(text, max(0, stop - MAX_LABELLED_CHARS), stop)]
    is_one = ends and not re.search(r"\n\n|\?\s*\n", text[ends[-1] : stop])
    return ends[-1] if is_one else 0


def _start(text: str, stop: int) -> int:
    """Of the question that ends at `stop`: after its label, or else its line or its sentence."""
    earliest = max(0, stop - MAX_CHARS)
    if start := _after_label(text, stop) or text.rfind("\n", earliest, stop) + 1:
        return start
    is_opening = stop < len(text) - SIGN_OFF_CHARS
    for pattern in (_SURE_STOP,) if is_opening else (_SURE_STOP, _ANY_STOP):
        if stops := list(re.compile(pattern).finditer(text, earliest, stop)):
            return stops[-1].end()
    return 0


def _stop(text: str) -> int:
    """Of the question, from the surest sign to the weakest; 0 if there is none."""
    closing = text.rfind("?", -SIGN_OFF_CHARS) + 1
    if closing == len(text):
        return closing
    if _LABEL.match(text) and "?" in text[:MAX_CHARS]:
        return text.index("?") + 1
    if _after_label(text, closing or len(text)):
        return closing or len(text)
    if first_line := re.match(rf"{_ASKING}.{{0,{MAX_CHARS}}}\?(?= *\n)", text):
        return first_line.end()
    if closing:
        return closing
    if text[-1].isalnum() and re.match(_ASKING, text[_start(text, len(text)) :]):
        return len(text)
    return text.find("?", 0, MAX_CHARS) + 1


def find_question(text: str) -> slice | None:
    """Where a question opens or closes `text`."""
    return slice(_start(text, stop), stop) if (stop := _stop(text)) else None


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
