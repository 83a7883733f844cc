"""This says in a sentence or two why a token came out, in a way that suits its rule and temperature."""

from collections.abc import Callable
from functools import partial

from draftlight.figures import drafter_name
from draftlight_backend.events import Origin, Token
from draftlight_backend.traces import Guess, Trace

SHOWN_CHARACTERS = str.maketrans({"\n": "↵", "\r": "␍", "\t": "⇥"})
MOST_DECIMALS = 7  # of a percentage; float32 holds no more
CHANCE_TOLERANCE = 0.005
LONGEST_GUESS = 16  # characters


def visible(text: str) -> str:
    """Returns a token's text, with its white space made visible."""
    body = text.lstrip(" ")
    return ("·" * (len(text) - len(body)) + body).translate(SHOWN_CHARACTERS) or "(a token with no text)"


def percent(share: float, decimals: int = 1) -> str:
    """Never rounds to nothing or to certainty."""
    step = 10.0 ** -(decimals + 2)
    if 0 < share < step / 2:
        return f"<{step:.{decimals}%}"
    return f">{1 - step:.{decimals}%}" if 1 - step / 2 <= share < 1 else f"{share:.{decimals}%}"


def percent_for(trace: Trace) -> Callable[[float], str]:
    """Gives `percent` with the fewest decimals at which the numbers shown lead to the verdict shown."""
    enough = (decimals for decimals in range(1, MOST_DECIMALS) if _bears_out_verdict(trace, decimals))
    return partial(percent, decimals=next(enough, MOST_DECIMALS))


def _bears_out_verdict(trace: Trace, decimals: int) -> bool:
    guess = trace.guess
    if guess is None or trace.greedy or trace.rule == "coupled":
        return True

    def is_clear(value: float, bar: float) -> bool:
        return value == bar or round(value, decimals + 2) != round(bar, decimals + 2)

    if trace.rule != "exact":
        return is_clear(guess.q, trace.threshold if trace.rule == "threshold" else guess.p)
    if guess.chance == 1:
        return True
    q = round(guess.q, decimals + 2)
    p = round(guess.p, decimals + 2)
    gives_chance = q < p and abs(q / p - guess.chance) < CHANCE_TOLERANCE
    return gives_chance and is_clear(guess.number or 0, guess.chance)


def kept_guess(origin: Origin, trace: Trace) -> bool:
    """Says whether the chain's own guess was kept. If an alternative won, the target chose the token."""
    return origin == "accepted" and not any(each.won for each in trace.alternatives)


def in_one_line(token: Token, trace: Trace | None) -> str:
    if token.origin == "chosen":
        return "You wrote this."
    if token.origin == "accepted":
        return "The draft guessed this, and the model agreed."
    if token.origin == "resampled":
        guess = f"“{visible(trace.guess.text)[:LONGEST_GUESS]}”" if trace and trace.guess else "wrong"
        return f"The draft guessed {guess}; the model chose this."
    return (
        "The model added this after the guesses."
        if token.origin == "bonus"
        else "The model wrote this alone."
    )


def explain(origin: Origin, trace: Trace) -> str:
    if origin == "chosen":
        odds = (
            f"The target gave it {percent(trace.q)}."
            if trace.q
            else "It was not among the target's likeliest."
        )
        return f"You chose this token, and the reply went on from it. {odds}"
    verdict = _verdict(origin, trace)
    if winner := next((each for each in trace.alternatives if each.won), None):
        return (
            f"{verdict} {_guesser(winner.drafter)} that token as an alternative. "
            "So the pass had already scored what follows it, and the round went on."
        )
    if trace.alternatives and origin != "accepted":
        return f"{verdict} No alternative matched it, so the round ended here."
    return verdict


def _guesser(drafter: str | None) -> str:
    name = drafter_name(drafter or "model")
    return "Lookup copied" if drafter == "lookup" else f"{name[0].upper()}{name[1:]} guessed"


def _verdict(origin: Origin, trace: Trace) -> str:
    share = percent_for(trace)
    guess = trace.guess
    token = f"“{visible(trace.spelling)}”"
    if guess is None:
        chose = "took its likeliest token" if trace.greedy else f"drew this one, which had {share(trace.q)}"
        if trace.alternatives:
            return f"Only alternatives were tried here. The target {chose}."
        if origin == "resampled" and trace.drafter == "history":
            return f"History guessed wrong. It may quote another chat, so it is hidden. The target {chose}."
        if origin == "bonus":
            return f"The guesses ran out here, and the same pass gave one more token. The target {chose}."
        return f"Nothing was drafted in this round. The target {chose}."

    guessed = f"{_guesser(trace.drafter)} “{visible(guess.text)}”"
    kept = kept_guess(origin, trace)
    if trace.greedy:
        if kept:
            return f"{guessed}, the target's likeliest token too. At temperature 0 that is all it takes."
        return (
            f"{guessed}, but the target's likeliest token is {token}. At temperature 0 only that one is kept."
        )
    if trace.rule == "coupled":
        if kept:
            return f"{guessed}. The target drew with the same noise and got it too, so it was kept."
        return f"{guessed}, but the target drew with the same noise and got {token}."
    if trace.rule == "exact":
        return f"{guessed}. {_exact(guess, kept, token, share)}"
    bar = (
        f"the threshold of {share(trace.threshold)}"
        if trace.rule == "threshold"
        else f"the drafter's {share(guess.p)}"
    )
    verdict = (
        f"reaches {bar}, so it was kept"
        if kept
        else f"is under {bar}, so the target drew {token} from all its tokens"
    )
    return f"{guessed}. The target's {share(guess.q)} for it {verdict}. This rule is lossy."


def _exact(guess: Guess, kept: bool, token: str, share: Callable[[float], str]) -> str:
    if guess.chance == 1:
        return "The target likes it at least as much as the drafter does, so it was sure to be kept."
    odds = (
        f"The target gives it {share(guess.q)} against the drafter's {share(guess.p)}, "
        f"so it had a chance of {share(guess.chance)}. The random number, {share(guess.number or 0)},"
    )
    if kept:
        return f"{odds} is below that, so it was kept."
    return f"{odds} is not below that. The target then drew {token} from the leftover, where q exceeds p."
