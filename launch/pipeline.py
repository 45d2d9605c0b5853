"""`graft run`: named `graft` commands, run in order, of which the finished ones are skipped."""

import ctypes
import re
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from glob import escape
from os.path import exists, expanduser
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import PositiveInt
from typer import Typer
from typer.main import get_command

from adapters.config import TRAINING_CONFIGS, SftConfig
from adapters.evaluation.comparison import Evaluation
from adapters.task_files import add_task_files, open_task
from gpt.data.sources.folders import files_matching
from gpt.errors import GraftError
from gpt.recipes import check, load_config, read_recipe
from gpt.section import Section
from gpt.storage.files import digest, locked, read_versioned, write_versioned
from gpt.storage.outputs import check_output, record_output, unused_path
from launch.report import write_report

FORMAT_VERSION = 1
STATE_FILE, REPORT_FILE = "pipeline.json", "report.md"
REPORT_FORM = re.compile(
    r"# Report\n\n\| stage \| time \|\n"
    r"((\|.*\||## [\w.-]+|[\d,]+ steps, .*|!\[The loss curve\]\(.*\)|    .*: .*|)\n)*"
)
PR_SET_PDEATHSIG = 1


class PipelineConfig(Section):
    dir: Path
    gpus: PositiveInt | Literal["all"] = "all"
    vars: dict[str, str] = {}
    stages: dict[str, str | None]


@dataclass(frozen=True)
class Stage:
    name: str
    words: list[str]
    output: Path | None
    recipe: dict[str, Any]
    """The resolved config of a training stage."""

    @property
    def command(self) -> str:
        return self.words[0]

    def inputs(self, made: Sequence[Path]) -> list[object]:
        """The state of the files that it names, apart from those that the pipeline has `made`."""
        named = [word.rpartition("=")[2] for word in self.words[1:]]
        data, task = self.recipe.get("data", {}), self.recipe.get("task", "")
        named += [*data.get("path", ()), *(data.get("validation") or ())]
        patterns = map(expanduser, named + [task] * task.endswith(".py"))
        named_paths = (Path(escape(p) if exists(p) else p) for p in patterns if p)
        found = (f for p in named_paths for glob in (p, p / "**") for f in files_matching(glob))
        files = {f for f in map(Path.resolve, found) if not any(map(f.is_relative_to, made))}
        return [[str(file), file.stat().st_size, file.stat().st_mtime_ns] for file in sorted(files)]


def _read_stage(app: Typer, name: str, line: str, values: dict[str, str]) -> Stage:
    """Checked now, so that a slip in the last stage does not wait for the first to train."""

    def fill(found: re.Match[str]) -> str:
        if found[1] not in values:
            raise GraftError(f"{found[0]} is not one of the vars")
        return values[found[1]]

    if not re.fullmatch(r"\w[\w.-]*", name):
        raise GraftError("a stage's name takes letters, digits, dots and dashes")
    # Filled in word by word, so that a value with spaces or quotes stays one word.
    words = [re.sub(r"\{(\w+)\}", fill, word) for word in shlex.split(line)]
    commands: dict[str, Any] = get_command(app).commands  # type: ignore[attr-defined]
    if not words or words[0] not in commands.keys() - {"run", "demo"}:
        raise GraftError("it must begin with a command, such as pretrain, sft or eval")
    command, rest = commands[words[0]], words[1:]
    if rest and rest[0] in getattr(command, "commands", ()):
        command = command.commands[rest.pop(0)]
    given = command.make_context(words[0], rest).params
    if kind := TRAINING_CONFIGS.get(words[0]):
        config = load_config(kind, given["config"], given["overrides"] or [])
        if isinstance(config, SftConfig):
            open_task(config.task)
        return Stage(name, words, config.run.dir, config.model_dump(mode="json"))
    add_task_files(given.get("task_files") or ())
    if words[0] == "chat":
        raise GraftError("chat waits for someone to type, so it cannot be a stage")
    if words[0] == "eval":
        Evaluation(given["task"], given["data"], shots=given["shots"])
    if words[0] == "eval" and not given["out"]:
        given["out"] = Path(values["dir"], "scores", f"{name}.json")
        words += ["--out", str(given["out"])]
    return Stage(name, words, given.get("out") and Path(given["out"]), {})


def _die_with_parent() -> None:
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGTERM)


class Pipeline:
    def __init__(self, app: Typer, name: str, overrides: Sequence[str] = ()) -> None:
        config = check(PipelineConfig, read_recipe(name, overrides, "pipelines"))
        self.app, self.folder = app, config.dir.expanduser()
        self.ranks = max(1, torch.cuda.device_count()) if config.gpus == "all" else config.gpus
        self.stages = list(self._read_stages(config))
        if any(stage.command == "serve" for stage in self.stages[:-1]):
            raise GraftError("serve never ends, so it must be the last stage")
        self.state: dict[str, dict[str, Any]] = {}

    def _read_stages(self, config: PipelineConfig) -> Iterator[Stage]:
        values = config.vars | {"dir": str(self.folder)}
        for name, line in config.stages.items():
            try:
                if line is not None:
                    yield _read_stage(self.app, name, line, values)
            except Exception as error:  # the parser of commands has errors of its own
                message = getattr(error, "format_message", error.__str__)()
                raise GraftError(f"stage {name}: {message}") from None

    def work(self) -> None:
        """Every stage but `serve`. One is done again if it, its files or an earlier one changed."""
        stages, path = [s for s in self.stages if s.command != "serve"], self.folder / STATE_FILE
        self._check_report()
        with locked(self.folder):
            self.state = {stage.name: {"finished": None, "seconds": 0.0} for stage in stages}
            if is_resumed := path.exists():
                saved = read_versioned(path, FORMAT_VERSION)
                if saved.keys() != {"stages"} or not isinstance(saved["stages"], dict):
                    raise GraftError(f"{path} was not written by graft run: choose another dir")
                self.state |= saved["stages"]
            try:
                self._run_stages(stages)
            except GraftError:
                if not (is_resumed or any(record["finished"] for record in self.state.values())):
                    path.unlink(missing_ok=True)  # refused at once, so there is nothing to resume
                raise

    def _run_stages(self, stages: Sequence[Stage]) -> None:
        made, key = [self.folder / STATE_FILE, self.folder / REPORT_FILE], ""
        made = [path.resolve() for path in (*made, *(s.output for s in stages if s.output))]
        for number, stage in enumerate(stages):
            key = digest([key, stage.words, stage.recipe, stage.inputs(made)])
            record = self.state[stage.name]
            if record["finished"] == key and (not stage.output or stage.output.exists()):
                print(f"== {stage.name}: finished before", flush=True)
                continue
            for later in stages[number:]:
                self.state[later.name]["finished"] = None
            self._move_earlier_output_aside(stage, record, key)
            self._save()
            print(f"\n== {stage.name}: graft {shlex.join(stage.words)}", flush=True)
            started = time.monotonic()
            try:
                self._execute(stage)
                record["finished"] = key
            finally:
                record["seconds"] += time.monotonic() - started
                if not (stage.output and stage.output.exists()):
                    record.pop("wrote", None)  # what appears there later is someone else's
                self._save()

    def _save(self) -> None:
        write_versioned(self.folder / STATE_FILE, FORMAT_VERSION, {"stages": self.state})

    def _move_earlier_output_aside(self, stage: Stage, record: dict[str, Any], key: str) -> None:
        """These commands overwrite nothing, so what the stage wrote before is moved aside."""
        if stage.command not in ("export", "adapters", "generate") or not (out := stage.output):
            return
        if stage.command == "generate" and record.get("begun") == key and out.exists():
            return  # it resumes
        record["begun"] = key
        if out.exists() and record.get("wrote") == str(out):
            print(f"the earlier {out} is now {out.rename(unused_path(out))}", flush=True)
        record["wrote"] = None if out.exists() else str(out)

    def _check_report(self) -> None:
        check_output(
            self.folder / REPORT_FILE, REPORT_FORM.fullmatch, "move it away, or choose another dir"
        )

    def report(self) -> Path:
        self._check_report()
        done = [(s.name, s.command, s.output) for s in self.stages if s.command != "serve"]
        seconds = {name: self.state[name]["seconds"] for name, _, _ in done}
        write_report(path := self.folder / REPORT_FILE, done, seconds)
        record_output(path, path.read_bytes())
        return path

    def _execute(self, stage: Stage) -> None:
        ranks = self.ranks if stage.command in TRAINING_CONFIGS else 1
        if ranks == 1 and not torch.cuda.is_available():
            if self.app(stage.words, standalone_mode=False):  # typer returns a code for Ctrl-C
                raise KeyboardInterrupt
            return
        # A process for each stage gives all of a GPU's memory back.
        torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
        torchrun.append("--local-addr=127.0.0.1")
        command = [sys.executable, *torchrun * (ranks > 1), "-m", "launch", *stage.words]
        in_child = _die_with_parent if sys.platform == "linux" else None
        with subprocess.Popen(command, preexec_fn=in_child) as process:
            try:
                process.wait()
            except KeyboardInterrupt:  # it has had the signal too, and is saving a checkpoint
                process.wait()
                raise
        if process.returncode:
            raise GraftError(f"stage {stage.name} failed; run the same command to go on from there")

    def serve(self) -> None:
        if self.stages and self.stages[-1].command == "serve":
            self.app(self.stages[-1].words, standalone_mode=False)
