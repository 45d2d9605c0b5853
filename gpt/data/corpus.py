"""From `data.path` to tokens, whether it names raw text, shards or another trainer's files."""

from dataclasses import replace
from pathlib import Path

from gpt.config import CorpusConfig
from gpt.data.prepare import Preparation, prepare
from gpt.data.shards import Corpus, find_bin_files, is_prepared, open_bin_files, open_shards
from gpt.data.sources import is_remote
from gpt.errors import GraftError
from gpt.files import cache_dir, digest
from gpt.tokenizer import GPT2_VOCAB_SIZE, CharTokenizer, Tokenizer, load_tokenizer


def open_corpus(config: CorpusConfig, required: Tokenizer | None = None) -> Corpus:
    """Raw sources are tokenized into the cache on first use, and again when they change."""
    bin_files = [find_bin_files(path) for path in config.path]
    if len(bin_files) > 1 and all(bin_files) and not config.weights:  # train.bin and val.bin, say
        joined = open_bin_files(
            [file for files in bin_files for file in files], config.val_fraction
        )
        return _mixed([(config.path[0], 1.0, _capped(joined, config))], config, required)
    weights = config.weights or [1.0] * len(config.path)
    sources = [
        (path, w, _open_tokenized(path, config))
        for path, w in zip(config.path, weights, strict=True)
    ]
    ready = [(path, weight, _capped(corpus, config)) for path, weight, corpus in sources if corpus]
    raw = [(path, weight) for path, weight, corpus in sources if not corpus]

    if raw:
        tokenizer = _choose_tokenizer(config, required, ready[0][2].tokenizer if ready else None)
        job = Preparation(
            sources=[path for path, _ in raw],
            tokenizer=tokenizer,
            weights=[weight for _, weight in raw] if config.weights else None,
            val_fraction=config.val_fraction,
            column=config.column,
            max_tokens=config.max_tokens,
            max_documents=config.limit,
        )
        folder = cache_dir() / "tokens" / job.recipe()
        prepare(job, folder, wait=True)  # of several ranks, one works and the others find it done
        ready.append((raw[0][0], sum(weight for _, weight in raw), open_shards(folder)))
        required = tokenizer
    return _mixed(ready, config, required)


def _mixed(
    ready: list[tuple[str, float, Corpus]], config: CorpusConfig, required: Tokenizer | None
) -> Corpus:
    """One corpus from each source's name, weight and tokens."""
    first = ready[0][2].tokenizer
    tokenizer = _choose_tokenizer(config, required, first) or first
    splits = []
    for path, weight, corpus in ready:
        if corpus.tokenizer.fingerprint != tokenizer.fingerprint:
            raise GraftError(
                f"{path} was made with another tokenizer ({_describe(corpus.tokenizer)}) than this "
                f"run's ({_describe(tokenizer)}): prepare it again from its text"
            )
        share = weight if config.weights else corpus.train_tokens
        splits += [replace(split, weight=split.weight * share) for split in corpus.splits]
    content = [corpus.fingerprint for _, _, corpus in ready]
    return Corpus(splits, tokenizer, digest([content, config.weights]))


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
