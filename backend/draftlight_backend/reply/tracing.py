"""This builds each committed token's trace from the evidence that its round read off the device."""

import math
from collections.abc import Callable

from draftlight_backend.sampling.readout import Evidence, TopTokens
from draftlight_backend.speculation.drafters.history import HISTORY
from draftlight_backend.speculation.outcome import Outcome
from draftlight_backend.traces import Alternative, Candidate, Guess, Trace, spelling


def traces(
    outcome: Outcome, round_number: int, greedy: bool, token_bytes: Callable[[int], bytes]
) -> list[Trace]:
    judgement = outcome.judgement
    rule = outcome.speculation.rule or "exact"

    def spelt(*tokens: int) -> str:
        return spelling(b"".join(map(token_bytes, tokens)))

    def candidates(top: TopTokens) -> tuple[Candidate, ...]:
        return tuple(Candidate(spelt(token), probability, token) for token, probability in top)

    def guess(position: int, evidence: Evidence) -> Guess:
        chance = float(position < judgement.num_passed)  # unless the rule draws a random number
        number = None
        if rule == "exact" and not greedy:
            chance = min(evidence.guess_q / evidence.guess_p, 1.0)
            number = judgement.uniforms[position]
        elif rule == "coupled" and not greedy:
            chance = evidence.chance
            number = math.log(evidence.guess_noise)
        token = judgement.drafted[position]
        return Guess(spelt(token), evidence.guess_p, evidence.guess_q, chance, number, token)

    def alternatives(position: int) -> tuple[Alternative, ...]:
        """On a GPU a branch may repeat the chain or another branch, and is then named once.

        A wrong guess from history is left out, since it may quote another chat.
        """
        *before, token = judgement.committed[: position + 1]
        drafters: dict[int, str] = {}
        for (*ancestors, last), drafter in judgement.alternatives:
            is_here = ancestors == before and [*before, last] != judgement.drafted[: position + 1]
            if is_here and (drafter != HISTORY or last == token):
                drafters.setdefault(last, drafter)
        return tuple(Alternative(spelt(each), name, each == token, each) for each, name in drafters.items())

    def trace(position: int, evidence: Evidence) -> Trace:
        is_own = position >= judgement.num_passed
        was_guessed = position <= judgement.num_passed and position < outcome.chain_length
        number = None
        if is_own and not greedy:
            uniform = judgement.uniforms[outcome.chain_length + position - judgement.num_passed]
            number = math.log(evidence.noise) if rule == "coupled" else uniform
        from_leftover = is_own and was_guessed and rule == "exact" and not greedy
        return Trace(
            round=round_number,
            drafter=outcome.drafter,
            rule=rule,
            threshold=outcome.speculation.threshold,
            greedy=greedy,
            spelling=spelt(judgement.committed[position]),
            q=evidence.q,
            p=evidence.p if was_guessed else None,
            number=number,
            guess=guess(position, evidence) if was_guessed else None,
            leftover_share=evidence.leftover_share if from_leftover else None,
            target_top=candidates(evidence.target),
            draft_top=candidates(evidence.draft),
            leftover_top=candidates(evidence.leftover) if from_leftover else (),
            rejected=spelt(*judgement.drafted[position:]) if is_own and was_guessed else "",
            alternatives=alternatives(position),
        )

    return [trace(position, evidence) for position, evidence in enumerate(judgement.evidence)]
