"""A new drafter needs only the protocol: the round and the chooser take it as it is."""

import torch

from draftlight_backend.events import Round
from draftlight_backend.sampling.probabilities import point_masses
from draftlight_backend.sampling.verify import Draft
from draftlight_backend.speculation.drafters.interface import Drafter, Offer
from tests.support.replies import reply, says, scripted


class NextLetter(Drafter):
    name = "alphabet"

    def __init__(self, acceptance):
        self.acceptance = acceptance
        self.commits = []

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
