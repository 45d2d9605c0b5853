import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rouge_score.rouge_scorer import RougeScorer

from adapters.tasks import load_task
from adapters.tasks.metrics import rouge_scores
from adapters.tasks.qa import UNANSWERABLE
from adapters.tasks.rag import NOT_FOUND
from tests.helpers import real_data

QA = load_task("qa")
SCRIPTS = [
    "Совет решил починить мост",
    "议会决定修桥",
    "橋を直すことにした",
    "สภาตัดสินใจซ่อมสะพาน",
    "परिषद ने पुल की मरम्मत की",
    "قرر المجلس إصلاح الجسر",
    "의회는 다리를 고치기로 했다",
    "Hội đồng sửa cầu",
    "🌉 🔧",
]


@pytest.mark.parametrize("task", ["instruction", "summarization", "qa", "rag", "tools"])
@given((st.text() | st.sampled_from([*SCRIPTS, "A", "the", "?"])).filter(str.strip))
def test_an_answer_scores_100_against_itself_in_any_script(task, text):
    scores = load_task(task).score(text, [text])
    # One word has no pair of words for ROUGE-2.
    assert {v for k, v in scores.items() if k not in ("rouge_2", "declined_answerable")} == {100}


@pytest.mark.parametrize("text", SCRIPTS)
def test_rouge_tells_the_same_from_a_part_and_from_another_text(text):
    assert rouge_scores(text, [text])["rouge_2"] == 100
    assert 0 < rouge_scores(text[: len(text) * 2 // 3], [text])["rouge_l"] < 100
    assert rouge_scores("Другое 别的", [text])["rouge_1"] == 0


def test_rouge_counts_words_or_where_there_are_no_spaces_characters():
    assert list(rouge_scores("Мост чинят", ["мост чинят зимой."]).values()) == pytest.approx(
        [80, 200 / 3, 80]
    )
    assert rouge_scores("修桥", ["修路。"])["rouge_1"] == 50


def test_english_has_the_figures_of_the_rouge_package():
    scorer = RougeScorer(["rouge1", "rouge2", "rougeL"], use_stemmer=True)
    pairs = [("Zoë left the café early, running.", "She runs from the café at 5½ past.")]
    for line in real_data("dialogsum_test.jsonl").read_text().splitlines():
        pairs.append((json.loads(line)["summary1"], json.loads(line)["summary2"]))
    for answer, reference in pairs:
        theirs = [100 * score.fmeasure for score in scorer.score(reference, answer).values()]
        assert list(rouge_scores(answer, [reference]).values()) == theirs


@pytest.mark.parametrize(
    ("answer", "reference"),
    [
        ("-5", "5"),
        ("1.50", "150"),
        (".5", "5"),
        ("1,5", "15"),
        ("1/2", "12"),
        ("-$5", "$5"),
        ("约-5度", "约5度"),
    ],
)
def test_different_numbers_do_not_match(answer, reference):
    assert QA.score(answer, [reference])["exact_match"] == 0
    assert QA.score(answer, [reference])["squad_exact_match"] == 100


@pytest.mark.parametrize(
    ("answer", "reference"),
    [
        ("\u22125", "-5"),
        ("1,000,000.", "1000000"),
        ("($1.50)", "1.50"),
        ("1990\u20131995", "1990-1995"),
        ("COVID-19", "covid19"),
        ("«Москва»", "москва"),
        ("北京。", "北京"),
    ],
)
def test_spellings_of_one_answer_match(answer, reference):
    assert QA.score(answer, [reference])["exact_match"] == 100


@pytest.mark.parametrize(("task", "declined"), [("qa", UNANSWERABLE), ("rag", NOT_FOUND)])
@pytest.mark.parametrize("real", ["A", "the", "?", "the passage", "none"])
def test_a_declined_answer_matches_no_real_one(task, declined, real):
    for answer, reference in ((declined, real), (real, declined), (declined.lower(), real)):
        scores = load_task(task).score(answer, [reference])
        assert scores["exact_match"] == scores["f1"] == 0
    assert load_task(task).score(declined, [declined])["f1"] == 100


@pytest.mark.parametrize(
    ("answer", "reference", "exact", "f1"),
    [("The U.S.", "us", 100, 100), ("A", "the", 100, 100), ("«Oslo» port", "Oslo port", 0, 50)],
)
def test_the_squad_scores_keep_its_normal_form(answer, reference, exact, f1):
    scores = QA.score(answer, [reference])
    assert (scores["squad_exact_match"], scores["squad_f1"]) == (exact, f1)


@pytest.mark.parametrize(
    ("answer", "reference", "score"),
    [
        ("1e-5", "1e5", 0),
        ("<5", ">5", 0),
        ("<= 5", "5", 0),
        ("< 5", "<5", 100),
        ("C++", "C#", 0),
        ("O+", "O-", 0),
        ("C++.", "c++", 100),
    ],
)
def test_a_symbol_that_changes_an_answers_meaning_counts(answer, reference, score):
    assert QA.score(answer, [reference])["exact_match"] == score
