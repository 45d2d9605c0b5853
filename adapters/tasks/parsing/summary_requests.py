"""Finding the request in a text that also holds what is to be summarized.

A request that is left in does little harm, and a lost sentence does much. So a clause is taken
off only if every word of it belongs to asking for a summary.
"""

import re

from gpt.chat.messages import trim

MAX_CHARS = 200

_NOUN = "(text|article|passage|paragraph|document|paper|abstract|story|dialogue|conversation|email)"
_TEXT = (
    rf"(this( {_NOUN})?|the (following|above)( {_NOUN})?|the {_NOUN}( above| below)?|what follows)"
)
_ANY_OBJECT = rf"({_TEXT}|it|that)"
_TLDR = "tl;?dr"
_SUMMARY = (
    r"((an?|the) )?((short|brief|quick|concise|executive|one.(line|sentence)) )*"
    rf"(summary|{_TLDR}|recap|gist|synopsis|rundown|(main|key) (point|idea|takeaway)s?)"
)
_LENGTH = r"(an?|one|two|three|a few|\d+) (short )?(sentence|line|word|paragraph|bullet point)s?"
_MANNER = rf"(,? (please|pls|plz|for me|briefly|here|(in|into|to) {_LENGTH}( or less)?))*"
_POLITELY = r"((can|could|would) (you|u) )?((please|pls|just|briefly),? )*"
_SUMMARIZE = rf"{_POLITELY}(summari[sz]e|{_TLDR})( {_ANY_OBJECT})?{_MANNER}"
_REQUEST = (
    rf"({_SUMMARIZE}|{_POLITELY}("
    rf"sum {_ANY_OBJECT} up|(sum up|recap|condense|shorten) {_TEXT}|(boil|cut) {_TEXT} down"
    rf"|(give me|write|provide|what('?s| is| are)) {_SUMMARY}( of {_ANY_OBJECT})?"
    rf"|{_SUMMARY},? (please|pls|plz)|summary(?=:)){_MANNER})"
)
_OPENING = re.compile(rf"""(?i:{_REQUEST})(:|[.!?]? *\n|[.!?] ) *|(?i:{_TLDR}) +(?=[A-Z"“])""")
_CLOSING = re.compile(
    rf"(?i)(\n *({_REQUEST}|summary)|(?<=[.!?]) *(?P<inline>{_SUMMARIZE}|summary:))[.!?:]?$"
)
_SPEAKER = re.compile(r"\S+: ")


def without_request(text: str) -> str:
    """`text` without the words at its start or end that ask for its summary."""
    text = trim(text)
    closing = _CLOSING.search(text, max(0, len(text) - MAX_CHARS))
    if closing and not _is_spoken(closing):
        return text[: closing.start()].rstrip() or text
    opening = _OPENING.match(text)
    return trim(text[opening.end() if opening else 0 :]) or text


def _is_spoken(closing: re.Match[str]) -> bool:
    """Whether it is the end of a turn in a dialogue, where only tl;dr is not speech."""
    if not closing["inline"] or re.match(_TLDR, closing["inline"], re.IGNORECASE):
        return False
    return bool(_SPEAKER.match(closing.string, closing.string.rfind("\n") + 1))
