"""This says in a sentence or two why a token came out, in a way that suits its rule and temperature."""

from draftlight_backend.events import Guess, Origin, Trace

SHOWN_CHARACTERS = str.maketrans({"\n": "↵", "\r": "␍", "\t": "⇥"})


def visible(text: str) -> str:
    """Returns a token's text, with its white space made visible."""
    body = text.lstrip(" ")
    return ("·" * (len(text) - len(body)) + body).translate(SHOWN_CHARACTERS) or "(control token)"


def percent(share: float) -> str:
    if 0 < share < 0.0005:
        return "<0.1%"
    return ">99.9%" if 0.9995 <= share < 1 else f"{share:.1%}"


def explain(origin: Origin, trace: Trace) -> str:
    guess = trace.guess
    token = f"“{visible(trace.spelling)}”"
    if guess is None:
        chose = "took its likeliest token" if trace.greedy else f"drew this one, which had {percent(trace.q)}"
        if origin == "bonus":
            return f"Every guess was kept, so the same pass gave one more token. The target {chose}."
        return f"Nothing was drafted in this round. The target {chose}."

    guesser = "Lookup copied" if trace.drafter == "lookup" else "The draft model guessed"
    guessed = f"{guesser} “{visible(guess.text)}”"
    kept = origin == "accepted"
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
        return f"{guessed}. {_exact(guess, trace, kept, token)}"
    bar = (
        f"the threshold of {percent(trace.threshold)}"
        if trace.rule == "threshold"
        else f"the drafter's {percent(guess.p)}"
    )
    verdict = (
        f"reaches {bar}, so it was kept"
        if kept
        else f"is under {bar}, so the target drew {token} from all its tokens"
    )
    return f"{guessed}. The target's {percent(guess.q)} for it {verdict}. This rule is lossy."


def _exact(guess: Guess, trace: Trace, kept: bool, token: str) -> str:
    if guess.chance == 1:
        return "The target likes it at least as much as the drafter does, so it was sure to be kept."
    odds = (
        f"The target gives it {percent(guess.q)} against the drafter's {percent(guess.p)}, "
        f"so it had a chance of {percent(guess.chance)}. The number drawn, {guess.number or 0:.3f},"
    )
    if kept:
        return f"{odds} is below that, so it was kept."
    return f"{odds} is not below that. The target then drew {token} from the leftover, where q exceeds p."
