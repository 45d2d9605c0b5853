"""Passages ranked by BM25 and, in a hybrid index, by a sentence embedding model too."""

import logging
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain, zip_longest
from typing import Any, Self

import bm25s
import numpy as np
import pyarrow
import Stemmer
from numpy.typing import NDArray

from adapters.retrieval.passages import Passage, Search
from gpt.errors import GraftError

# Words and numbers; scripts that have no spaces are taken a character at a time.
UNSPACED = r"\u3040-\u30ff\u3400-\u9fff"
MARKS = r"\u0300-\u036f\u0900-\u0963\u0971-\u0e7f"  # vowel signs, which Python takes for no letters
WORD = rf"(?:[^\W_{UNSPACED}]|[{MARKS}]){{2,}}|[\d{UNSPACED}]"
MAX_QUERY_WORDS = 256

Vectors = NDArray[np.float32]
logging.getLogger("bm25s").setLevel(logging.WARNING)


def _words(texts: Sequence[str], as_ids: bool) -> Any:
    stemmer = Stemmer.Stemmer("english")  # not to be shared between threads
    plain = [unicodedata.normalize("NFKC", text) for text in texts]  # PDFs are full of ligatures
    return bm25s.tokenize(
        plain, token_pattern=WORD, stemmer=stemmer, return_ids=as_ids, show_progress=False
    )


@cache
def _embedding_model(name: str) -> Any:
    try:
        from sentence_transformers import SentenceTransformer
    except ImportError:
        raise GraftError("a hybrid index needs the extra: pip install '.[hybrid]'") from None
    try:
        return SentenceTransformer(name, model_kwargs={"use_safetensors": True})
    except (OSError, ValueError) as error:
        raise GraftError(f"the embedding model {name} does not load: {error}") from None


def embed(model: str, texts: list[str]) -> Vectors:
    return _embedding_model(model).encode(texts, normalize_embeddings=True)


@dataclass(frozen=True)
class Index:
    table: pyarrow.Table
    """The columns `text` and `source`."""
    bm25: bm25s.BM25
    embedding_model: str | None = None
    vectors: Vectors | None = None

    @classmethod
    def of(cls, passages: Sequence[Passage]) -> Self:
        words = _words([f"{passage.source}\n{passage.text}" for passage in passages], as_ids=True)
        if not words.vocab.keys() - {""}:
            raise GraftError("there is no text to index; a scanned PDF needs OCR first")
        bm25 = bm25s.BM25(k1=0.9, b=0.4)  # the usual values for passages
        bm25.index(words, show_progress=False)
        texts, sources, _ = zip(*passages, strict=True)
        columns = {"text": pyarrow.array(texts, pyarrow.large_string()), "source": sources}
        return cls(pyarrow.table(columns), bm25)

    def search(self, question: str, count: int) -> list[Passage]:
        (words,) = _words([question], as_ids=False)
        known = self.bm25.get_tokens_ids(list(dict.fromkeys(words)))[-MAX_QUERY_WORDS:]
        scores = _as_shares(self.bm25.get_scores_from_ids(known))
        if self.embedding_model and self.vectors is not None:
            closeness = self.vectors @ embed(self.embedding_model, [question])[0]
            scores = _as_shares(scores + _as_shares(closeness))
        best = np.argpartition(-scores, min(count, len(scores)) - 1)[:count]
        return [
            Passage(self.table["text"][i].as_py(), self.table["source"][i].as_py(), score)
            for score, i in sorted(((float(scores[i]), int(i)) for i in best), reverse=True)
            if score > 0
        ]


def _as_shares(scores: Vectors) -> Vectors:
    return scores / max(scores.max(), 1e-9)


def search_of(*indexes: Index | None) -> Search | None:
    """Several indexes take turns: their scores cannot be compared."""
    present = [index for index in indexes if index]

    def search(question: str, count: int) -> list[Passage]:
        rankings = (index.search(question, count) for index in present)
        return list(filter(None, chain.from_iterable(zip_longest(*rankings))))[:count]

    return search if present else None
