"""`graft export`: a model, with its adapter and chat template, for other programs."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from adapters.lora.layers import block_linears
from adapters.lora.merge import copy_adapter, copy_tuning
from adapters.lora.store import open_adapter
from adapters.lora.updates import LayerUpdate, layer_updates
from adapters.manifest import read_manifest, template_of
from gpt.chat.model_template import own_template
from gpt.chat.tags import TagTemplate
from gpt.device.hardware import DTYPES
from gpt.errors import GraftError
from gpt.export.huggingface import stock_family, write_huggingface
from gpt.export.ollama import modelfile
from gpt.export.source import Source, Weights
from gpt.model.store import StoredModel, open_model
from gpt.model.transformer import GPT, empty_model
from gpt.notes import note
from gpt.storage.outputs import creating, write_output

FLOATS = ("float32", "bfloat16", "float16")
PRECISIONS = {"hf": FLOATS, "gguf": (*FLOATS, "q8_0", "q4_0")}


def export(
    model: str, adapter: str | None, kind: str, out: Path, dtype: str, *, merge: bool
) -> None:
    if kind not in PRECISIONS:
        raise GraftError(f"cannot export as {kind}: choose from {', '.join(PRECISIONS)}, space")
    if (dtype := dtype.lower()) not in PRECISIONS[kind]:
        raise GraftError(f"--dtype for {kind} is one of {', '.join(PRECISIONS[kind])}")
    base, stored = open_model(model), open_adapter(adapter) if adapter else None
    family, mapped, updates = stock_family(base.shape), _mapped(base), {}
    if stored:
        if not merge and family == "gpt2":  # it has one matrix where we have three
            raise GraftError("in GPT-2 an adapter must be merged: leave out --separate")
        if not merge and kind == "gguf" and stored.peft_config.get("use_dora"):
            raise GraftError("GGUF has no DoRA adapters: leave out --separate, to merge it")
        stored.check_base(base.identities)
        updates = layer_updates(stored, block_linears(mapped))
    tokenizer, own = base.tokenizer, read_manifest(base.folder)
    template = template_of(own, tokenizer) if own else own_template(tokenizer)
    if stored and (merge or kind == "gguf" or not template):  # or the base is for others too
        template = template_of(stored.manifest, tokenizer)
    if (tuned := stored.manifest if stored else own) and tuned.labels:
        tokenizer.chat = replace(tokenizer.chat, sampling={"temperature": 0.0})
    if isinstance(template, TagTemplate) and template.prefix_space and tokenizer.adds_space:
        note("this was trained with a space before each turn, which other programs leave out")
    source = Source(base.shape, tokenizer, template)
    weights = _merged(mapped, updates if merge else {})
    if kind == "gguf":
        _write_for_laptops(source, weights, {} if merge else updates, dtype, out)
        return
    with creating(out) as scratch:
        write_huggingface(source, weights, DTYPES[dtype], scratch)
        if stored and merge:
            copy_tuning(stored.folder, stored.manifest, scratch)
            return
        open_model(scratch).record_origin(base)
        if own:
            copy_tuning(base.folder, own, scratch)
        if stored:
            copy_adapter(stored, stored.manifest, scratch / "adapter")
            jinja = template_of(stored.manifest, tokenizer).as_jinja(tokenizer)
            (scratch / "adapter" / "chat_template.jinja").write_text(jinja, encoding="utf-8")


def _mapped(base: StoredModel) -> GPT:
    """The model as views of its files, which take no memory of their own."""
    model = empty_model(base.shape).requires_grad_(False)
    weights = {name: lazy.read() for name, lazy in base.weights_for(model).items()}
    model.load_state_dict(weights, strict=False, assign=True)  # a tied head has none of its own
    model.tie_head()
    return model


def _merged(model: GPT, updates: dict[str, LayerUpdate]) -> Weights:
    """Summed in fp32, which small updates need in order not to be rounded away."""
    for name, weight in model.named_parameters():
        update = updates.get(name.removesuffix(".weight"))
        yield name, update.merged(weight.float()) if update else weight.detach()


def _write_for_laptops(
    source: Source,
    weights: Weights,
    separate: dict[str, LayerUpdate],
    dtype: str,
    out: Path,
) -> None:
    """The model, the adapter if it is kept apart, and Ollama's Modelfile for them."""
    from gpt.export.llama_cpp import write_gguf, write_gguf_lora

    stem = out.name.removesuffix(".gguf")
    lora, recipe = out.parent / f"{stem}-lora.gguf", out.parent / f"{stem}.Modelfile"
    with creating(out) as scratch, ExitStack() as others:
        if separate:
            layers = {name: (update.down, update.up.T) for name, update in separate.items()}
            write_gguf_lora(source.shape, layers, others.enter_context(creating(lora)))
        write_gguf(source, weights, dtype, scratch)
    if separate:
        note(f"the adapter is {lora}, for llama.cpp's --lora")
    try:
        text = modelfile(source, out.name, lora.name if separate else None)
    except GraftError as error:
        note(f"wrote no Modelfile for Ollama: {error}")
    else:
        write_output(recipe, text, note)
