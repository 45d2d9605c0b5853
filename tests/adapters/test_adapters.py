import json
import random
import shutil

import peft
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from adapters.answering.assistant import Assistant, ServedModel
from adapters.answering.exchange import Exchange
from adapters.config import SftConfig
from adapters.evaluation.comparison import Evaluation
from adapters.lora import multi_lora
from adapters.manifest import Manifest
from adapters.tasks import Message, Query
from adapters.tuning.sft import fine_tuning_job, open_tuning
from gpt.data.batches import collate
from gpt.errors import GraftError
from gpt.generate import decoding, weights
from gpt.generate.request import Request
from gpt.generate.sampling import Sampling
from gpt.model.loading.lazy import materialise
from gpt.model.shape import Shape
from gpt.model.store import open_model
from gpt.recipes import load_config
from tests.helpers import (
    ASCII,
    SFT_RECIPE,
    UncapturedGraphs,
    greedy_without_cache,
    random_model,
    run_sft,
    save_model,
    write_jsonl,
)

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


@pytest.mark.parametrize("name", VARIANTS)
@torch.no_grad()
def test_an_adapter_gives_the_logits_that_peft_gives(base, adapters, name):
    assistant, tokens = Assistant(base, "float32"), torch.randint(90, (2, 20))
    plain = assistant.model(tokens)
    assistant.multi_lora.select_for_all(assistant.load_adapter(adapters / name).adapter)
    expected = in_peft(base, adapters / name)(tokens)
    torch.testing.assert_close(assistant.model(tokens), expected, atol=1e-4, rtol=1e-4)
    assert (expected - plain).abs().max() > 0.1


@pytest.mark.parametrize("mode", ["eager", "packed", "compiled", "compiled for graphs"])
@pytest.mark.slow
def test_rows_with_other_adapters_and_ranks_share_passes_and_answer_as_peft_does(
    monkeypatch, base, adapters, mode
):
    monkeypatch.setattr(multi_lora, "RESIDENT_RANKS", 8)
    monkeypatch.setattr(weights, "SMALL_WIDTH", 10**9 * (mode == "eager"))
    assistant, chance = Assistant(base, "float32"), random.Random(0)
    references = {name: in_peft(base, adapters / name) for name in VARIANTS}
    references[None] = open_model(base).load()
    assistant.engine.slots = 4
    monkeypatch.setattr(decoding, "CudaGraphs", UncapturedGraphs)
    assistant.engine.decode.graphed = "graphs" in mode
    if "compiled" in mode:
        assistant.engine.decode.compile()
    names = chance.choices(list(references), k=24)
    requests = [
        Request(
            [5] * 20 + chance.choices(range(90), k=chance.randrange(1, 80)),
            Sampling(chance.randrange(2, 9), 0),
            assistant.load_adapter(name and adapters / name).adapter,  # each a version of its own
        )
        for name in names
    ]
    with torch.compiler.set_stance("fail_on_recompile"):
        results = assistant.engine.complete(requests)
    for name, request, result in zip(names, requests, results, strict=True):
        count = request.sampling.max_new_tokens
        assert result.tokens == greedy_without_cache(references[name], request.prompt, count)
        assert name is None or result.reused == 0
    assert len(assistant.multi_lora.resident) < 10
    assert assistant.engine.decode.is_compiled == ("compiled" in mode)


def test_the_head_and_embedding_get_no_adapter(adapters):
    names = load_file(adapters / "lora" / "result" / "adapter_model.safetensors")
    assert len(names) == 2 * 7 * 2
    assert all(name.startswith("base_model.model.model.layers.") for name in names)


@pytest.mark.parametrize("method", ["lora", "full"])
def test_packed_loss_and_gradients_are_those_of_examples_one_by_one(sft_keys, method):
    config = load_config(SftConfig, SFT_RECIPE, ["run.dir=unused", f"method={method}", *sft_keys])
    job = fine_tuning_job(open_tuning(config))
    materialise(job.model, job.weights, torch.float32, torch.device("cpu"))
    rows = [row for step in range(8) for row in job.feed.rows(step)]
    trained = [p for p in job.model.parameters() if p.requires_grad]
    batch = collate(rows)
    assert batch.tokens.numel() < sum(row.length for row in rows)  # some begin alike
    packed, alone = job.objective.loss(job.model, batch), 0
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
        Assistant(other).load_adapter(adapters / "lora")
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
        Assistant(base).load_adapter(path.parent)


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
            "<|user|>\nIt rains.\n\nQuestion: Why?\n<|assistant|>\n",
        ),
        (base, "x\n\ny\n\nIt rains. Why?"),
    ):
        assistant = Assistant(model)
        earlier = [Message("user", "x"), Message("assistant", "y")]
        query = Query(assistant.base.parse("It rains. Why?"), earlier)
        exchange = Exchange(assistant.engine, assistant.base, query, Sampling())
        assert ASCII.decode(exchange.request().prompt) == expected


@pytest.mark.parametrize(
    ("keys", "tied", "rate"),
    [
        ("", True, 2e-3),
        ("method=full", True, 1e-4),
        ("", False, 5e-3),
        ("optimizer.lr=0.3", False, 0.3),
    ],
)
def test_the_default_rate_follows_the_method_and_the_base(keys, tied, rate):
    config = load_config(SftConfig, "lora-qa", keys.split())
    assert config.with_rate_for(Shape(tied_head=tied)).optimizer.lr == rate


@pytest.mark.parametrize(
    ("keys", "tokens", "batch"),
    [
        ("", 900, 512),
        ("", 50_000, 1024),
        ("", 10**8, 2048),
        ("method=full", 900, 2048),
        ("train.batch_tokens=2048", 900, 2048),
    ],
)
def test_an_adapter_takes_smaller_steps_on_little_data(keys, tokens, batch):
    config = load_config(SftConfig, "lora-qa", keys.split())
    assert config.with_batch_for(tokens).train.batch_tokens == batch


def test_unanswerable_questions_are_held_to_their_share_and_the_rest_counted(graft, tmp_path, base):
    records = [
        {"context": f"P{n}", "question": "Q", "answers": ["a"] * (n % 2)} for n in range(100)
    ]
    keys = [f"data.path={write_jsonl(tmp_path / 'a.jsonl', records)}", f"model.base={base}"]
    command = ["sft", "--config=lora-qa", "--dry-run", *keys]
    assert "44 unanswerable ones beyond data.decline_share" in graft(*command)[1]
    assert "unanswerable" not in graft(*command, "data.decline_share=1")[1]


def test_a_chat_forgets_its_oldest_turns_only_where_that_is_allowed_and_said(base):
    assistant = Assistant(base)
    history = [Message(role, f"{n} " * 9) for n in range(5) for role in ("user", "assistant")]
    asking = (
        assistant.engine,
        ServedModel(Manifest()),
        Query({"text": "Next?"}, history),
        Sampling(9),
    )
    exchange = Exchange(*asking, may_forget=True)
    assert ASCII.decode(exchange.request().prompt).startswith("<|user|>\n4 4")
    assert exchange.forgotten == 4
    with pytest.raises(GraftError, match="at most 128"):
        assistant.engine.submit(Exchange(*asking).request())


def test_columns_that_were_named_for_training_are_the_ones_that_eval_scores(tmp_path, base):
    records = [
        {"context": f"P{n}", "question": "Q", "answer": "old", "Our Reply": "new"}
        for n in range(30)
    ]
    keys = [f"data.path={write_jsonl(tmp_path / 'a.jsonl', records)}", f"model.base={base}"]
    run = run_sft(tmp_path / "run", *keys, "data.columns.answer=Our Reply")
    assert {e.answers[0] for e in Evaluation("qa", str(run / "test.jsonl")).selection[0]} == {"new"}


def test_a_dry_run_shows_the_trained_tokens_and_writes_nothing(graft, tmp_path, sft_keys):
    code, output, _ = graft(
        "sft", "--config", SFT_RECIPE, "--dry-run", f"run.dir={tmp_path}/run", *sft_keys
    )
    assert code == 0
    assert "51 training, 3 validation and 6 test examples" in output
    assert "<|assistant|>\n[[" in output
    assert output.endswith("<|endoftext|>]]\n")
    assert not (tmp_path / "run").exists()
