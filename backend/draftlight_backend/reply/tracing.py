"""A round's evidence to the trace of each of its tokens."""

import math
from collections.abc import Callable

from draftlight_backend.events import Candidate, Guess, Trace
from draftlight_backend.sampling.readout import Evidence, Scored
from draftlight_backend.speculation.decode import Outcome


def traces(
    outcome: Outcome, round_number: int, greedy: bool, token_bytes: Callable[[int], bytes]
) -> list[Trace]:
    judgement, rule = outcome.judgement, outcome.speculation.rule or "exact"

    def spelt(*tokens: int) -> str:
        return b"".join(map(token_bytes, tokens)).decode(errors="backslashreplace")

    def candidates(scored: Scored) -> tuple[Candidate, ...]:
        return tuple(Candidate(spelt(token), share) for token, share in scored)

    def guess(position: int, seen: Evidence) -> Guess:
        chance, number = float(position < outcome.accepted), None  # nothing is left to luck
        if rule == "exact" and not greedy:
            chance, number = min(seen.guess_q / seen.guess_p, 1.0), judgement.numbers[position]
        elif rule == "coupled" and not greedy:
            chance, number = seen.chance, math.log(seen.guess_noise)
        return Guess(spelt(judgement.drafted[position]), seen.guess_p, seen.guess_q, chance, number)

    def trace(position: int, seen: Evidence) -> Trace:
        is_own, was_guessed = position == outcome.accepted, position < outcome.drafted
        number = None
        if is_own and not greedy:
            number = math.log(seen.noise) if rule == "coupled" else judgement.numbers[-1]
        from_leftover = is_own and was_guessed and rule == "exact" and not greedy
        return Trace(
            round=round_number,
            drafter=outcome.drafter,
            rule=rule,
            threshold=outcome.speculation.threshold,
            greedy=greedy,
            spelling=spelt(judgement.committed[position]),
            q=seen.q,
            p=seen.p if was_guessed else None,
            number=number,
            guess=guess(position, seen) if was_guessed else None,
            leftover_share=seen.leftover_share if from_leftover else None,
            target_top=candidates(seen.target),
            draft_top=candidates(seen.draft),
            leftover_top=candidates(seen.leftover) if from_leftover else (),
            rejected=spelt(*judgement.drafted[position:]) if is_own else "",
        )

    return [trace(position, seen) for position, seen in enumerate(judgement.evidence)]
