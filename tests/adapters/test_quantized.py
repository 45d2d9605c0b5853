"""QLoRA and quantized inference, against transformers and peft on bitsandbytes."""

import json

import peft
import pytest
import torch
import torch.nn.functional as F

import graft as api
from adapters.answering.assistant import Assistant
from adapters.config import SftConfig
from benchmarks.qlora import in_transformers, validation_losses
from gpt.generate import weights
from gpt.model.loading import compressed
from gpt.recipes import load_config
from launch.cli import app
from tests.helpers import SFT_RECIPE, random_model, save_model

NF4 = "model.quantize=nf4"


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    """A model as Graft stores it, and the same for transformers."""
    folder = tmp_path_factory.mktemp("stock")
    ours = save_model(
        random_model(width=64, kv_heads=2, ffn_width=96, pad_vocab_to=1), folder / "ours"
    )
    app(
        ["export", str(ours), "--out", str(folder / "hf"), "--format=hf", "--dtype=float32"],
        standalone_mode=False,
    )
    return ours, folder / "hf"


@pytest.mark.parametrize(
    ("keys", "error"),
    [("", 1e-4), ("lora.variant=dora", 1e-4), ("train.precision=bfloat16", 1e-2)],
)
def test_qlora_learns_what_peft_does_and_its_adapter_loads_there(
    tmp_path, stock, sft_keys, keys, error
):
    keys = [sft_keys[0], f"model.base={stock[0]}", f"run.dir={tmp_path}", NF4, *keys.split()]
    config = load_config(SftConfig, SFT_RECIPE, [*keys, "train.max_steps=6"])
    losses = validation_losses(config, stock[1], "float32")
    assert losses.pop("untrained") > 1.05 * losses["Graft"]
    assert list(losses.values()) == pytest.approx([losses["peft"]] * 3, rel=error)

    loaded = peft.PeftModel.from_pretrained(
        in_transformers(stock[1], "float32"), tmp_path / "result"
    ).train()
    assistant, tokens = Assistant(stock[0], "float32", quantize="nf4"), torch.arange(40)[None]
    assistant.multi_lora.select_for_all(assistant.load_adapter(tmp_path).adapter)
    torch.testing.assert_close(assistant.model(tokens), loaded(tokens).logits, atol=1e-3, rtol=0)


def test_a_run_is_held_to_its_quantization_and_its_adapter_is_an_ordinary_one(
    graft, tmp_path, base, sft_keys
):
    for name, began, changed in ("plain", [], [NF4]), ("nf4", [NF4], []):
        command = ["sft", "--config", SFT_RECIPE, *sft_keys, f"run.dir={tmp_path / name}"]
        assert graft(*command, *began, "train.max_steps=1")[0] == 0
        code, _, errors = graft(*command, *changed, "train.max_steps=2")
        assert (code != 0, "holds another run" in errors, NF4 in errors) == (True, True, True)
    assert "resuming from step 1" in graft(*command, NF4, "train.max_steps=2")[1]
    run, merged = tmp_path / "nf4", tmp_path / "merged"
    assert graft("adapters", "merge", run, "--base", base, "--out", merged)[0] == 0
    ask = {"temperature": 0, "max_new_tokens": 8}
    answers = (api.load(*given, dtype="float32") for given in ((base, run), (merged,)))
    assert len({model.generate("Hello", **ask) for model in answers}) == 1


@pytest.mark.parametrize(
    ("key", "message"),
    [("method=full", "cannot be trained"), ("zero.stage=3", "cannot be sharded")],
)
def test_what_4_bit_weights_cannot_do_is_refused(graft, tmp_path, sft_keys, key, message):
    assert (
        message
        in graft("sft", "--config", SFT_RECIPE, *sft_keys, f"run.dir={tmp_path}", NF4, key)[2]
    )


def test_the_commands_take_quantize(graft, base, corpus):
    data = corpus.partition("=")[2]
    command = ["eval", base, "--task=perplexity", "--data", data, "--limit=2", "--json"]
    options = "--limit=2", "--quantize=nf4", "--quantize=int8", "--int8"
    exact, nf4, int8, alias = (json.loads(graft(*command, one)[1])["loss"] for one in options)
    assert exact != nf4 == pytest.approx(exact, rel=0.05)
    assert exact != int8 == alias
    assert api.evaluate(base, "perplexity", data, limit=2, quantize="nf4")["loss"] == nf4
    assert graft("generate", base, "Hi", "--quantize=nf4", "--max-new-tokens=2")[0] == 0
    assert "choose nf4 or int8" in graft("generate", base, "Hi", "--quantize=fp4")[2]
    assert "exclude each other" in graft("generate", base, "Hi", "--quantize=nf4", "--int8")[2]


@pytest.mark.parametrize("size", [(192, 576), (40, 32)])
def test_nf4_in_pieces_is_each_weights_nearest_level(monkeypatch, size):
    monkeypatch.setattr(compressed, "QUANTIZED_AT_ONCE", 128)
    monkeypatch.setattr(compressed, "DEQUANTIZED_AT_ONCE", 10_000)
    linear = torch.nn.Linear(*size)
    layer = compressed.Nf4Linear(linear)
    layer.compress(linear.weight.detach())
    levels = compressed.import_bitsandbytes().functional.get_4bit_type("nf4", device="cpu")
    blocks = [(block, levels * block.abs().max()) for block in linear.weight.flatten().split(64)]
    nearest = [own[(block[:, None] - own).abs().argmin(1)] for block, own in blocks]
    weight, x = torch.cat(nearest).view_as(linear.weight), torch.randn(2, 3, size[0])
    torch.testing.assert_close(layer.weight, weight)
    for has_gradients in True, False:
        with torch.set_grad_enabled(has_gradients):
            torch.testing.assert_close(layer(x), F.linear(x, weight, linear.bias))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.no_grad()
def test_the_int8_product_bears_a_huge_activation(dtype):
    torch.manual_seed(0)
    linear, x = torch.nn.Linear(192, 40).to(dtype), torch.randn(3, 1, 192).to(dtype)
    x[0, 0, 5] = 1e6  # which fp16, the library's own format, could not hold
    layer, expected = weights.Int8Linear(linear), linear(x)
    layer.compress(linear.weight)
    assert ((layer(x) - expected).norm(dim=-1) / expected.norm(dim=-1)).max() < 0.02
    torch.testing.assert_close(layer(x)[1:], layer(x[1:]))
    assert (layer.weight - linear.weight).norm() / linear.weight.norm() < 0.01


@torch.no_grad()
def test_a_large_models_head_gives_fp32_logits_from_its_own_weight(monkeypatch):
    monkeypatch.setattr(weights, "CACHED_ELEMENTS", 1000)
    head, hidden = random_model().bfloat16().lm_head, torch.randn(2, 3, 32).bfloat16()
    expected = hidden.double() @ head.weight.double().T
    torch.testing.assert_close(weights.WidenedHead(head)(hidden), expected.float())
