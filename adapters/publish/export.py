"""`graft export`: a model, with its adapter and chat template, for other programs."""

from pathlib import Path

from adapters.lora.merge import copy_adapter, copy_tuning, merged_model
from adapters.lora.store import open_adapter
from adapters.manifest import read_manifest, template_of
from gpt.chat.model_template import own_template
from gpt.device.hardware import DTYPES
from gpt.errors import GraftError
from gpt.export.huggingface import stock_family, write_huggingface
from gpt.model.store import open_model
from gpt.storage.outputs import creating

PRECISIONS = {"hf": ("float32", "bfloat16", "float16"), "gguf": ("float32", "float16")}


def export(
    model: str, adapter: str | None, kind: str, out: Path, dtype: str, *, merge: bool
) -> None:
    if kind not in PRECISIONS:
        raise GraftError(f"cannot export as {kind}: choose from {', '.join(PRECISIONS)}, space")
    if dtype not in PRECISIONS[kind]:
        raise GraftError(f"--dtype for {kind} is one of {', '.join(PRECISIONS[kind])}")
    base, stored = open_model(model), open_adapter(adapter) if adapter else None
    family = stock_family(base.shape)
    if stored and not merge:
        if kind == "gguf" or family == "gpt2":  # GPT-2 has one matrix where we have three
            raise GraftError("in GGUF and in GPT-2 an adapter must be merged: leave out --separate")
        stored.check_base(base.identities)
    manifest = stored.manifest if stored else read_manifest(base.folder)
    is_chat = manifest or own_template(base.tokenizer)
    template = template_of(manifest, base.tokenizer).as_jinja(base.tokenizer) if is_chat else None
    with creating(out) as scratch:
        weights = merged_model(base, stored if merge else None).to(DTYPES[dtype])
        if kind == "gguf":
            from gpt.export.llama_cpp import write_gguf

            write_gguf(weights, base.tokenizer, template, scratch)
            return
        write_huggingface(weights, base.tokenizer, template, scratch)
        if stored and merge:
            copy_tuning(stored.folder, stored.manifest, scratch)
            return
        open_model(scratch).record_origin(base)
        if own := read_manifest(base.folder):
            copy_tuning(base.folder, own, scratch)
        if stored:
            copy_adapter(stored, stored.manifest, scratch / "adapter")
