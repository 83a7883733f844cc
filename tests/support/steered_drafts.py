"""Steers a trained drafter through rejections and acceptances, and compares its logits with an oracle's."""

import itertools

import torch

from draftlight_backend.events import Round
from draftlight_backend.sampling.sampler import Sampler
from tests.support.replies import reply

K = 4
PROMPT = "the quick brown fox jumps over the lazy dog, and talks about the weather in the north"


def steered(engine, monkeypatch, prompt=PROMPT, right=(K, 0, 2, K, 1), k=K, limit=20):
    """Plays a reply in which each round's first tokens are made right, since random weights guess nothing.

    It gives the reply, and for each round the tokens before it, the draft and the drafter's own logits.
    """
    assert "What failed: CPU kernels" not in " ".join(engine.info.notices)  # or a slower path is tested
    plain = reply(engine, prompt, limit=limit)
    text = plain.prompt_ids + plain.ids
    engine.pair.invalidate_caches()
    counts = itertools.cycle(right)
    rounds = []
    draw = Sampler.draw_draft_token

    def drawn(sampler, logits, index):
        token = draw(sampler, logits, index)
        if not index:
            rounds.append((text[: sampler._position], [], [], next(counts)))
        tokens, drafted, rows, num_right = rounds[-1]
        wanted = text[len(tokens) + index]
        drafted.append(wanted if index < num_right else (wanted + 1) % 300)
        rows.append(logits[0].clone())
        return token.fill_(drafted[-1])

    with monkeypatch.context() as patch:
        patch.setattr(Sampler, "draw_draft_token", drawn)
        name = engine.pair.drafters[-1].name
        result = reply(engine, prompt, k=k, drafter="mtp" if name == "mtp" else "model", limit=limit)
    assert result.ids == plain.ids and result.notices == []
    assert {event.drafter for event in result.events if isinstance(event, Round) and event.drafted} == {name}
    return result, [(tokens, drafted, torch.stack(rows)) for tokens, drafted, rows, _ in rounds]


def listened(engine):
    """Gives a table that fills with the target's tapped states, by position."""
    heard = torch.zeros(200, engine.pair.drafters[-1]._channels.stop)
    engine.pair.target.listeners.append(lambda at, tokens, states: heard[at : at + len(tokens)].copy_(states))
    return heard


@torch.inference_mode()
def worst_error(rounds, oracle):
    """Gives the largest error of a row, relative to the spread of the oracle's logits in that round."""
    errors = []
    for tokens, drafted, rows in rounds:
        expected = torch.stack(list(oracle(tokens, drafted)))[:, : rows.shape[1]]
        spread = expected[expected.isfinite()].std()  # a selector's few candidates in one row lie close
        for ours, theirs in zip(rows, expected, strict=False):
            both = ours.isfinite() & theirs.isfinite()
            errors += [float((ours - theirs)[both].square().mean().sqrt() / spread)]
            errors += [
                0.1 * float((ours.isfinite() != theirs.isfinite()).any())
            ]  # other clusters were chosen
    return max(errors)
