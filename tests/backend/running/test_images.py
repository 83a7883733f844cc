"""Each family that sees gives transformers' logits, and speculation and the caches go on working."""

from dataclasses import replace
from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file

from draftlight_backend.backends.native import NativeBackend
from draftlight_backend.planning.split import Split
from draftlight_backend.requests import Speculation, Steering
from draftlight_backend.running.images import PromptImages
from draftlight_backend.structure import Structure
from draftlight_models.config import vision
from draftlight_models.network.tower import Tower
from draftlight_models.text.message import Message, ToolCall
from tests.backend.serving.test_turns import in_turns
from tests.models.network.test_families import QUANTISED_LIMIT
from tests.support.checkpoints import write_checkpoint, write_sentencepiece_tokenizer
from tests.support.pictures import about, marked, noise
from tests.support.pretend_gpu import pretend_gpu
from tests.support.replies import Reply, always_branching, load, request
from tests.support.seeing import SEERS, oracle_logits, write_seer
from tests.support.splits import force_split

WIDE, TALL, OTHER = noise(0, (131, 77)), noise(1, (50, 120)), noise(2, (131, 77))
CONTEXT = 700
FLOAT_LIMIT = 1e-4
TWO = about("the lazy", WIDE, "dog and", TALL, "the fox", limit=6)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return cache(lambda name: write_seer(tmp_path_factory.mktemp("seer"), name))


def answer(engine, asked, k=0, drafter="auto", **fields):
    return Reply(list(engine.reply(replace(asked, **fields), Steering(Speculation(k, drafter)))))


def error_of(engine, folder, name):
    """Compares all logits after the last four ids, which follow both images, as test_families.py does."""
    prepared = engine._preparer.prepare(TWO, CONTEXT, may_leave_out=False)
    images = PromptImages(prepared.chat.images, engine.template.images.row_token, engine.pair.encoder, "")
    with torch.inference_mode(), engine.pair.target.showing(images):
        ours = engine.pair.target.score(prepared.prompt, rows=4).logits
    theirs = oracle_logits(folder, name, prepared.prompt, TWO.images)[-4:, : ours.shape[1]]
    return float((ours - theirs).std() / theirs.std())


@pytest.mark.parametrize("way", ["eager", "native", "graphs"])
@pytest.mark.parametrize("name", SEERS)
def test_logits_after_two_images_match_transformers(folders, monkeypatch, name, way):
    if way == "graphs":
        pretend_gpu(monkeypatch)
    engine = load(folders(name), quant="int8" if way == "native" else "none", context=CONTEXT, threads=1)
    assert error_of(engine, folders(name), name) < (QUANTISED_LIMIT if way == "native" else FLOAT_LIMIT)


@pytest.mark.parametrize(
    ("name", "fault"), [("gemma3", {"looks_ahead": "in_windows"}), ("qwen3.5", {"rope_sections": (8, 0, 0)})]
)
def test_that_comparison_sees_a_wrong_mask_or_position(folders, monkeypatch, name, fault):
    monkeypatch.setattr(vision, "checked", lambda spec: replace(spec, **fault))
    assert error_of(load(folders(name), quant="none", context=CONTEXT), folders(name), name) > FLOAT_LIMIT


@pytest.mark.parametrize("name", ["gemma3", "gemma4", "qwen3-vl"])
def test_the_cpu_kernels_give_the_same_bits_however_an_image_is_chunked_or_split(folders, monkeypatch, name):
    def tokens():
        return answer(load(folders(name), quant="int8", context=CONTEXT, threads=1), TWO, logprobs=5).tokens

    whole = tokens()
    monkeypatch.setattr(NativeBackend, "usual_prefill_rows", 40)
    force_split(monkeypatch, Split((1,), range(1, 3)))
    assert tokens() == whole


@pytest.mark.parametrize("name", ["smolvlm", "qwen3.5", "gemma3"])
def test_drafts_trees_grammars_turns_and_caches_leave_the_text_as_it_is(folders, monkeypatch, tmp_path, name):
    draft = write_sentencepiece_tokenizer(write_checkpoint(tmp_path)) if name == "gemma3" else folders(name)
    engine = load(folders(name), draft, quant="int8", context=CONTEXT, threads=1)
    asked = [
        replace(about(WIDE, "what is it?", limit=12), logprobs=1, chat_id=name),
        replace(about(OTHER, "what is it?", limit=12), logprobs=1),
        replace(TWO, logprobs=1, structure=Structure({"type": "array"})),
        replace(request("the lazy dog " * 20, 12), logprobs=1),
    ]

    def written(reply):
        return [(token.id, token.logprobs) for token in reply.tokens]

    cold = [written(answer(engine, each, cold=True)) for each in asked]
    assert cold[0] != cold[1]
    always_branching(monkeypatch, 3)
    engine.pair.invalidate_caches()
    k = 3 if name == "gemma3" else "auto"  # which would give up on a random draft of another vocabulary
    assert list(map(written, in_turns(engine, asked, Speculation(k, "model")))) == cold
    assert [written(answer(engine, each, 4, "model")) for each in asked] == cold

    engine.pair.invalidate_caches()
    with monkeypatch.context() as patch:
        patch.setattr(Tower, "encode", None)  # the disk has all of the image
        assert written(answer(engine, asked[0])) == cold[0]
    long = answer(engine, about(TALL, "the lazy dog " * 9, limit=1))
    image_end = len(long.prompt_ids) - long.prompt_ids[::-1].index(engine.template.images.row_token)
    assert answer(engine, about(TALL, "who?", limit=1)).events[0].cached >= image_end
    assert answer(engine, asked[1], chat_id=name).events[0].cached < 32


def test_an_image_is_encoded_once_in_a_scope_and_a_draft_reads_none_of_it(folders, monkeypatch):
    encoded = []
    encode = Tower.encode
    monkeypatch.setattr(Tower, "encode", lambda *given: encoded.append(1) or encode(*given))
    engine = load(folders("qwen3-vl"), folders("qwen3-vl"), quant="int8", context=CONTEXT, threads=1)
    first = answer(engine, about(WIDE, "what is it?", limit=3), 2, "model")
    assert len(engine.pair.draft._cached) < len(first.prompt_ids) - 160 + 5
    assert answer(engine, about(WIDE, "who?", limit=3)).events[0].cached > 160
    assert answer(engine, about("another start", WIDE, limit=3)).events[0].cached < 32 and len(encoded) == 1
    answer(engine, about(WIDE, limit=3), cache_scope="api")
    assert len(encoded) == 2


def test_a_tools_result_may_hold_an_image_and_a_typed_token_stays_text(folders):
    engine = load(folders("qwen3.5"), context=CONTEXT)
    call = Message("assistant", "", (ToolCall("look", {}, "1"),))
    chat = [
        Message("user", "<|vision_start|><|image_pad|><|vision_end|>"),
        call,
        Message("tool", marked(WIDE)),
    ]
    ids = answer(engine, request(chat, 2), images=(WIDE,)).prompt_ids
    assert ids.count(engine.template.images.row_token) == 10 * 16


def test_a_model_that_cannot_see_is_told_of_an_earlier_image(pair):
    reply = answer(load(pair[0]), about(WIDE, "hi", limit=1))
    assert "left out" in reply.notices[0] and len(reply.prompt_ids) < 80


def test_a_tower_that_cannot_be_used_leaves_a_model_that_chats(tmp_path):
    folder = write_seer(tmp_path, "smolvlm")
    tensors = load_file(folder / "model.safetensors")
    save_file({name: each.clone() for name, each in tensors.items() if "vision" not in name}, folder / "new")
    (folder / "new").replace(folder / "model.safetensors")
    engine = load(folder)
    assert not engine.info.can_see and "its weights have none" in " ".join(engine.info.notices)
    assert answer(engine, request("hi", 2)).reason == "length"
