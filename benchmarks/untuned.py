"""What `--untuned` puts in place of the inputs that Graft was developed on."""

from pathlib import Path

from benchmarks.common import SMOLLM

OTHER_TEXT = "wikitext2_test.txt.gz"
SHORT_DOCUMENTS = "lambada_test.jsonl.gz"


def base_model(folder: Path, untuned: bool) -> str:
    """SmolLM2-135M, or Graft's own 124M shape with random fp32 weights, which peft can load too."""
    if not untuned:
        return SMOLLM
    import torch

    from gpt.export.huggingface import write_huggingface
    from gpt.export.source import Source
    from gpt.model.shape import Shape
    from gpt.model.transformer import GPT
    from gpt.tokenizer import load_tokenizer

    torch.manual_seed(0)
    model = GPT(Shape(init="gpt2", context=2048)).initialise()
    tokenizer = load_tokenizer("gpt2")
    source = Source(model.shape, tokenizer)
    write_huggingface(source, model.named_parameters(), torch.float32, folder / "base")
    return str(folder / "base")
