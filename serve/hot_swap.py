"""Hot swap: the adapters and the index on disk, followed while the server runs."""

import json
import logging
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from threading import Event, Thread

from adapters.answering.assistant import BASE, Assistant
from adapters.answering.catalog import AUTO, Catalog
from adapters.lora.store import adapter_folders
from adapters.retrieval.store import open_index
from gpt.device.hardware import release_threads
from gpt.errors import GraftError
from gpt.notes import Notify
from gpt.storage.run_folder import read_metrics, result_of

SAMPLES_FILE = "samples.json"
POLL_SECONDS = 0.5


def _state_of(folder: Path) -> object:
    """Changes when the files do."""
    try:
        files = [(path.name, path.stat()) for path in sorted(result_of(folder).iterdir())]
    except (OSError, GraftError) as error:
        return repr(error)
    return [(name, found.st_ino, found.st_size, found.st_mtime_ns) for name, found in files]


class AdapterWatcher:
    def __init__(
        self, assistant: Assistant, adapters: Path | None, index: Path | None, notify: Notify
    ) -> None:
        self.assistant, self.folder, self.index_folder = assistant, adapters, index
        self.notify = notify
        self._seen = self._scan()
        self._tried = {index: self._seen[index]} if index else {}
        self.catalog = Catalog({BASE: assistant.base}, index=open_index(index) if index else None)
        self.refresh()
        if adapters and len(self.catalog.models) == 1:
            notify(f"{adapters} holds no adapters yet")
        self._closed = Event()
        Thread(target=self._watch, name="watcher", daemon=True).start()

    def samples(self, name: str) -> list[Mapping[str, str]]:
        """What the page offers to try: the texts in `samples.json`, or else the task's own."""
        served = self.catalog.models[name]
        if self.folder:
            with suppress(OSError, ValueError, LookupError, TypeError):
                texts = json.loads((self.folder / SAMPLES_FILE).read_bytes())[name]
                return [served.parse(str(text)) for text in texts]
        return list(served.task.samples) if served.task else []

    def _scan(self) -> dict[Path, object]:
        folders = adapter_folders(self.folder) if self.folder else []
        return {path: _state_of(path) for path in (*folders, self.index_folder) if path}

    def refresh(self) -> None:
        """Take in what has changed and then not again since the last scan: a copy takes time."""
        before, self._seen = self._seen, self._scan()
        old = self.catalog
        models, curves, index = dict(old.models), dict(old.curves), old.index
        changed = [
            path
            for path in dict.fromkeys((*self._seen, *self._tried))
            if before.get(path) == self._seen.get(path) != self._tried.get(path)
        ]
        for path in changed:
            name = path.name or path.resolve().name
            self._tried[path] = self._seen.get(path)
            try:
                if path == self.index_folder:
                    index = open_index(path)
                elif name in (BASE, AUTO):
                    raise GraftError("that name is reserved; rename its folder")
                elif path in self._seen:
                    models[name] = self.assistant.load_adapter(path)
                    curves[name] = []
                    with suppress(ValueError):  # a damaged curve is no reason not to serve it
                        curves[name] = read_metrics(path)
                else:
                    del self._tried[path]
                    models.pop(name, None)
                    curves.pop(name, None)
            except Exception as error:  # whatever is wrong with one, the rest are served
                stays = path == self.index_folder or name in models.keys() - {BASE}
                self.notify(f"left out {'the new ' * stays}{name}: {error}")
        if changed:
            self.catalog = Catalog(models, curves, index, old.version + 1)
            release_threads()

    def _watch(self) -> None:
        while not self._closed.wait(POLL_SECONDS):
            try:
                self.refresh()
            except (OSError, GraftError) as error:  # the folder itself is being replaced
                logging.getLogger(__name__).debug("%s", error)

    def close(self) -> None:
        self._closed.set()
