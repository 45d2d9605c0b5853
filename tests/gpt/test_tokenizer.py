import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from gpt.errors import GraftError
from gpt.generate.text import TextStream
from gpt.tokenizer import CharTokenizer, load_tokenizer


@pytest.fixture(scope="module")
def gpt2():
    return load_tokenizer("gpt2")


@pytest.fixture(scope="module")
def reference(gpt2):
    return tokenizers.Tokenizer.from_str(gpt2.definition)


@given(st.text(st.characters(max_codepoint=0x2FF) | st.sampled_from("🌱漢 \n'")))
def test_gpt2_gives_the_ids_of_the_tokenizers_library(gpt2, reference, text):
    assert gpt2.encode(text) == reference.encode(text).ids


@given(st.text())
def test_streamed_text_is_whole_characters_and_adds_up(gpt2, text):
    stream = TextStream(gpt2)
    parts = [stream.push(token) for token in gpt2.encode(text)]
    assert "".join(parts) + stream.flush() == text


@given(st.text())
def test_characters_round_trip(text):
    tokenizer = CharTokenizer.fit([text])
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_an_unseen_character_is_named():
    with pytest.raises(GraftError, match="no token for 'é'"):
        CharTokenizer.fit([]).encode("café")


@pytest.mark.parametrize("name", ["char", "gpt2", "HuggingFaceTB/SmolLM2-135M"])
def test_control_tokens_are_text_and_a_saved_tokenizer_is_the_same(tmp_path, name):
    tokenizer = CharTokenizer.fit([]) if name == "char" else load_tokenizer(name)
    text = "a <|endoftext|> b <|im_start|>"
    ids = tokenizer.encode(text)
    assert tokenizer.end_id not in ids
    assert tokenizer.decode(ids) == text
    tokenizer.save(tmp_path)
    again = load_tokenizer(tmp_path)
    assert (again.kind, again.fingerprint, again.encode(text)) == (
        tokenizer.kind,
        tokenizer.fingerprint,
        ids,
    )


def test_a_folder_with_only_a_tokenizer_json_is_enough(tmp_path, gpt2):
    (tmp_path / "tokenizer.json").write_text(gpt2.definition)
    alone, text = load_tokenizer(tmp_path), "In 1984, <|endoftext|> 漢"
    assert (alone.fingerprint, alone.encode(text)) == (gpt2.fingerprint, gpt2.encode(text))


def test_an_end_token_that_is_not_clear_is_asked_for(tmp_path):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0}, []))
    backend.add_special_tokens(["<|endoftext|>", "</s>"])
    backend.save(str(tmp_path / "tokenizer.json"))
    with pytest.raises(GraftError, match="which token ends a text"):
        load_tokenizer(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": "</s>"}')
    assert load_tokenizer(tmp_path).end_id == 2
