import bz2
import csv
import functools
import gzip
import http.server
import json
import lzma
import os
import pickle
import random
import threading
import tracemalloc

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from gpt.config import CorpusConfig
from gpt.data import prepare
from gpt.data.corpus import open_corpus
from gpt.data.formats import documents, records, text_column
from gpt.data.prepare import Preparation
from gpt.data.shards import ShardManifest, open_shards
from gpt.data.sources.parts import zstd
from gpt.errors import GraftError
from gpt.storage.files import LOCK_FILE, cache_dir
from gpt.tokenizer import load_tokenizer
from tests.helpers import ASCII, write_jsonl

TEXTS = [f'Story {n}, "quoted";\nwith a second line {"x" * (n % 7)}.' for n in range(300)]
RECORDS = [{"id": n, "text": text} for n, text in enumerate(TEXTS)]
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS).encode()


def ids_of(stream):
    return [token for array in stream.arrays for token in array.tolist()]


def texts_of(stream, tokenizer=ASCII):
    return tokenizer.decode(ids_of(stream)).split("<|endoftext|>")[:-1]


def corpus_of(*paths, **keys):
    return open_corpus(
        CorpusConfig(
            path=list(map(str, paths)), **{"tokenizer": "char", "val_fraction": 0.1} | keys
        )
    )


def all_texts(corpus):
    streams = (stream for split in corpus.splits for stream in (split.train, split.val))
    return sorted(text for stream in streams for text in texts_of(stream, corpus.tokenizer))


def write_table(path, delimiter=",", above="", encoding="utf-8"):
    with path.open("w", newline="", encoding=encoding) as file:
        file.write(above)
        csv.writer(file, delimiter=delimiter).writerows(
            [["ID", " Text "], [], *enumerate(TEXTS), ["", ""]]
        )


WRITERS = {
    "a.jsonl": lambda path: path.write_bytes(b"\xef\xbb\xbf" + LINES.replace(b"\n", b"\r\n\r\n")),
    "a.jsonl.gz": lambda path: path.write_bytes(gzip.compress(LINES)),
    "a.json.xz": lambda path: path.write_bytes(lzma.compress(LINES)),
    "a.ndjson.bz2": lambda path: path.write_bytes(bz2.compress(LINES)),
    "a.jsonl.zst": lambda path: path.write_bytes(zstd.compress(LINES)),
    "a.json": lambda path: path.write_text(json.dumps(RECORDS, indent=2)),
    "array.jsonl": lambda path: path.write_text(json.dumps(RECORDS, indent=2)),
    "one-line.json": lambda path: path.write_text(json.dumps({"data": RECORDS})),
    "a.csv": write_table,
    "excel.CSV": lambda path: write_table(path, ";", "Export of 2 May;\r\n;\r\n", "utf-8-sig"),
    "a.tsv": lambda path: write_table(path, "\t"),
    "a.parquet": lambda path: pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS), path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_documents(tmp_path, name):
    WRITERS[name](tmp_path / name)
    assert all_texts(corpus_of(tmp_path / name)) == sorted(TEXTS)


def test_folders_and_globs(tmp_path):
    (tmp_path / "deep" / ".git").mkdir(parents=True)
    for n, name in enumerate(["a.txt", "deep/b.md", "deep/.git/c.txt", "d.png"]):
        (tmp_path / name).write_text(TEXTS[n])
    for source, expected in ((tmp_path, TEXTS[:2]), (tmp_path / "**" / "*.md", TEXTS[1:2])):
        (split,) = corpus_of(source).splits
        assert (
            ASCII.decode(ids_of(split.train) + ids_of(split.val)).split("<|endoftext|>")[:-1]
            == expected
        )


def test_a_url_is_fetched_once_and_its_key_is_not_stored(tmp_path):
    WRITERS["a.jsonl.gz"](tmp_path / "a.jsonl.gz")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/a.jsonl.gz?key=secret"
        assert all_texts(corpus_of(url)) == sorted(TEXTS)
        with pytest.raises(GraftError, match=r"could not download .*/b.jsonl.gz: .*404"):
            corpus_of(url.replace("a.jsonl", "b.jsonl"))
        server.shutdown()
    prepare.prepare(Preparation([url], ASCII), tmp_path / "shards")
    assert "secret" not in (tmp_path / "shards" / "manifest.json").read_text()


def test_a_data_set_streams_through_the_datasets_library(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # the library takes a folder of this name for the hub's repository
    (folder := tmp_path / "owner" / "name").mkdir(parents=True)
    for n in range(3):
        table = pyarrow.Table.from_pylist(RECORDS[n::3])
        pyarrow.parquet.write_table(table, folder / f"train-0000{n}-of-00003.parquet")
    assert all_texts(corpus_of("hf:owner/name@train")) == sorted(TEXTS)


def test_validation_is_whole_documents_and_shares_none_with_training(tmp_path):
    (split,) = corpus_of(write_jsonl(tmp_path / "a.jsonl", RECORDS * 2)).splits
    assert 30 < len(texts_of(split.val)) < 90
    assert not set(texts_of(split.val)) & set(texts_of(split.train))


def test_one_long_text_is_read_in_pieces_that_change_no_token_and_its_tail_validates(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(documents, "PIECE_CHARS", 200)
    text = "".join(
        random.Random(0).choices(["word", " ", "\n", "  ", "'s", "é", "12", ".", "🌱"], k=9000)
    )
    (tmp_path / "a.txt").write_text(text)
    corpus = corpus_of(tmp_path / "a.txt", tokenizer="gpt2")
    (split,), expected = corpus.splits, [*corpus.tokenizer.encode(text), corpus.tokenizer.end_id]
    assert ids_of(split.train) + ids_of(split.val) == expected
    assert len(split.val) == round(len(expected) / 10)


def test_memory_does_not_grow_with_one_huge_file(tmp_path):
    peaks = []
    for size in (1, 10):
        (path := tmp_path / f"{size}.txt").write_text("one long line " * 400_000 * size)
        tracemalloc.start()
        prepare.prepare(Preparation([str(path)], ASCII), tmp_path / str(size))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < max(2 * peaks[0], 2**25)


def test_an_interrupted_preparation_resumes_to_the_same_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(prepare, "SHARD_TOKENS", 1500)
    monkeypatch.setattr(prepare, "PIECE_CHARS", 400)
    paths = [str(write_jsonl(tmp_path / f"{n}.jsonl", RECORDS[n::2])) for n in range(2)]
    job, encode, seen = Preparation(paths, ASCII, val_fraction=0.1), ASCII.encode_array, []
    prepare.prepare(job, tmp_path / "unbroken")

    def failing(text):
        seen.append(text)
        if len(seen) == 220:
            raise KeyboardInterrupt
        return encode(text)

    monkeypatch.setattr(ASCII, "encode_array", failing)
    with pytest.raises(KeyboardInterrupt):
        prepare.prepare(job, tmp_path / "broken")
    with pytest.raises(GraftError, match="partly prepared"):
        open_shards(tmp_path / "broken")
    with pytest.raises(GraftError, match="other sources or settings"):
        prepare.prepare(Preparation(paths, ASCII), tmp_path / "broken")
    before = len(seen)
    prepare.prepare(job, tmp_path / "broken")
    assert len(seen) - before < 150
    unbroken, broken = (
        {p.name: p.read_bytes() for p in (tmp_path / name).iterdir()}
        for name in ("unbroken", "broken")
    )
    assert unbroken == broken


def test_caps_and_weights(tmp_path, graft):
    a, b = (write_jsonl(tmp_path / f"{n}.jsonl", RECORDS[n::2]) for n in range(2))
    options = ["--tokenizer=char", "--weight=3", "--weight=1", "--max-tokens=4000"]
    assert graft("prepare", a, b, "--out", tmp_path / "out", *options)[0] == 0
    mixed = corpus_of(tmp_path / "out").splits
    assert [len(split.train) + len(split.val) for split in mixed] == [3000, 1000]
    assert mixed[0].weight == pytest.approx(3 * mixed[1].weight)
    assert len(all_texts(corpus_of(a, limit=40))) == 40
    assert [len(texts_of(s.train)) for s in corpus_of(tmp_path / "out", limit=8).splits] == [6, 2]


def test_a_character_just_past_the_cap_does_no_harm(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [*RECORDS, {"text": "Córdoba"}])
    assert all_texts(corpus_of(path, limit=40)) == sorted(TEXTS[:40])


def test_raw_files_are_prepared_again_only_when_they_change(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", RECORDS)
    first = corpus_of(path).fingerprint
    os.utime(path, ns=(1, 1))
    assert corpus_of(path).fingerprint == first
    write_jsonl(path, RECORDS[1:])
    assert corpus_of(path).fingerprint != first


def test_shards_are_never_overwritten_or_used_with_another_tokenizer(tmp_path, graft):
    path, out = write_jsonl(tmp_path / "a.jsonl", RECORDS), tmp_path / "out"
    assert graft("prepare", path, "--out", out)[0] == graft("prepare", path, "--out", out)[0] == 0
    assert "other sources or settings" in graft("prepare", path, "--out", out, "--max-tokens=9")[2]
    assert "not empty" in graft("prepare", path, "--out", tmp_path)[2]
    assert corpus_of(out, tokenizer=None).tokenizer.kind == "gpt2"
    for other in ("char", "HuggingFaceTB/SmolLM2-135M"):
        with pytest.raises(GraftError, match="another tokenizer"):
            corpus_of(out, tokenizer=other)
    with pytest.raises(GraftError, match="name the folder"):
        corpus_of(out / "*.bin", tokenizer=None)
    os.truncate(out / "00-train-00000.bin", 100)
    with pytest.raises(GraftError, match="damaged"):
        corpus_of(out, tokenizer=None)


def test_shards_may_be_kept_inside_the_folder_of_their_text(tmp_path, graft):
    write_jsonl(tmp_path / "a.jsonl", RECORDS)
    for _ in range(2):
        assert graft("prepare", tmp_path, "--out", tmp_path / "out", "--tokenizer=char")[0] == 0
    assert all_texts(corpus_of(tmp_path / "out")) == sorted(TEXTS)


def test_llmc_and_nanogpt_files_are_read_as_they_are(tmp_path):
    tokens = np.array(load_tokenizer("gpt2").encode(" ".join(TEXTS)), "<u2")
    header = np.array([20240520, 1, len(tokens)] + [0] * 253, "<i4").tobytes()
    for name, start in {
        "llmc/web_train_000001": header,
        "llmc/web_val_000000": header,
        "nano/train": b"",
        "nano/val": b"",
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / f"{name}.bin").write_bytes(start + tokens.tobytes())
    for source in ("llmc", "llmc/*.bin", "nano"):
        (split,) = corpus_of(tmp_path / source, tokenizer=None).splits
        assert ids_of(split.train) == ids_of(split.val) == tokens.tolist()
    (split,) = corpus_of(*tmp_path.glob("nano/*"), tokenizer=None).splits
    assert len(split.train) == len(split.val) == len(tokens)


def test_nanogpt_characters_are_read_without_unpickling(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    meta = {"vocab_size": 3, "itos": dict(enumerate("\nab")), "trap": Trap()}
    (tmp_path / "meta.pkl").write_bytes(pickle.dumps(meta))
    np.array([1, 2, 0] * 20, "<u2").tofile(tmp_path / "train.bin")
    corpus = corpus_of(tmp_path)
    assert corpus.tokenizer.decode(ids_of(corpus.splits[0].val)) == "ab\nab\n"
    assert not (tmp_path / "unpickled").exists()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b" \n", "no text in"),
        ("a.txt", "café".encode("cp1252"), "not UTF-8"),
        ("a.txt", "text".encode("utf-16-le"), "not UTF-8"),
        ("a.txt.gz", gzip.compress(LINES)[:200], "cannot be read"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": \n', "line 3: not valid JSON"),
        ("a.jsonl", b'{"prose": "a"}', "line 1: no column called text.*one of prose"),
        ("a.jsonl", b'{"text": "%s"}' % (b"a" * 2000), "over 1,000 characters"),
        ("a.csv", b"text\nfine\none, two\n", "line 3: more cells than columns"),
        ("a.csv", b'text\n"never closed\nnext\n', "line 2: unexpected end"),
        ("a.csv", b"name,age\nAda,3\n", "no header with any of"),
        ("a.parquet", b"text", "cannot be read as Parquet"),
    ],
)
def test_bad_files_are_named_with_the_cause(tmp_path, monkeypatch, name, content, message):
    monkeypatch.setattr(records, "MAX_RECORD_CHARS", 1000)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(GraftError, match=message) as raised:
        corpus_of(tmp_path / name)
    assert name in str(raised.value)


def contents(folder):
    return {p: p.read_bytes() for p in folder.rglob("*") if p.is_file() and p.name != LOCK_FILE}


def test_prepare_says_what_it_read_and_what_it_did_not(tmp_path, graft):
    (folder := tmp_path / "parts").mkdir()
    for n in range(2):
        write_jsonl(folder / f"{n}.jsonl", [{"code": "A1", "description": t} for t in TEXTS[n::2]])
        (folder / f"{n}.py").write_text("KEY = 1")
    notes = graft("prepare", folder, "--out", tmp_path / "out", "--tokenizer=char")[2].splitlines()
    assert len(notes) == 2
    assert "skipped: 2 .py" in notes[0]
    assert notes[1].endswith("the text is the column description; ignored: code")
    assert all_texts(corpus_of(tmp_path / "out")) == sorted(TEXTS)


@pytest.mark.parametrize("after_a_failure", [False, True])
@pytest.mark.parametrize("name", ["tokenizer.json", "01-notes-2024.bin", "notes.txt", ".notes"])
def test_prepare_changes_no_file_of_the_user(tmp_path, graft, name, after_a_failure):
    (out := tmp_path / "out").mkdir()
    (path := tmp_path / "a.jsonl").write_text("{")
    if after_a_failure:
        graft("prepare", path, "--out", out, "--tokenizer=char")
    (out / name).write_text("mine")
    write_jsonl(path, RECORDS)
    before = contents(tmp_path)
    before.pop(out / "manifest.json", None)
    graft("prepare", path, "--out", out, "--tokenizer=char")
    assert before.items() <= contents(tmp_path).items()


def test_a_manifest_that_is_an_input_or_someone_elses_is_kept(tmp_path, graft):
    (path := tmp_path / "a.jsonl").write_text("{")
    (out := tmp_path / "out").mkdir()
    ShardManifest("as a kill left it", "", 0.01, []).write(out)
    assert "holds the input" in graft("prepare", out, "--out", out, "--tokenizer=char")[2]
    (out / "manifest.json").write_text('{"format_version": 1, "name": "mine"}')
    assert "not written by Graft" in graft("prepare", path, "--out", out, "--tokenizer=char")[2]
    assert "mine" in (out / "manifest.json").read_text()


def prepare_as_version_one(job, folder, monkeypatch, complete=True):
    """Shards as the first release left them, having read other text than today's readers do."""
    with monkeypatch.context() as patch:
        patch.setattr(text_column, "text_of", lambda record, column: record.fields[column].upper())
        prepare.prepare(job, folder)
    manifest = json.loads((folder / "manifest.json").read_text()) | {"format_version": 1}
    del manifest["reader_version"]
    manifest["sources"][0]["complete"] = complete
    (folder / "manifest.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize(
    ("complete", "said", "case"), [(True, "is kept", str.upper), (False, "starts again", str)]
)
def test_shards_of_earlier_readers_open_whole_and_are_never_added_to(
    tmp_path, monkeypatch, capsys, complete, said, case
):
    job = Preparation([str(write_jsonl(tmp_path / "a.jsonl", RECORDS))], ASCII, val_fraction=0.1)
    prepare_as_version_one(job, tmp_path / "out", monkeypatch, complete)
    prepare.prepare(job, tmp_path / "out")
    assert said in capsys.readouterr().err
    assert all_texts(open_shards(tmp_path / "out")) == sorted(map(case, TEXTS))


def test_cached_tokens_of_earlier_readers_are_named_but_not_reused(tmp_path, monkeypatch, capsys):
    path = write_jsonl(tmp_path / "a.jsonl", RECORDS)
    job = Preparation([str(path)], None, val_fraction=0.1)
    prepare_as_version_one(job, earlier := cache_dir() / "tokens" / job.recipe(), monkeypatch)
    assert all_texts(corpus_of(path)) == sorted(TEXTS)
    assert f"data.path={earlier}\n" in capsys.readouterr().err
    assert all_texts(corpus_of(earlier)) == sorted(map(str.upper, TEXTS))
