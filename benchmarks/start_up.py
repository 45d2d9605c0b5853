"""Whole processes that print a short and a long answer, beside transformers with peft."""

import sys
import tempfile
from pathlib import Path

from benchmarks.common import GRAFT, native_dtype, options, random_adapters, report, timed
from benchmarks.untuned import base_model

PEER = """
import sys, pathlib, transformers
from benchmarks.peers.peft_server import generate, load_with_adapters
base, folder, dtype, prompt, tokens = sys.argv[1:]
model = load_with_adapters(base, pathlib.Path(folder), dtype)
tokenizer = transformers.AutoTokenizer.from_pretrained(base)
inputs = tokenizer(prompt, return_tensors="pt").to(model.device)
print(tokenizer.decode(generate(model, ["a00"], **inputs, max_new_tokens=int(tokens))[0]))
"""
PROMPT = "Once upon a time"


def main(scratch: Path, untuned: bool) -> None:
    base, folder = base_model(scratch, untuned), scratch / "adapters"
    (name,) = random_adapters(base, folder, 1)
    rows = [{"command": "graft --help", "Graft, s": timed(GRAFT, "--help").seconds}]
    for tokens in (8, 200):
        settings = [f"--max-new-tokens={tokens}", "--temperature=0", "--repetition-penalty=1"]
        ours = timed(GRAFT, "generate", base, PROMPT, "--adapter", folder / name, *settings)
        templated = f"<|user|>\n{PROMPT}\n<|assistant|>\n"
        theirs = timed(sys.executable, "-c", PEER, base, folder, native_dtype(), templated, tokens)
        rows.append(
            {
                "command": f"graft generate, {tokens} tokens",
                "Graft, s": ours.seconds,
                "peer, s": theirs.seconds,
                "speed-up": theirs.seconds / ours.seconds,
                "same text": ours.output.strip() == theirs.output.strip(),
            }
        )
    report("start_up", rows, untuned)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), options(__doc__).parse_args().untuned)
