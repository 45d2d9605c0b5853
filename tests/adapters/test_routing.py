import pytest
from hypothesis import given
from hypothesis import strategies as st

from adapters.answering.routing import Profile, Router, read_profile
from adapters.tasks import Example, Message, load_task
from benchmarks.routing import accuracies, fit_router
from gpt.errors import GraftError
from tests.helpers import real_data

TEXT = "The tower was built in 1874. Its lamp burned oil until 1932."


def profile_of(texts):
    return Profile.of(
        load_task("instruction"), [Example([Message("user", t)], ["a"]) for t in texts]
    )


def test_held_out_prompts_are_routed():
    real_data("scitldr_dev.jsonl.gz")
    router, prompts = fit_router()
    assert accuracies(router, {"held out": prompts["held out"]})["held out"]["all"] >= 97


def test_adapters_of_one_task_are_told_apart_by_subject_and_the_unfamiliar_falls_back():
    profiles = {
        "cook": profile_of(f"How long do I bake bread number {n}?" for n in range(50)),
        "code": profile_of(f"How do I sort list number {n} in Python?" for n in range(50)),
    }
    router = Router({name: ("instruction", one) for name, one in profiles.items()}, "base")
    assert [router.route(text).name for text in ("Can I bake this?", "Sort in Python?")] == [
        "cook",
        "code",
    ]
    assert router.route(TEXT * 9)[::2] == Router({}, "base").route("Hi")[::2] == ("base", True)


def test_a_profile_holds_no_trace_of_a_rare_word_and_a_damaged_one_is_named(tmp_path):
    common = ["Tell me a joke."] * 20
    assert profile_of([*common, "Tell me hunter2."]) == profile_of([*common, "Tell me swordfish."])
    Profile([1], [0], [2]).write(tmp_path)
    with pytest.raises(GraftError, match="damaged"):
        read_profile(tmp_path)


@pytest.mark.parametrize(
    "typed",
    [
        "{}",
        "tl;dr: {}",
        "TLDR {}",
        "{}\n\nTL;DR",
        "{} tl;dr:",
        "Summarise this for me:\n{}",
        "{}\n\nWhat's the gist?",
        "Could you please sum this up in two sentences?\n\n{}",
        "{}\n\nGive me a short summary of the text above.",
        *load_task("summarization").phrasings,
    ],
)
def test_the_request_for_a_summary_is_not_part_of_the_text(typed):
    assert load_task("summarization").parse(typed.format(TEXT, text=TEXT)) == {"text": TEXT}


@pytest.mark.parametrize(
    "text",
    [
        "The summary of the trial was late. In short, nobody read it.",
        "The trial opened.\n\nPolice found 2 bullets, and the main parts of a gun.",
        "A summery day\nIt was warm.",
        "Mayor briefly detained\nHe is free again.",
        f"{TEXT}\n\nIn short, the plan failed.",
        f"{TEXT}\n\nThe main point is that it stood.",
        f"{TEXT}\n\nTL;DR: it stood.",
        f"{TEXT}\n\nCut it down.",
        f"Shorter hours were agreed: {TEXT}",
        f"Summary judgment was denied.\n{TEXT}",
        f"Summarize the year in a word, and it is rain. {TEXT}",
        f"Overview\n{TEXT}",
        "Ana: The report is long.\nTom: I know. Summarize it.",
    ],
)
def test_a_text_that_speaks_of_summaries_is_kept_whole(text):
    assert load_task("summarization").parse(text) == {"text": text}


@pytest.mark.parametrize(
    "typed",
    [
        "{0} {1}",
        "{0}\n{1}",
        "{1}\n\n{0}",
        "Context: {0}\nQ: {1}\nA:",
        "{0}\n\nQuestion: {1}",
        "{0}\n\nQuestion:\n{1}",
        "Question: {1}\n{0}",
        "Q: {1} Context: {0}",
    ],
)
@pytest.mark.parametrize("question", ["When was it built?", "Did Dr. Lind see the U.S. navy?"])
def test_a_question_is_told_from_its_passage(typed, question):
    parsed = load_task("qa").parse(typed.format(TEXT, question))
    assert parsed == {"passage": TEXT, "question": question}


@pytest.mark.parametrize(
    ("typed", "question"),
    [
        ("{}\n\nWho built it? Thanks!", "Who built it?"),
        ('I read this: "{}" Who built it?', "Who built it?"),
        ("Help me, please.\nWho built it?\n---\n{}", "Who built it?"),
        ("Who knew? {}\nwho built it", "who built it"),
        ("Is it old?\n{} When it rains, it leaks.", "Is it old?"),
        ("{} It is plan B. Who built it?", "Who built it?"),
        ("{} It is in the U.S. Did John F. White see it?", "Did John F. White see it?"),
        ("{} It was after World War I. In which year was it?", "In which year was it?"),
        ("When was Apple Inc. founded?\n\n{}", "When was Apple Inc. founded?"),
        ("Who wrote it?\n\n{} Who Goes There? is a novel.", "Who wrote it?"),
        ("Who built it?\n\nWhen the war ended, Mara did.[3] {}[4]", "Who built it?"),
        ("{} quick one - who built it?", "quick one - who built it?"),
        ("{}\nName the fuel.", "Name the fuel."),
    ],
)
def test_no_word_is_lost_around_a_question(typed, question):
    text = typed.format(TEXT)
    parsed = load_task("qa").parse(text)
    assert parsed["question"] == question
    assert parsed["passage"].split() == text.replace(question, "").split()


@pytest.mark.parametrize(
    "question", ["Who kept\nthe lamp?", "Name the fuel.", "Look. " * 80 + "Who?"]
)
def test_a_labelled_question_is_kept_whole(question):
    parsed = load_task("qa").parse(f"{TEXT}\n\nQuestion: {question}")
    assert parsed == {"passage": TEXT, "question": question}


@given(
    st.lists(st.sampled_from(["Who ", "it", "? ", ". ", "\n", "U.S. ", "Did ", '"']), max_size=40)
)
def test_splitting_any_text_loses_no_character(pieces):
    text = "".join(pieces)
    kept = "".join(load_task("qa").parse(text).values())
    assert sorted("".join(kept.split())) == sorted("".join(text.split()))
