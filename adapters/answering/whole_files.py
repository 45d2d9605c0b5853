"""An answer for each record of a file, written in order as they come."""

import csv
import hashlib
import io
import time
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from itertools import count, islice
from pathlib import Path
from typing import Any

from adapters.answering.assistant import ServedModel
from adapters.answering.exchange import Exchange, with_installed_tools
from adapters.retrieval.index import Index, search_of
from adapters.tasks import Query, Sampling
from gpt.data.formats.numbers import to_json
from gpt.data.sources.parts import is_remote
from gpt.errors import GraftError
from gpt.generate.engine import Engine, PromptTooLongError
from gpt.generate.request import Request
from gpt.notes import note, progress_bar
from gpt.storage.appending import growing
from gpt.storage.files import digest

Asked = tuple[dict[str, Any], Query | None]
"""A record, and what it asks unless it is blank."""
ADDED_FIELDS = ("generated", "finish_reason")
DELIMITERS = {".jsonl": "", ".ndjson": "", ".csv": ",", ".tsv": "\t"}
WINDOW = 512
"""Records in hand. The batch stays full while many short answers overtake a long one."""
SAVE_SECONDS = 1.0


@dataclass
class _Pending:
    record: dict[str, Any]
    exchange: Exchange | None
    text: str = ""

    def __post_init__(self) -> None:
        self._rounds: Iterator[Request] = iter(self.exchange or ())
        self.finish_reason = "" if self.exchange else "blank"
        self.advance()

    def advance(self) -> None:
        """Start the next round of the tool loop, if the last is over and there is another."""
        if self.finish_reason or not (exchange := self.exchange):
            return
        if (last := exchange.generation) and not last.finish_reason:
            return
        try:
            if request := next(self._rounds, None):
                if len(request.prompt) > exchange.engine.context:  # a base model would slide
                    raise PromptTooLongError(len(request.prompt), exchange.engine.context)
                exchange.generation = exchange.engine.submit(request)
            elif last:
                self.finish_reason, self.text = str(last.finish_reason), last.text
        except PromptTooLongError:
            self.finish_reason = "too_long"


def _answered(engine: Engine, waiting: Iterator[_Pending]) -> Generator[_Pending, None, None]:
    """In their order."""
    window = deque[_Pending]()
    try:
        while True:
            window.extend(islice(waiting, WINDOW - len(window)))
            if not window:
                return
            if window[0].finish_reason:
                yield window.popleft()
                continue
            if (exchange := window[0].exchange) and exchange.generation:
                deque(engine.steps([exchange.generation]), maxlen=0)
            for pending in window:
                pending.advance()
    finally:
        for pending in window:
            if pending.exchange and (generation := pending.exchange.generation):
                generation.cancelled = not generation.finish_reason


def _line(fields: Mapping[str, Any], columns: Sequence[str], delimiter: str) -> str:
    if not delimiter:
        return to_json(fields) + "\n"
    values = (fields.get(column) for column in columns)
    cells = (to_json(value) if isinstance(value, list | dict) else value for value in values)
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerow(cells)
    return text.getvalue().encode(errors="replace").decode()  # JSON may hold half a character


def check_answers_file(out: Path, source: str) -> None:
    """Also one that is yet to be made, which the next run would read."""
    if out.suffix.lower() not in DELIMITERS:
        raise GraftError(f"{out}: the file for the answers must end in .jsonl, .csv or .tsv")
    if not is_remote(source):
        target, named = out.resolve(), Path(source).expanduser().resolve()
        if target.is_relative_to(named) or target.match(str(named)):
            raise GraftError(f"{out} is an input of this command: choose another --out")


def _free_name(name: str, taken: Mapping[str, None]) -> str:
    """The answers of one model may be the input for another."""
    names = (f"{name}_{number}" if number > 1 else name for number in count(1))
    return next(name for name in names if name not in taken)


def _adapter_checksum(served: ServedModel) -> str:
    checksum = hashlib.sha256()
    for update in served.adapter.layers.values() if served.adapter else ():
        for tensor in (update.down, update.up, update.gain):
            checksum.update(b"" if tensor is None else tensor.numpy().tobytes())
    return checksum.hexdigest()


@dataclass(frozen=True)
class FileAnswerer:
    engine: Engine
    served: ServedModel
    sampling: Sampling
    index: Index | None
    model_identity: Mapping[str, object]
    """What else the answers depend on, by the names that the user knows."""

    def answer(self, read: Callable[[], Iterable[Asked]], out: Path) -> dict[str, int]:
        """Returns how many of `out`'s answers have each `finish_reason`."""
        total, own_columns, made_from = self._survey(read())
        added = [_free_name(name, own_columns) for name in ADDED_FIELDS]
        columns, delimiter = [*own_columns, *added], DELIMITERS[out.suffix.lower()]
        settings = {**self.model_identity, "adapter": _adapter_checksum(self.served)}
        made_from |= {name: digest(one) for name, one in (settings | vars(self.sampling)).items()}
        with growing(out, made_from) as file:
            counts, unsaved = Counter(file.progress), list[tuple[str, str]]()
            if done := counts.total():
                note(f"{out} has {done:,} of the {total:,} answers already")

            def save() -> None:
                batch, unsaved[:] = unsaved[:], []  # first, in case Ctrl-C brings us here again
                if batch:
                    names = dict(zip(columns, columns, strict=True))
                    header = _line(names, columns, delimiter) if delimiter and not counts else ""
                    counts.update(reason for _, reason in batch)
                    file.append(header + "".join(line for line, _ in batch), counts)

            rest = islice(read(), done, None)
            waiting = (_Pending(record, self._exchange(q) if q else None) for record, q in rest)
            with ExitStack() as cleanup:
                cleanup.callback(save)
                bar, saved_at = cleanup.enter_context(progress_bar(total, "answers", done)), 0.0
                for one in cleanup.enter_context(closing(_answered(self.engine, waiting))):
                    fields = one.record | dict(
                        zip(added, (one.text, one.finish_reason), strict=True)
                    )
                    unsaved.append((_line(fields, columns, delimiter), one.finish_reason))
                    bar.update()
                    if time.monotonic() > saved_at + SAVE_SECONDS:
                        save()
                        saved_at = time.monotonic()
        return dict(counts)

    def _survey(self, records: Iterable[Asked]) -> tuple[int, dict[str, None], dict[str, str]]:
        """Their number, columns and checksums. A bad record shows now, and not after an hour."""
        total, columns = 0, dict[str, None]()
        # Other columns, documents or an edited task make other prompts of the same records.
        content, prompts = hashlib.sha256(), hashlib.sha256()
        for total, (record, query) in enumerate(records, 1):
            columns |= dict.fromkeys(record)
            content.update(to_json(record).encode())
            try:
                prompts.update(repr(query and self._exchange(query).request().prompt).encode())
            except PromptTooLongError:
                pass
            except GraftError as error:
                raise GraftError(f"record {total:,}: {error}") from None
        if not total:
            raise GraftError("the input has no records")
        return total, columns, {"input": content.hexdigest(), "prompt": prompts.hexdigest()}

    def _exchange(self, query: Query) -> Exchange:
        query = replace(query, search=search_of(self.index))
        query = query if query.functions else with_installed_tools(query, self.served)
        return Exchange(self.engine, self.served, query, self.sampling)
