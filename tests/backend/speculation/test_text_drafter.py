"""A draft with another vocabulary: how text is spelt for each model, and what is then drafted."""

import random
from itertools import pairwise

import pytest

from draftlight_backend.events import Round
from draftlight_backend.running.runner import Runner
from draftlight_backend.speculation.drafters.interface import ChatView
from draftlight_backend.speculation.drafters.retelling import Language, RetokenizedChat
from draftlight_backend.speculation.drafters.spelling import Speller, whole_characters
from draftlight_backend.speculation.drafters.text import TextDrafter
from draftlight_models.errors import DraftlightError
from draftlight_models.hub.sources import locate
from draftlight_models.progress import ignore_progress
from draftlight_models.text.message import Message
from draftlight_models.text.template import ChatTemplate, read_template
from draftlight_models.text.tokenizer import load_tokenizer
from tests.support.checkpoints import (
    CHAT_TEMPLATE,
    SMALL,
    edit_json,
    write_byte_tokenizer,
    write_checkpoint,
    write_sentencepiece_tokenizer,
)
from tests.support.pretend_gpu import pretend_gpu
from tests.support.replies import ScriptedStep, certain, load, reply, scripted

OTHER_TEMPLATE = "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}<s>assistant:"
TEXT = (
    "the quick fox  paid 12345 € for 🦊, 狐狸 and naïve dogs.\n\ndef add(a, b):\n    return a  +  b\n the end"
)
QUESTION = (Message("user", "talk about the fox"),)


def language_in(folder):
    tokenizer = load_tokenizer(folder)
    template = ChatTemplate(read_template(folder), tokenizer)
    return Language(Speller(tokenizer, tokenizer.size), template)


@pytest.fixture(scope="module")
def languages(tmp_path_factory):
    root = tmp_path_factory.mktemp("languages")
    return {
        "bytes": language_in(write_byte_tokenizer(root / "bytes")),
        "pieces": language_in(write_sentencepiece_tokenizer(root / "pieces", OTHER_TEMPLATE)),
    }


@pytest.fixture(params=[("bytes", "pieces"), ("pieces", "bytes")], ids="-".join)
def two(request, languages):
    """The target's language, and the draft's."""
    return [languages[name] for name in request.param]


@pytest.mark.parametrize("name", ["bytes", "pieces"])
def test_any_stretch_of_bytes_is_spelt_exactly(languages, name):
    speller = languages[name].speller
    data = TEXT.encode() + b"\xff<|end|></s>"
    for start in range(len(data)):
        for end in range(start, min(start + 12, len(data) + 1)):
            assert speller.text(speller.tokens(data[:start], data[start:end])) == data[start:end]


@pytest.mark.parametrize(
    ("before", "data", "whole"),
    [(b"", b"a\xf0\x9f", b"a"), (b"\xf0\x9f", b"\xa6", b""), (b"\xf0\x9f", b"\xa6\x8a", b"\xa6\x8a")],
)
def test_the_beginning_of_a_character_is_held_back(before, data, whole):
    assert whole_characters(before, data) == whole


@pytest.mark.parametrize("seed", range(4))
def test_the_draft_reads_its_own_prompt_and_then_the_reply_as_it_would_spell_it(two, seed):
    target, draft = two
    prompt, own_prompt = (each.template.prompt_ids(QUESTION) for each in two)
    tokens = prompt + target.speller.tokens(b"\n", TEXT.encode())
    chat = RetokenizedChat(target, draft, prompt, ChatView(QUESTION, None, len(prompt)))
    for length in sorted({*random.Random(seed).sample(range(len(prompt), len(tokens)), 30), len(tokens)}):
        ids = chat.follow(tokens[:length])
        assert ids[: len(own_prompt)] == own_prompt
        assert draft.speller.text(ids[len(own_prompt) :]) == target.speller.text(tokens[len(prompt) : length])
    assert ids[len(own_prompt) :] == draft.speller.tokens(b"\n", TEXT.encode())


def test_reasoning_that_the_targets_template_opens_is_opened_for_the_draft(languages, tmp_path):
    target = language_in(write_byte_tokenizer(tmp_path, CHAT_TEMPLATE + "<think>\n\n"))
    draft = languages["pieces"]
    prompt = target.template.prompt_ids(QUESTION)
    ids = RetokenizedChat(target, draft, prompt, ChatView(QUESTION, None, len(prompt))).follow(prompt)
    assert draft.speller.text(ids).endswith(b"assistant:<think>\n")


@pytest.mark.parametrize("messages", [(), QUESTION], ids=["raw", "refused"])
def test_without_a_template_the_draft_reads_the_prompts_text(languages, tmp_path, messages):
    target = languages["pieces"]
    refusal = "{{ raise_exception('no') if 'fox' in messages[-1].content }}"
    draft = language_in(write_byte_tokenizer(tmp_path, refusal + CHAT_TEMPLATE))
    prompt = target.template.prompt_ids(QUESTION)
    ids = RetokenizedChat(target, draft, prompt, ChatView(messages, None, len(prompt))).follow(prompt)
    assert b"user: talk about the fox" in draft.speller.text(ids)


def writer_of(text, language, rival=None):
    """A model that goes on with `text` from wherever it stands. It rates a `rival` text a little higher."""
    start = len(language.template.prompt_ids(QUESTION))
    size = len(language.speller.bytes_of)

    def logits(tokens):
        written = language.speller.text(tokens[start:])
        scores = 0
        for weight, wanted in ((0.99, text.encode()), (1, (rival or text).encode())):
            rest = language.speller.tokens(b"\n" + written, wanted[len(written) :])
            scores = (weight * certain((rest or list(language.template.end_tokens))[0], size)).clamp(
                min=scores
            )
        return scores

    return logits


def engine_for(two, draft_text=TEXT, rival=None, draft_context=400):
    target, draft = two
    engine = scripted(writer_of(TEXT, target), context=400, vocabulary=len(target.speller.bytes_of))
    engine.tokenizer, engine.template = target.speller._tokenizer, target.template
    engine.end_tokens = target.template.end_tokens
    step = ScriptedStep(writer_of(draft_text, draft, rival))
    runner = Runner(step, draft_context, len(draft.speller.bytes_of))
    engine.pair.drafters.append(TextDrafter(runner, target, draft))
    return engine


@pytest.mark.parametrize("host_reads_are_free", [True, False])
@pytest.mark.parametrize("k", [1, 4])
def test_a_draft_of_the_same_text_is_accepted_up_to_its_unfinished_last_token(two, k, host_reads_are_free):
    engine = engine_for(two)
    engine.pair.sampler.host_reads_are_free = host_reads_are_free
    result = reply(engine, QUESTION, k=k, drafter="model")
    assert (result.text, result.reason) == (TEXT, "stop")
    assert all(each.accepted >= each.drafted - 1 for each in result.events if isinstance(each, Round))
    assert result.origins.count("accepted") > 0.3 * len(result.ids)
    assert max(result.drafts) == k


def test_a_wrong_draft_changes_nothing_and_its_runners_up_win(two, monkeypatch):
    monkeypatch.setattr("draftlight_backend.speculation.auto.policy.Policy.rows_that_pay", lambda *given: 4)
    monkeypatch.setattr(
        "draftlight_backend.speculation.auto.policy.Policy.choose",
        lambda self, offers, now: (offers[-1], min(4, now.max_draft_length)),
    )
    result = reply(engine_for(two, rival=TEXT.replace("1", "7").replace("5", "8")), QUESTION, k="auto")
    assert result.text == TEXT
    assert sum(event.alternatives_won for event in result.events if isinstance(event, Round)) >= 1


@pytest.mark.parametrize("is_recurrent", [False, True])
def test_only_a_recurrent_draft_keeps_every_token_as_it_first_read_it(two, is_recurrent):
    engine = engine_for(two, draft_text="x" * 200)
    drafter = engine.pair.drafters[-1]
    drafter._is_recurrent = is_recurrent
    readings = []
    score = drafter._runner.score
    drafter._runner.score = lambda ids: readings.append(ids) or score(ids)
    assert reply(engine, QUESTION, k=1, drafter="model").text == TEXT
    assert all(later[: len(earlier)] == earlier for earlier, later in pairwise(readings)) == is_recurrent


def test_a_full_context_ends_the_drafting_and_not_the_reply(two):
    context = len(two[1].template.prompt_ids(QUESTION)) + 15
    result = reply(engine_for(two, draft_context=context), QUESTION, k=4, drafter="model")
    assert result.text == TEXT and "accepted" in result.origins
    assert result.notices == ["The draft model's context is full, so the reply goes on without it."]


@pytest.fixture
def stranger(tmp_path):
    folder = write_checkpoint(tmp_path / "stranger", vocab_size=340)
    (folder / "tokenizer.json").unlink()
    return write_sentencepiece_tokenizer(folder, OTHER_TEMPLATE)


@pytest.mark.parametrize("where", ["int8", "none", "gpu"])
def test_checkpoints_with_two_vocabularies_load_and_keep_the_text(pair, stranger, where, monkeypatch):
    if where == "gpu":
        pretend_gpu(monkeypatch)
    engine = load(pair[0], stranger, quant="none" if where == "gpu" else where, context=128)
    drafted = reply(engine, "the fox", k=3, drafter="model", limit=24)
    assert drafted.ids == reply(engine, "the fox", limit=24).ids
    assert sum(drafted.drafts) > 15 and drafted.notices == []


def test_a_draft_with_another_vocabulary_needs_a_template(pair, stranger):
    edit_json(stranger / "tokenizer_config.json", chat_template=None)
    with pytest.raises(DraftlightError, match=r"stranger cannot draft for .*target. It has another voc"):
        load(pair[0], stranger)


@pytest.mark.real
def test_a_line_break_is_read_as_the_draft_would_have_written_it(languages):
    target, draft = languages["bytes"], language_in(locate(SMALL, ignore_progress).folder)
    prompt = target.template.prompt_ids(QUESTION)
    tokens = prompt + target.speller.tokens(b"", b"Sure.\n\n")
    ids = RetokenizedChat(target, draft, prompt, ChatView(QUESTION, None, len(prompt))).follow(tokens)
    assert [draft.speller.bytes_of[token] for token in ids[-3:]] == [b".", b"\n", b"\n"]
