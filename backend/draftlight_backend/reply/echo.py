"""This gives a raw prompt back as tokens, with the target's log-probability of each if they are wanted."""

from collections.abc import Iterator
from functools import partial

from draftlight_backend.events import Echo, Logprob, Notice, Paused, Prefill, Resumed, Token
from draftlight_backend.machine.graphs import upload
from draftlight_backend.requests import MAX_K, Steering
from draftlight_backend.running.step_down import with_step_down
from draftlight_backend.sampling.readout import TopTokens, logprob_table, read_pairs
from draftlight_backend.speculation.decode import give_way
from draftlight_backend.speculation.pair import Pair
from draftlight_models.text.tokenizer import TextStream, Tokenizer


def echo(
    pair: Pair, tokenizer: Tokenizer, prompt: list[int], logprobs: int | None, steering: Steering
) -> Iterator[Prefill | Notice | Paused | Resumed | Echo]:
    tops: list[TopTokens] = [[]]  # nothing predicts the first token

    def score_more(count: int) -> Iterator[Prefill]:
        wanted = prompt[len(tops) : len(tops) + MAX_K]
        logits = pair.target.score(prompt[: len(tops) + len(wanted) - 1], rows=len(wanted)).logits
        table = logprob_table(logits.float(), upload(wanted, logits.device).unsqueeze(1), count)
        tops.extend(map(read_pairs, table.tolist()))
        yield Prefill(len(tops), len(prompt))

    while logprobs is not None and len(tops) < len(prompt):
        if steering.cancelled:
            return
        count = 1 + min(logprobs, pair.target.vocabulary)
        yield from with_step_down(pair.fast_paths, prompt[: len(tops)], partial(score_more, count))
        yield from give_way(pair, steering)

    # A raw prompt writes its control tokens by name. The tokenizer's own first token is not the caller's.
    names = {token: name for name, token in tokenizer.controls.items() if token not in tokenizer.start_ids}
    stream = TextStream(tokenizer)
    tokens = []
    for token, top in zip(prompt, tops + [[]] * len(prompt), strict=False):
        values = tuple(Logprob(tokenizer.token_bytes(each), value) for each, value in top)
        tokens.append(Token(token, stream.push(token) or names.get(token, ""), "plain", values))
    yield Echo(tuple(tokens))
