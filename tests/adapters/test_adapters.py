import json
import shutil

import peft
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from adapters.assistant import BASE, Assistant
from adapters.config import SftConfig
from adapters.sft import fine_tuning_job
from adapters.template import Message
from gpt.data.batches import collate, deal
from gpt.errors import GraftError
from gpt.generate.sampling import Sampling
from gpt.model.shape import Shape
from gpt.model.store import open_model
from launch.recipes import load_config
from tests.helpers import ASCII, SFT_RECIPE, random_model, run_sft, save_model

VARIANTS = {"lora": 3, "rslora": 5, "dora": 2}


@pytest.fixture(scope="module")
def adapters(tmp_path_factory, sft_keys):
    folder = tmp_path_factory.mktemp("adapters")
    for variant, rank in VARIANTS.items():
        run_sft(
            folder / variant,
            *sft_keys,
            f"lora.variant={variant}",
            f"lora.rank={rank}",
            "optimizer.lr=0.01",
        )
    return folder


def in_peft(base, run):
    """The adapter as peft itself loads and runs it."""
    config = peft.PeftConfig.from_pretrained(run / "result")
    config.task_type = None
    return peft.PeftModel.from_pretrained(
        open_model(base).load(), run / "result", config=config
    ).eval()


@torch.no_grad()
def test_each_row_of_a_batch_gets_its_own_adapter_as_peft_computes_it(base, adapters):
    assistant, names = (
        Assistant(base, "float32"),
        ["lora", "dora", None, "rslora", "rslora", "lora"],
    )
    loaded = {name: assistant.load_voice(name and adapters / name).adapter for name in set(names)}
    tokens = torch.randint(90, (1, 20))
    assistant.switchboard.select([loaded[name] for name in names])
    logits, plain = (
        assistant.model(tokens.repeat(len(names), 1)),
        open_model(base).load()(tokens)[0],
    )
    for name, row in zip(names, logits, strict=True):
        expected = in_peft(base, adapters / name)(tokens)[0] if name else plain
        torch.testing.assert_close(row, expected, atol=1e-4, rtol=1e-4)
        assert name is None or (row - plain).abs().max() > 0.1


def test_the_head_and_embedding_get_no_adapter(adapters):
    names = load_file(adapters / "lora" / "result" / "adapter_model.safetensors")
    assert len(names) == 2 * 7 * 2
    assert all(name.startswith("base_model.model.model.layers.") for name in names)


@pytest.mark.parametrize("method", ["lora", "full"])
def test_packed_loss_and_gradients_are_those_of_examples_one_by_one(sft_keys, method):
    job = fine_tuning_job(
        load_config(SftConfig, SFT_RECIPE, ["run.dir=unused", f"method={method}", *sft_keys])
    )
    (rows,), trained = (
        deal(job.feed.rows(0), 1),
        [p for p in job.model.parameters() if p.requires_grad],
    )
    batch = collate(rows)
    assert batch.tokens.numel() == sum(row.length for row in rows)
    packed, alone = batch.loss(job.model, torch.device("cpu")), 0
    for row in rows:
        tokens = torch.tensor(row.tokens.tolist())
        answer = tokens.where(torch.tensor(row.trained), -100)
        alone += F.cross_entropy(job.model(tokens[None, :-1])[0], answer[1:], reduction="sum")
    torch.testing.assert_close(packed, alone)
    ours, expected = (torch.autograd.grad(loss, trained) for loss in (packed, alone))
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-3)


def test_an_adapter_is_refused_on_another_base_or_with_stray_weights(tmp_path, base, adapters):
    other = save_model(random_model(seed=1, kv_heads=2, bias=True), tmp_path / "other")
    with pytest.raises(GraftError, match="trained on another base"):
        Assistant(other).load_voice(adapters / "lora")
    path = (
        shutil.copytree(adapters / "lora" / "result", tmp_path / "copy")
        / "adapter_model.safetensors"
    )
    save_file(
        {
            k.replace("layers.1", "_orig_mod.layers.1"): v.clone()
            for k, v in load_file(path).items()
        },
        path,
    )
    with pytest.raises(GraftError, match=r"does not fit.*_orig_mod"):
        Assistant(base).load_voice(path.parent)


def test_an_adapter_names_no_local_path_and_can_be_listed(graft, base, adapters):
    assert not any(
        str(base.parent.parent) in path.read_text() for path in adapters.glob("lora/result/*.json")
    )
    assert [line.split()[:4] for line in graft("adapters", "list", adapters)[1].splitlines()] == [
        [name, "qa", "rank", str(VARIANTS[name])] for name in sorted(VARIANTS)
    ]
    manifest = json.loads(graft("adapters", "inspect", adapters / "dora")[1])
    assert manifest["base_fingerprint"] == open_model(base).fingerprint
    assert manifest["scores"]["val_loss"] > 0


def test_a_fully_tuned_model_is_prompted_by_its_template_and_a_base_is_not(
    tmp_path, base, sft_keys
):
    for model, expected in (
        (
            run_sft(tmp_path, *sft_keys, "method=full"),
            "<|user|>\nA.\n\nQuestion: B?\n<|assistant|>\n",
        ),
        (base, "A. B?"),
    ):
        assistant = Assistant(model)
        voice = assistant.voices[BASE]
        earlier = [Message("user", "x"), Message("assistant", "y")]
        assert (
            ASCII.decode(assistant.request(voice, voice.parse("A. B?"), Sampling(), earlier).prompt)
            == expected
        )


@pytest.mark.parametrize(
    ("keys", "tied", "rate"),
    [
        ("", True, 1e-3),
        ("method=full", True, 1e-4),
        ("", False, 5e-3),
        ("optimizer.lr=0.3", False, 0.3),
    ],
)
def test_the_default_rate_follows_the_method_and_the_base(keys, tied, rate):
    config = load_config(SftConfig, "lora-qa", keys.split())
    assert config.with_rate_for(Shape(tied_head=tied)).optimizer.lr == rate


def test_a_dry_run_shows_the_trained_tokens_and_writes_nothing(graft, tmp_path, sft_keys):
    code, output, _ = graft(
        "sft", "--config", SFT_RECIPE, "--dry-run", f"run.dir={tmp_path}/run", *sft_keys
    )
    assert code == 0
    assert "51 training, 3 validation and 6 test examples" in output
    assert "<|assistant|>\n[[" in output
    assert output.endswith("<|endoftext|>]]\n")
    assert not (tmp_path / "run").exists()
