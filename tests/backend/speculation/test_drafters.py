"""A new drafter needs only the protocol: the round and the chooser take it as it is."""

from dataclasses import replace

import pytest
import torch

from draftlight_backend.events import Round
from draftlight_backend.requests import Speculation, Steering
from draftlight_backend.sampling.probabilities import point_masses
from draftlight_backend.sampling.verify import Draft
from draftlight_backend.speculation.drafters.interface import Drafter, Offer
from draftlight_models.text.message import Message
from tests.support.replies import Reply, always_branching, reply, request, says, scripted


class NextLetter(Drafter):
    name = "alphabet"

    def __init__(self, acceptance):
        self.acceptance = acceptance
        self.commits = []

    def begin_reply(self, prompt, chat):
        self.chat = chat

    def offer(self, tokens):
        return Offer(self, self.acceptance)

    def propose(self, tokens, k, sampler, should_continue):
        letters = tokens[-1] + 1 + torch.arange(k)
        return Draft(letters, point_masses(letters, sampler.vocabulary))

    def commit(self, judgement, scores):
        self.commits.append((bytes(judgement.accepted), bytes(scores.hidden[:, 0].long().tolist())))


def drafters_of(result):
    return {event.drafter for event in result.events if isinstance(event, Round) and event.drafted}


def test_a_third_drafter_drafts_and_is_shown_the_targets_hidden_states():
    engine = scripted(says("abcdefXYZ"), says("abcdefXYZ"))
    engine.pair.drafters.append(drafter := NextLetter(acceptance=0.9))
    result = reply(engine, k=3)
    assert (result.text, drafters_of(result)) == ("abcdefXYZ", {"alphabet"})
    # A scripted model's hidden state is the token that it read.
    assert drafter.commits[:2] == [(b"bcd", b"abcd"), (b"f", b"efgh")]


def test_under_a_fixed_k_the_likelier_offer_wins():
    engine = scripted(says("abcdefgh"), says("abcdefgh"))
    engine.pair.drafters.append(NextLetter(acceptance=0.5))
    assert drafters_of(reply(engine, k=3)) == {"model"}


def test_a_drafter_is_shown_the_messages_that_fitted_and_where_the_reply_begins():
    engine = scripted(says(""), context=40)
    engine.pair.drafters.append(drafter := NextLetter(acceptance=0))
    system, last = Message("system", "Be brief."), Message("user", "Why?")
    messages = [system, Message("user", "a" * 40), Message("assistant", "b"), last]
    list(engine.reply(replace(request(messages), continues=(65, 66)), Steering(Speculation(0))))
    assert (drafter.chat.messages, drafter.chat.reply_start) == ((system, last), len("Be brief.Why?"))


@pytest.mark.parametrize("k", [4, "auto"])
def test_lookup_copies_suggested_tokens_for_one_reply_only(k, monkeypatch):
    always_branching(monkeypatch, 1)
    text = "abcdefghijklmnop"
    engine = scripted(says(text), says("-" * 20) if k == "auto" else None)
    asked = replace(request(), continues=(ord("a"),), suggested=tuple(text[1:].encode()))
    helped = Reply(list(engine.reply(asked, Steering(Speculation(k)))))
    assert (helped.text, bytes(helped.prompt_ids)) == (text[1:], b"?a")
    assert helped.stats.accepted >= 10
    assert reply(engine, k=k).stats.accepted == 0
