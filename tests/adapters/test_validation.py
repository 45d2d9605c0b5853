"""`data.validation`: the user's own split."""

import pytest

import graft as api
from tests.helpers import SFT_RECIPE, curve, write_jsonl

ROWS = [{"context": f"Box {n} is red.", "question": "Which?", "Reply": n} for n in range(70)]
KEYS = {"data.columns.answer": "Reply", "data.limit": None, "train.max_steps": 1}


@pytest.fixture
def dry_run(graft, tmp_path, base):
    def run(validation, *more):
        keys = [f"data.path={write_jsonl(tmp_path / 'train.jsonl', ROWS[:50])}"]
        keys += [f"data.validation={write_jsonl(tmp_path / 'own.jsonl', validation)}"]
        keys += ["data.columns.answer=Reply", f"model.base={base}", "run.dir=x", *more]
        return "".join(graft("sft", "--config", SFT_RECIPE, "--dry-run", *keys)[1:])

    return run


def test_only_the_test_share_is_held_out(dry_run):
    assert dry_run(ROWS[50:]).startswith("45 training, 20 validation and 5 test examples;")
    assert dry_run(ROWS[69:], "data.split=[1,0,0]").startswith("50 training, 1 validation and 0 ")
    assert dry_run(ROWS[50:], "data.limit=10").startswith("9 training, 20 validation and 1 ")


def test_examples_in_both_are_left_out_of_training_and_counted(dry_run):
    shouted = [row | {"question": "WHICH?"} for row in ROWS[40:]]
    counts = dry_run([*shouted, ROWS[0] | {"Reply": ""}]).splitlines()[0]
    assert counts.startswith("36 training, 30 validation and 4 test examples;")
    assert counts.endswith("1 with no prompt or no answer, 10 that are also in data.validation")
    assert "50 that are also in data.validation" in dry_run(ROWS)
    assert "own.jsonl has 0 usable" in dry_run([ROWS[0] | {"Reply": ""}])
    assert "no share for validation" in dry_run(ROWS, "data.validation=null", "data.split=[1,0,0]")


def test_it_may_be_in_memory_is_never_replaced_and_may_not_change(tmp_path, base):
    keys = KEYS | {"model.base": base, "run.dir": tmp_path}
    api.sft(SFT_RECIPE, keys, examples=ROWS[:50], validation=ROWS[50:])
    assert curve(tmp_path)
    with pytest.raises(api.GraftError, match="on other data"):
        api.sft(SFT_RECIPE, keys, examples=ROWS[:50], validation=ROWS[51:])

    for saved in ("checkpoints", "result"):  # so that the run may start again
        (tmp_path / saved).rename(tmp_path / f"old-{saved}")
    before = (own := tmp_path / "test.jsonl").read_text()
    keys |= {"data.validation": own, "data.columns.answer": "answers"}
    rows = [{"context": r["context"], "question": "Eh?", "answers": "a"} for r in ROWS]
    api.sft(SFT_RECIPE, keys, examples=rows)
    assert own.read_text() == before
