"""No command changes or removes a file that it did not write."""

import json
import random
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import yaml

from gpt.errors import GraftError
from gpt.storage.files import LOCK_FILE, locked
from gpt.storage.outputs import CHECKSUMS_FILE, creating, write_output
from gpt.storage.run_folder import checkpoint_folder, checkpoint_steps
from gpt.train.resuming.checkpoints import Checkpoints, Progress
from launch.toy_data import toy_records
from tests.helpers import (
    PRETRAIN_RECIPE,
    SFT_RECIPE,
    random_model,
    run_pretrain,
    run_sft,
    save_model,
    write_jsonl,
)
from tests.serving import peft_adapter

pytestmark = pytest.mark.slow

COMMANDS = {
    "prepare": "prepare {text} --tokenizer char --out {out}",
    "index": "index {text} --out {out}",
    "pretrain": f"pretrain --config {PRETRAIN_RECIPE} data.path={{text}} run.dir={{out}} {{steps}}",
    "sft": f"sft --config {SFT_RECIPE} model.base={{base}} data.path={{examples}} "
    "run.dir={out} {steps}",
    "eval": "eval {base} --task perplexity --limit 1 --data {text} --out {out}",
    "hf": "export {base} --adapter {adapter} --separate --format hf --out {out}",
    "gguf": "export {base} --format gguf --out {out}",
    "space": "export {base} --adapter {adapter} --format space --out {out}",
    "merge": "adapters merge {adapter} --base {base} --out {out}",
    "bind": "adapters bind {adapter} --base {base} --out {out}",
    "toy-data": "toy-data --out {out}",
    "run": "run {pipeline} dir={out} vars.text={text}",
}
# What commands write or once used as scratch, and so what a user's file is most at risk as.
NAMES = """
    notes.txt config.yaml test.jsonl test.new.jsonl run.json metrics.jsonl loss.png report.md
    result/notes.txt result-step-2/notes.txt .result.partial .config.yaml.partial/notes.txt
    checkpoints/step-00000001/notes.txt checkpoints/step-1/notes.txt checkpoints/.step-notes/a
    pipeline.json scores/scores.json copy.gguf.old-1 data/qa.jsonl adapters/samples.json
    manifest.json tokenizer.json 00-train-0001.bin vectors.npy passages.arrow graft-index.json
""".split()  # noqa: SIM905
EDITED = {"config.yaml", "test.jsonl", "report.md", "qa.jsonl", "samples.json", "scores.json"}


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def places(tmp_path, monkeypatch, corpus):
    monkeypatch.chdir(tmp_path)
    Path("text.txt").write_text(Path(corpus.partition("=")[2]).read_text()[:9000])
    write_jsonl(Path("qa.jsonl"), toy_records("qa", 100))
    peft_adapter(save_model(random_model(), Path("base")), "adapter", 0)
    stages = {
        "scores": "eval base --task perplexity --limit 1 --data {text}",
        "copy": "export base --format gguf --out {dir}/copy.gguf",
    }
    Path("p.yaml").write_text(yaml.safe_dump({"dir": "p", "stages": stages}, sort_keys=False))
    names = {"text": "text.txt", "examples": "qa.jsonl", "pipeline": "p.yaml"}
    return names | {"base": "base", "adapter": "adapter", "steps": "train.max_steps=2"}


@pytest.mark.parametrize("command", COMMANDS)
def test_no_command_changes_or_removes_a_file_that_it_did_not_write(
    graft, tmp_path, places, command
):
    draw, mine = random.Random(command), {p: c for p, c in contents(tmp_path).items() if c}

    def write(path, content):
        if not (path.is_dir() or any(parent.is_file() for parent in path.parents)):
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("ab") as file:
                file.write(content)
            mine[path] = path.read_bytes()

    def run(out, steps=2):
        before = set(tmp_path.rglob("*"))
        words = COMMANDS[command].format(
            **places | {"out": out, "steps": f"train.max_steps={steps}"}
        )
        code, output, errors = graft(
            *words.split(), *["train.checkpoint_every=1"] * ("run.dir" in words)
        )
        for path, content in list(mine.items()):
            if "the earlier result is now" in output and path.parent == tmp_path / out / "result":
                del mine[path]  # it goes along with its folder, and the command says where to
                path = tmp_path / output.partition(" is now ")[2].split()[0] / path.name
                mine[path] = content
            assert path.is_file(), (words, path)
            assert path.read_bytes() == content, (words, path)
        if code:
            assert errors.count("error:") == 1, errors
            added = set(tmp_path.rglob("*")) - before
            litter = (
                p for p in added if p.name == LOCK_FILE or (p.is_dir() and not any(p.iterdir()))
            )
            assert "== copy" in output or not list(litter), words
        return code

    for name in (".out.partial", ".out.replaced/notes.txt"):
        write(tmp_path / name, b"mine")
    assert run("out") == 0
    for out in (".", "text.txt", "qa.jsonl", "base", "adapter", "p.yaml", "text.txt/below"):
        run(out)
    for number in range(6):  # into folders that hold the user's files alone
        for name in draw.sample(NAMES, draw.randint(1, 3)):
            write(tmp_path / f"mine-{number}" / name, draw.choice([b"mine", b'{"mine": 1}\n']))
        run(f"mine-{number}")
    for steps in range(3, 7):  # over its own output, which the user has worked in
        out = tmp_path / "out"
        for path in [path for path in sorted(out.rglob("*")) if path.name in EDITED]:
            if draw.random() < 0.5:
                write(path, b"# mine\n")
        for path in (out, *(out / name for name in draw.sample(NAMES, 8))):
            if not path.exists() or path == out:
                write(path, b"mine")
        write(tmp_path / "text.txt", b" More." * (command in ("index", "run")))
        run("out", steps)


@pytest.mark.parametrize("command", sorted(COMMANDS.keys() - {"toy-data"}))
def test_a_command_that_is_refused_for_its_input_leaves_nothing(graft, tmp_path, places, command):
    Path("bad.csv").write_text("a,b\n1,2\n")
    other = {"text": "bad.csv", "examples": "bad.csv", "out": "new/deep/out"}
    weights = Path("base/model.safetensors")
    weights.write_bytes(weights.read_bytes()[:100])
    before = contents(tmp_path)
    assert graft(*COMMANDS[command].format(**places | other).split())[0] == 1
    assert contents(tmp_path) == before


def test_a_folder_that_was_refused_as_an_output_is_still_read(graft, places):
    Path("docs/bees").mkdir(parents=True)
    Path("docs/bees/a.txt").write_text("Bees make honey.")
    for command in ("prepare", "pretrain", "sft", "index"):
        assert graft(*COMMANDS[command].format(**places, out="docs/bees").split())[0] == 1
    assert "1 passages" in graft("index", "docs", "--out", "found")[1]


def test_rows_added_to_the_test_file_and_notes_in_the_config_outlive_a_longer_run(
    tmp_path, sft_keys, capsys
):
    run = run_sft(tmp_path / "run", *sft_keys, "train.max_steps=1")
    (run / CHECKSUMS_FILE).unlink()  # such a folder's outputs are known by their form
    run_sft(run, *sft_keys, "train.max_steps=2")
    assert "max_steps: 2" in (run / "config.yaml").read_text()
    edited = {name: (run / name).read_text() + "# mine\n" for name in ("test.jsonl", "config.yaml")}
    for name, text in edited.items():
        (run / name).write_text(text)
    run_sft(run, *sft_keys, "train.max_steps=3")
    assert {name: (run / name).read_text() for name in edited} == edited
    assert "max_steps: 3" in (run / "config.new.yaml").read_text()
    assert "config.new.yaml" in capsys.readouterr().out


def test_an_output_is_replaced_until_it_is_changed_and_never_as_an_input(tmp_path):
    path, said = tmp_path / "a.txt", []
    for text in ("one", "two"):
        write_output(path, text, said.append)
    assert (path.read_text(), said) == ("two", [])
    write_output(path, "three", said.append, inputs=[str(path)])
    path.write_text("mine")
    write_output(path, "four", said.append)
    assert (path.read_text(), (tmp_path / "a.new.txt").read_text(), len(said)) == (
        "mine",
        "four",
        2,
    )


def test_scores_that_were_annotated_or_are_an_input_are_not_replaced(graft, places):
    command = "eval base --task qa --limit 1 --data qa.jsonl --out scores.json".split()  # noqa: SIM905
    assert graft(*command)[0] == 0
    assert "is an input" in graft(*command, "--answers", "scores.json")[2]
    scores = json.loads(Path("scores.json").read_text())
    scores["base"]["answers"][0]["verdict"] = "wrong"
    Path("scores.json").write_text(json.dumps(scores))
    assert "has been changed" in graft(*command)[2]


def test_a_report_is_known_by_its_form_where_there_is_no_checksum(graft, places):
    command = COMMANDS["run"].format(**places, out="out").split()
    for notes, code in (("", 0), ("", 0), ("It went well.\n", 1)):
        if Path("out").exists():
            Path("out", CHECKSUMS_FILE).unlink()
            Path("out/report.md").write_text(Path("out/report.md").read_text() + notes)
        assert graft(*command)[0] == code


def test_a_checkpoint_keeps_what_the_user_put_into_it(tmp_path, corpus):
    run = run_pretrain(tmp_path / "run", corpus, "train.max_steps=2", "train.checkpoint_every=1")
    (notes := checkpoint_folder(run, 1) / "notes.txt").write_text("mine")
    run_pretrain(run, corpus, "train.max_steps=5", "train.checkpoint_every=1")
    assert {1, 3} & set(checkpoint_steps(run)) == {1}
    Checkpoints(run, 2).save(Progress(step=1), {}, lambda *_: None)
    assert notes.read_text() == "mine"


def test_what_appears_while_an_export_is_written_is_not_replaced(tmp_path):
    with pytest.raises(GraftError, match="exists already"), creating(tmp_path / "out") as scratch:
        scratch.write_text("ours")
        (tmp_path / "out").write_text("mine")
    assert contents(tmp_path) == {tmp_path / "out": b"mine"}


def test_a_lock_that_is_taken_away_still_admits_one_holder_at_a_time(tmp_path):
    holders = []

    def hold(number):
        with pytest.raises(GraftError), locked(tmp_path / "new" / "folder", wait=True):
            holders.append(number)
            (tmp_path / "busy").write_text("gives the others a turn")
            assert holders == [number]
            holders.clear()
            raise GraftError("refused")

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(hold, range(300)))


@pytest.mark.parametrize("command", ["pretrain", "sft"])
@pytest.mark.parametrize("keys", [{"lr": 0.1}, {"id": "mine", "identity": {"name": "Ana"}}])
def test_a_run_json_of_the_users_is_no_run(graft, tmp_path, places, command, keys):
    Path("out").mkdir()
    Path("out/run.json").write_text(json.dumps({"format_version": 1, **keys}))
    before = contents(tmp_path)
    code, _, errors = graft(*COMMANDS[command].format(**places, out="out").split())
    assert (code, contents(tmp_path)) == (1, before)
    assert "run.json was not written by Graft" in errors


@pytest.mark.parametrize("command", ["pretrain", "sft"])
def test_a_runs_config_is_not_replaced_when_it_is_the_recipe(graft, places, command):
    assert graft(*COMMANDS[command].format(**places, out="out").split())[0] == 0
    recipe = Path("out/config.yaml").read_text()
    assert graft(command, "--config", "out/config.yaml", "train.max_steps=3")[0] == 0
    assert Path("out/config.yaml").read_text() == recipe
    assert "max_steps: 3" in Path("out/config.new.yaml").read_text()


@pytest.mark.parametrize("keys", [[], ["data.max_tokens=5000"]])
def test_a_run_whose_data_has_changed_is_told_where_its_tokens_are(graft, places, keys):
    command = [*COMMANDS["pretrain"].format(**places, out="out").split(), *keys]
    assert graft(*command)[0] == 0
    Path("text.txt").write_text("More. " + Path("text.txt").read_text())
    errors = graft(*command)[2]
    assert "the data has changed, or this release of Graft reads it differently" in errors
    tokens = re.search(r"data\.path=[^,]+", errors)[0]
    assert "holds step 3" in graft(*command, tokens, "train.max_steps=3")[1]
