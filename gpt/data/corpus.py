"""From `data.path` to tokens, whether it names raw text, shards or another trainer's files."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from itertools import repeat
from pathlib import Path
from typing import NamedTuple

from gpt.config import CorpusConfig
from gpt.data.prepare import Preparation, prepare
from gpt.data.shards import (
    Corpus,
    ShardManifest,
    find_bin_files,
    is_prepared,
    open_bin_files,
    open_shards,
)
from gpt.data.sources.parts import is_remote, without_secrets
from gpt.errors import GraftError
from gpt.notes import ignore, note
from gpt.storage.files import cache_dir, digest
from gpt.tokenizer import GPT2_VOCAB_SIZE, CharTokenizer, Tokenizer, load_tokenizer


class _Source(NamedTuple):
    name: str
    weight: float
    corpus: Corpus


def open_corpus(config: CorpusConfig, required: Tokenizer | None = None) -> Corpus:
    """Raw sources are tokenized into the cache on first use, and again when they change."""
    ready, raw = _sort_sources(config)
    prepared_with = ready[0].corpus.tokenizer if ready else None
    tokenizer = _choose_tokenizer(config, required, prepared_with)
    if raw:
        ready.append(_tokenize(raw, config, tokenizer))
    tokenizer = tokenizer or ready[0].corpus.tokenizer
    splits = []
    for path, weight, corpus in ready:
        if corpus.tokenizer.fingerprint != tokenizer.fingerprint:
            raise GraftError(
                f"{path} was made with another tokenizer ({_describe(corpus.tokenizer)}) than this "
                f"run's ({_describe(tokenizer)}): prepare it again from its text"
            )
        share = weight if config.weights else corpus.train_tokens
        splits += [replace(split, weight=split.weight * share) for split in corpus.splits]
    return Corpus(splits, tokenizer, _fingerprint([corpus for _, _, corpus in ready], config))


def _fingerprint(corpora: list[Corpus], config: CorpusConfig) -> str:
    return digest([[corpus.fingerprint for corpus in corpora], config.weights])


def _sort_sources(config: CorpusConfig) -> tuple[list[_Source], dict[str, float]]:
    """The sources that are tokens already, and the weights of those that are text."""
    if not config.weights and all(find_bin_files(path, ignore) for path in config.path):
        # train.bin and val.bin, say, make one source.
        files = [file for path in config.path for file in find_bin_files(path)]
        corpus = open_bin_files(files, config.val_fraction)
        return [_Source(config.path[0], 1.0, _capped(corpus, config))], {}
    ready, raw = [], defaultdict[str, float](float)
    for path, weight in zip(config.path, config.weights or repeat(1.0), strict=False):
        if found := _open_tokenized(path, config):
            ready.append(_Source(path, weight, _capped(found, config)))
        else:
            raw[path] += weight
    return ready, raw


def _tokenize(raw: dict[str, float], config: CorpusConfig, tokenizer: Tokenizer | None) -> _Source:
    job = Preparation(
        sources=list(raw),
        tokenizer=tokenizer,
        weights=list(raw.values()) if config.weights else None,
        val_fraction=config.val_fraction,
        column=config.column,
        max_tokens=config.max_tokens,
        max_documents=config.limit,
    )
    first = cache_dir() / "tokens" / job.recipe()
    version = job.reader_version()
    folder = first if version == 1 else first.with_name(f"{first.name}-{version}")
    prepare(job, folder, wait=True)  # of several ranks, one works and the others find it done
    corpus = open_shards(folder)
    has_earlier = first != folder and is_prepared(first) and ShardManifest.read(first).is_complete
    if has_earlier and open_shards(first).fingerprint != corpus.fingerprint:
        names = ", ".join(map(without_secrets, raw))
        note(
            f"an earlier release of Graft read other text from {names}: "
            f"a run that it began goes on only with those tokens, data.path={first}"
        )
    return _Source(str(folder), sum(raw.values()), corpus)


def cached_tokens(config: CorpusConfig, fingerprint: str) -> Path | None:
    """The folder in the cache that, as `data.path`, gives the corpus with this fingerprint."""
    if config.weights:  # they belong to the sources, and so do not go with a single folder
        return None
    for folder in sorted(filter(is_prepared, (cache_dir() / "tokens").glob("*"))):
        with suppress(GraftError):  # unfinished or damaged
            found = _capped(open_shards(folder), config)
            if _fingerprint([found], config) == fingerprint:
                return folder
    return None


def peek_at_corpus(config: CorpusConfig, required: Tokenizer | None) -> tuple[int, int | None]:
    """The vocabulary's size, and the training tokens if they are known without tokenizing."""
    if all(_open_tokenized(path, config) for path in config.path):
        corpus = open_corpus(config, required)
        return corpus.tokenizer.vocab_size, corpus.train_tokens
    if required is None and config.tokenizer in (None, "gpt2"):
        return GPT2_VOCAB_SIZE, config.max_tokens
    tokenizer = _choose_tokenizer(config, required, None) or CharTokenizer.fit([])
    return tokenizer.vocab_size, config.max_tokens


def _describe(tokenizer: Tokenizer) -> str:
    return f"{tokenizer.kind}, {tokenizer.vocab_size:,} tokens"


def _open_tokenized(source: str, config: CorpusConfig) -> Corpus | None:
    if is_remote(source):
        return None
    if is_prepared(folder := Path(source).expanduser()):
        return open_shards(folder)
    if files := find_bin_files(source):
        return open_bin_files(files, config.val_fraction)
    return None


def _capped(corpus: Corpus, config: CorpusConfig) -> Corpus:
    """The first documents or tokens of data that is already tokenized and split."""
    splits = [
        replace(
            split,
            train=split.train.head(
                config.max_tokens and round(config.max_tokens * split.weight),
                config.limit and round(config.limit * split.weight),
                corpus.tokenizer.end_id,
            ),
        )
        for split in corpus.splits
    ]
    if all(len(a.train) == len(b.train) for a, b in zip(splits, corpus.splits, strict=True)):
        return corpus
    sizes = [len(split.train) for split in splits]
    return Corpus(splits, corpus.tokenizer, digest([corpus.fingerprint, sizes]))


def _choose_tokenizer(
    config: CorpusConfig, required: Tokenizer | None, prepared_with: Tokenizer | None
) -> Tokenizer | None:
    """None stands for characters, whose vocabulary the text has yet to give."""
    if required:
        return required
    if config.tokenizer == "char":
        if prepared_with and prepared_with.kind != "char":
            raise GraftError(
                f"data.path was made with another tokenizer ({_describe(prepared_with)}) "
                "than data.tokenizer=char"
            )
        return prepared_with
    if config.tokenizer:
        return load_tokenizer(config.tokenizer)
    return prepared_with or load_tokenizer("gpt2")
