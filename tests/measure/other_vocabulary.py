"""Compares the two ways to draft with another vocabulary by counts, which a busy machine does not disturb.

The target's replies are recorded once, greedily and at temperature 0.7, and then replayed at each fixed k.
"Text" is the drafter that Draftlight has. "Shared" draws among the tokens that both models have, from their
renormalised probabilities, and reads the committed text as the other does.

    python -m tests.measure.other_vocabulary prompts.jsonl replies.json
"""

import argparse
import json
import random
from collections import Counter
from pathlib import Path

import torch

from draftlight_backend.loading.pipeline import load_engine
from draftlight_backend.requests import LoadOptions, Sampling, Speculation
from draftlight_backend.speculation.drafters.interface import ChatView
from draftlight_backend.speculation.drafters.shortlist import shortlist_for
from draftlight_models.text.message import Message
from tests.support.checkpoints import SMALL

TEMPERATURES = (0, 0.7)
LIMIT = 96


def record(engine, text, temperature):
    """Gives a reply with the probability q that the target had for each of its tokens."""
    prompt = engine.template.prompt_ids([Message("user", text)], False)
    reply, chances = [], []
    while len(reply) < LIMIT and not engine.end_tokens & set(reply[-1:]):
        q = (engine.pair.target.score(prompt + reply).logits[0] / (temperature or 1)).softmax(-1)
        reply.append(int(torch.multinomial(q, 1) if temperature else q.argmax()))
        chances.append(float(q[reply[-1]]))
    return {"text": text, "t": temperature, "prompt": prompt, "reply": reply, "q": chances}


def by_text(pair, tokens, recorded, k):
    """A point mass is accepted just when the target's own token equals it."""
    drafted = pair.drafters[2].propose(tokens, k, pair.sampler, None).tokens.tolist()
    coming = recorded["reply"][len(tokens) - len(recorded["prompt"]) :]
    matches = [*(a == b for a, b in zip(drafted, coming, strict=False)), False]
    return matches.index(False), len(pair.drafters[2]._written)


def by_shared_tokens(pair):
    drafter = pair.drafters[2]
    ids = {data: token for token, data in enumerate(drafter._draft.speller.bytes_of) if data}
    own_id = [ids.get(data) for data in drafter._target.speller.bytes_of]
    is_shared = torch.zeros(pair.draft.vocabulary, dtype=torch.bool)
    is_shared[[token for token in own_id if token is not None]] = True
    shortlist = shortlist_for(pair.draft, pair.target)
    chance = random.Random(0)

    def play(pair, tokens, recorded, k):
        """Given that the target's token is y, the ratio rule has accepted it with chance p(y) / q(y)."""
        read = drafter._own_chat(tokens).follow(tokens)
        if shortlist:
            shortlist.clear()
            shortlist.update(read)
        start = len(tokens) - len(recorded["prompt"])
        coming = list(zip(recorded["reply"], recorded["q"], strict=True))[start : start + k]
        for accepted, (token, q) in enumerate(coming):
            own = own_id[token]
            if own is None:
                return accepted, k
            logits = pair.draft.score(read).logits[0].masked_fill(~is_shared, -torch.inf)
            p = (logits / (recorded["t"] or 1)).softmax(-1)
            if not (chance.random() * q < p[own] if recorded["t"] else p.argmax() == own):
                return accepted, k
            read = [*read, own]
        return len(coming), k

    return play


def replay(pair, method, replies, k):
    counts = Counter()
    for recorded in replies:
        prompt = recorded["prompt"]
        whole = prompt + recorded["reply"]
        pair.sampler.begin_reply(Sampling(temperature=0), prompt)
        pair.sampler.begin_round(len(prompt), Speculation(k))
        pair.drafters[2].begin_reply(
            prompt, ChatView((Message("user", recorded["text"]),), False, len(prompt))
        )
        length = len(prompt) + 1
        while length < len(whole):
            accepted, steps = method(pair, whole[:length], recorded, k)
            accepted = min(accepted, len(whole) - length - 1)
            counts.update(rounds=1, steps=steps, accepted=accepted)
            length += accepted + 1
    return counts


@torch.inference_mode()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=Path)
    parser.add_argument("replies", type=Path, help="recorded here, unless the file exists")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM3-3B")
    parser.add_argument("--draft-model", default=SMALL)
    parser.add_argument("--lengths", type=int, nargs="+", default=[4])
    flags = parser.parse_args()
    engine = load_engine(LoadOptions(flags.model, flags.draft_model, quant="int8", context=2048))
    if not flags.replies.exists():
        torch.manual_seed(0)
        texts = [json.loads(line)["turns"][0] for line in flags.prompts.read_text().splitlines()]
        flags.replies.write_text(
            json.dumps([record(engine, text, t) for text in texts for t in TEMPERATURES])
        )
    replies = json.loads(flags.replies.read_text())
    for name, method in (("Text", by_text), ("Shared", by_shared_tokens(engine.pair))):
        for temperature in TEMPERATURES:
            for k in flags.lengths:
                counts = replay(
                    engine.pair, method, [each for each in replies if each["t"] == temperature], k
                )
                tokens = 1 + counts["accepted"] / counts["rounds"]
                print(
                    f"{name}, temperature {temperature}, k = {k}: {dict(counts)}, {tokens:.2f} tokens a round"
                )


if __name__ == "__main__":
    main()
