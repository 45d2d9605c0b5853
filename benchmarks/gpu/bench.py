"""What every part of the GPU check works with: a folder, random data, and the size to run at."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from gpt.device.hardware import default_device
from gpt.model.shape import Shape
from gpt.model.store import save_model
from gpt.model.transformer import GPT
from gpt.tokenizer import GPT2_VOCAB_SIZE, CharTokenizer

SMOLLM_SHAPE = {"layers": 30, "width": 576, "heads": 9, "kv_heads": 3, "ffn_width": 1536}


def wide_tokenizer(size: int) -> CharTokenizer:
    """A vocabulary of a real size that needs no download."""
    return CharTokenizer.of(chr(code) for code in range(10, size + 9))


@dataclass(frozen=True)
class Bench:
    folder: Path
    small: bool
    """A rehearsal, which a CPU can run."""
    wikipedia: Path | None
    shakespeare: Path | None

    @property
    def on_gpu(self) -> bool:
        return default_device().type == "cuda"

    def random_tokens(self) -> list[str]:
        """The keys for a corpus with as many different tokens as GPT-2 has."""
        vocabulary, count = (200, 30_000) if self.small else (GPT2_VOCAB_SIZE, 4_000_000)
        if not (path := self.folder / "random.txt").exists():
            codes = np.random.default_rng(0).integers(256, vocabulary + 150, count, dtype="<u4")
            path.write_text(codes.tobytes().decode("utf-32-le"), encoding="utf-8")
        return [f"data.path={path}", "data.tokenizer=char", "data.val_fraction=0.05"]

    def learnable_tokens(self) -> list[str]:
        """The keys for a text on which a few steps make a difference that can be checked."""
        (path := self.folder / "counting.txt").write_text(" ".join(map(str, range(1000))) * 10)
        return [f"data.path={path}", "data.tokenizer=char", "data.val_fraction=0.05"]

    def random_base(self) -> Path:
        """SmolLM2-135M's shape."""
        if not (path := self.folder / "base").exists():
            tiny = {"layers": 2, "width": 64, "heads": 4, "kv_heads": 2}
            tokenizer = wide_tokenizer(256 if self.small else 49_152)
            switches = {"qk_norm": False, "init": "gpt2", "vocab_size": tokenizer.vocab_size}
            torch.manual_seed(0)
            model = GPT(Shape(**(tiny if self.small else SMOLLM_SHAPE), **switches)).initialise()
            save_model(model, tokenizer, path)
        return path
