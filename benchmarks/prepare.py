"""`graft prepare` beside bare tiktoken, on the Wikipedia sample and on ten copies of it.

The untuned corpus has very short documents and very long ones.
"""

import os
import tempfile
import time
from pathlib import Path

from benchmarks.common import GRAFT, data, options, report, timed
from benchmarks.untuned import OTHER_TEXT, SHORT_DOCUMENTS
from gpt.data.formats.documents import read_pieces
from gpt.data.sources.parts import find_parts
from gpt.tokenizer import GPT2Tokenizer, load_tokenizer


def bare_tiktoken_seconds(corpus: list[Path]) -> float:
    """Encoding alone, on all cores, of text that is already in memory."""
    tokenizer = load_tokenizer("gpt2")
    assert isinstance(tokenizer, GPT2Tokenizer)
    parts = (part for source in corpus for part in find_parts(str(source)))
    texts = [piece.text for part in parts for piece in read_pieces(part)]
    started = time.perf_counter()
    tokenizer.encoding.encode_ordinary_batch(texts, num_threads=os.cpu_count() or 1)
    return time.perf_counter() - started


def main(untuned: bool) -> None:
    names = [OTHER_TEXT, SHORT_DOCUMENTS] * 15 if untuned else ["wikipedia"]
    corpus, runs = list(map(data, names)), {}
    with tempfile.TemporaryDirectory() as folder:
        for copies in (1, 10):
            runs[copies] = timed(GRAFT, "prepare", *corpus * copies, "--out", f"{folder}/{copies}")
    bare = bare_tiktoken_seconds(corpus)  # last, since a child's peak memory starts from ours
    rows = [{"run": "bare tiktoken, 1 copy", "seconds": bare}]
    for copies, run in runs.items():
        share = bare * copies / run.seconds
        rows.append(
            {
                "run": f"graft prepare, {copies}x",
                "seconds": run.seconds,
                "peak MiB": run.peak_mib,
                "speed / tiktoken": share,
            }
        )
    report("prepare", rows, untuned)


if __name__ == "__main__":
    main(options(__doc__).parse_args().untuned)
