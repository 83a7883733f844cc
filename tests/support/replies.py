"""Running replies, on checkpoints or on scripted stand-ins that return chosen logits."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import compress
from types import MappingProxyType, SimpleNamespace

import torch

from draftlight_backend.events import Finished, Notice, Round
from draftlight_backend.loading.pipeline import load_engine
from draftlight_backend.machine.findings import Findings
from draftlight_backend.planning.budget import Setting
from draftlight_backend.planning.costs import CostModel, DraftCosts
from draftlight_backend.planning.plan import Plan
from draftlight_backend.reply.engine import ReplyEngine
from draftlight_backend.requests import MAX_K, LoadOptions, Request, Sampling, Speculation, Steering
from draftlight_backend.running.runner import Runner
from draftlight_backend.speculation.auto.policy import Policy
from draftlight_backend.speculation.auto.tracker import CostTracker
from draftlight_backend.speculation.pair import Pair
from draftlight_backend.steps.interface import Scores
from draftlight_models.text.markers import THINK
from draftlight_models.text.message import Message
from draftlight_models.text.tool_support import JSON_CALLS
from tests.support.backends import FLOAT32

END = 256
VOCABULARY = 257
PROMPT = "?"
NO_COSTS = defaultdict(DraftCosts)


@dataclass
class Reply:
    events: list

    def __post_init__(self):
        self.tokens = [
            t for event in self.events if isinstance(event, Round | Finished) for t in event.tokens
        ]
        self.ids = [token.id for token in self.tokens]
        self.origins = [token.origin for token in self.tokens]
        self.text = "".join(token.text for token in self.tokens)
        self.notices = [event.text for event in self.events if isinstance(event, Notice)]
        self.drafts = [event.drafted for event in self.events if isinstance(event, Round)]
        self.prompt_ids = list(self.events[0].prompt_token_ids)
        self.reason, self.stats = self.events[-1].reason, self.events[-1].stats


def request(prompt=PROMPT, limit=None, stop=(), trace=False, **sampling):
    messages = (Message("user", prompt),) if isinstance(prompt, str) else tuple(prompt)
    return Request(messages, Sampling(**{"temperature": 0, **sampling}), limit, tuple(stop), trace=trace)


def reply(engine, prompt=PROMPT, k=0, drafter="auto", rule=None, tree=True, history=False, **options):
    rule = rule or (None if k == "auto" else "exact")  # tests seed their draws, and still mean this rule
    steering = Steering(Speculation(k, drafter, rule, tree=tree, history=history))
    return Reply(list(engine.reply(request(prompt, **options), steering)))


def load(model, draft=None, **options):
    options = {"device": "cpu", "load_draft": bool(draft), **options}
    return load_engine(LoadOptions(str(model), draft and str(draft), **options))


class ScriptedStep:
    """Keeps a cache as a real model does, so that a runner's mistake shows in the logits."""

    head_filter = SimpleNamespace(is_possible=False)
    device, max_rows, vocab_rows = torch.device("cpu"), 32, 1000
    offload, host_s = None, 0.0

    def __init__(self, logits_after):
        self.logits_after = logits_after
        self.cache = []
        self.rows_read = 0

    def __call__(self, forward):
        assert forward.start <= len(self.cache) and 0 < len(forward.tokens) <= self.max_rows
        self.cache[forward.start :] = forward.tokens.tolist()
        self.rows_read += len(forward.tokens)
        if not forward.num_scored:
            return None
        masks = forward.attention_mask(None)[-forward.num_scored :].tolist()
        logits = torch.stack([self.logits_after(list(compress(self.cache, mask))) for mask in masks])
        return Scores(logits, hidden=forward.tokens[-forward.num_scored :, None].float())

    def prefill_rows(self, remaining):
        return min(remaining, self.max_rows)

    def commit(self, start, path):
        self.cache[start:] = [self.cache[start + offset] for offset in path]


class Bytes:
    """A tokenizer and template in which a token is a byte."""

    strips_leading_space = False
    reasoning_tags, can_switch_thinking = THINK, False
    end_texts, start_ids, efforts, images = (), (), (), None
    controls = MappingProxyType({"<end>": END})
    call_format, knows_tools = JSON_CALLS, False

    def encode(self, parts):
        return list("".join(parts).encode())

    def token_bytes(self, token):
        return b"" if token == END else bytes([token])

    def raw_ids(self, text):
        return list(text.encode())

    def prompt_ids(self, messages, thinking=None, tools=(), effort=None, arguments=None, images=()):
        opening = {None: "", True: "<think>", False: "</think>"}[thinking]
        return list(("".join(message.content for message in messages) + opening).encode())


def certain(token, vocabulary=VOCABULARY):
    return torch.zeros(vocabulary).index_fill(0, torch.tensor(token), 50.0)


def says(*parts):
    """A model that follows PROMPT with these texts and ids, then with end tokens, whatever it reads."""
    script = [t for part in (PROMPT, *parts) for t in ([part] if isinstance(part, int) else part.encode())]
    return lambda tokens: certain(script[len(tokens)] if len(tokens) < len(script) else END)


def markov(seed, vocabulary):
    """A model with random logits that depend on the last two tokens."""
    table = torch.randn([vocabulary] * 3, generator=torch.Generator().manual_seed(seed))
    return lambda tokens: table[tokens[-2], tokens[-1]]


def always_branching(monkeypatch, k, most_nodes=16):
    """Takes the timings out of `auto`: the draft model proposes k tokens, and every alternative pays."""
    monkeypatch.setattr(
        Policy, "choose", lambda self, offers, now: (offers[-1], min(k, now.max_draft_length))
    )
    monkeypatch.setattr(Policy, "should_continue", lambda self, confidence: True)
    monkeypatch.setattr(
        Policy, "rows_that_pay", lambda self, length, size, chances: min(size - length, most_nodes)
    )


def always_copying(monkeypatch):
    """Takes the timings out of `auto`: a row costs next to nothing, so any match is worth trying."""
    monkeypatch.setattr(
        CostTracker, "forecast", lambda self, context: CostModel([1.0] * (MAX_K + 1), NO_COSTS)
    )


def scripted(target, draft=None, context=256, draft_context=None, vocabulary=VOCABULARY):
    runners = [Runner(ScriptedStep(target), context, vocabulary)]
    if draft:
        runners.append(Runner(ScriptedStep(draft), draft_context or context, vocabulary))
    plan = Plan(FLOAT32, Setting("none", context), 1, "Try less.", precision="float32")
    names = ["scripted", "scripted draft"][: len(runners)]
    return ReplyEngine(names, Pair(runners, plan, Findings()), Bytes(), Bytes(), frozenset([END]), Sampling())


def thinker(model):
    """An engine whose template has a thinking switch."""
    engine = scripted(model, model)
    engine.template.can_switch_thinking = True
    return engine


def echo(tokens):
    """Answers "…name?" with "NAME.", reading only what it needs."""
    asked, _, written = bytes(token % END for token in tokens).decode(errors="replace").rpartition("?")
    answer = asked.rpartition(" ")[2].upper().encode() + b"."
    return certain(answer[len(written.encode())] if len(written.encode()) < len(answer) else END)


def echoing(report):
    return scripted(echo, lambda tokens: certain(90) if len(tokens) % 3 == 0 else echo(tokens), context=400)
