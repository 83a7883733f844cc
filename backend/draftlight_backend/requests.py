"""Front ends ask the engine through these types. Each checks itself, and nothing here imports torch."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import Any, Final, Literal

from draftlight_models.errors import DraftlightError
from draftlight_models.images import Image
from draftlight_models.text.efforts import EFFORTS
from draftlight_models.text.message import Message

from .structure import Structure, checked_json

MAX_K = 16
MAX_TOP_LOGPROBS = 20
MAX_BIAS = 100
AUTO: Final = "auto"
USUAL_K = 3  # where a control needs a number
DEFAULT_THRESHOLD = 0.1
DEFAULT_CONTEXT = 4096
MOST_GPU_GB = 10_000
DRAFTERS = ("auto", "model", "lookup", "mtp")
LOSSY_RULES = ("threshold", "strict")
RULES = ("exact", "coupled", *LOSSY_RULES)
QUANTS = ("auto", "none", "int8", "int4")
CACHE_QUANTS = ("auto", "none", "int8")
DTYPES = ("auto", "float32", "bfloat16", "float16")
SET_BY_REQUEST = ("messages", "tools", "add_generation_prompt")  # a template's variables


def check_number(
    name: str, value: object, low: float, high: float = math.inf, *, whole: bool = False
) -> None:
    if isinstance(value, int if whole else int | float) and not isinstance(value, bool):
        assert isinstance(value, int | float)
        if low <= value <= high and value != math.inf:
            return
    bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
    raise DraftlightError(f"{name} must be a {'whole ' * whole}number {bounds}, not {value!r}.")


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise DraftlightError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")


@dataclass(frozen=True)
class LoadOptions:
    model: str | None = None  # None takes the catalogue's best pair for this machine
    draft_model: str | None = None  # None takes the catalogue's draft, if it has one
    load_draft: bool = True
    device: str = "auto"
    quant: str = "auto"
    dtype: str = "auto"
    compile: bool | None = None  # True runs torch.compile on a CPU; False turns off a GPU's Triton and graphs
    context: int | None = None
    threads: int | None = None
    gpu_memory: float | None = None  # the most GB to use of each card
    cache_quant: str = "auto"

    def __post_init__(self) -> None:
        check_choice("quant", self.quant, QUANTS)
        check_choice("cache quant", self.cache_quant, CACHE_QUANTS)
        check_choice("dtype", self.dtype, DTYPES)
        if self.context is not None:
            check_number("context", self.context, 2, whole=True)
        if self.gpu_memory is not None:
            check_number("GPU memory, in GB,", self.gpu_memory, 0.1, MOST_GPU_GB)
        if self.threads is not None:
            check_number("threads", self.threads, 1, 1024, whole=True)


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.7
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0

    def __post_init__(self) -> None:
        check_number("temperature", self.temperature, 0, 100)
        check_number("top-k", self.top_k, 0, whole=True)
        check_number("top-p", self.top_p, 0, 1)
        check_number("min-p", self.min_p, 0, 1)
        check_number("repetition penalty", self.repetition_penalty, 0.01, 100)
        check_number("presence penalty", self.presence_penalty, -2, 2)
        check_number("frequency penalty", self.frequency_penalty, -2, 2)
        if self.seed is not None:
            check_number("seed", self.seed, -(2**63), 2**64 - 1, whole=True)


@dataclass(frozen=True)
class Speculation:
    k: int | Literal["auto"] = AUTO  # 0 decodes plainly
    drafter: str = "auto"
    rule: str | None = None  # None leaves it to `with_rule`
    threshold: float = DEFAULT_THRESHOLD  # for the rule of that name
    tree: bool = True  # whether `auto` may draft alternatives
    history: bool = False  # whether `auto` may copy from earlier replies, and this reply joins them

    def __post_init__(self) -> None:
        if self.k != AUTO and (type(self.k) is not int or not 0 <= self.k <= MAX_K):
            raise DraftlightError(f"k must be auto or a whole number from 0 to {MAX_K}, not {self.k!r}.")
        check_choice("drafter", self.drafter, DRAFTERS)
        if self.rule is not None:
            check_choice("rule", self.rule, RULES)
        check_number("threshold", self.threshold, 0.001, 1)
        for name in ("tree", "history"):
            if not isinstance(value := getattr(self, name), bool):
                raise DraftlightError(f"{name} must be true or false, not {value!r}.")

    def with_rule(self, sampling: Sampling) -> "Speculation":
        """Only under the coupled rule does a seed give one text, whatever drafts it."""
        usual = "exact" if sampling.seed is None else "coupled"
        return self if self.rule else replace(self, rule=usual)


@dataclass(frozen=True)
class Request:
    messages: tuple[Message, ...]
    sampling: Sampling
    max_tokens: int | None = None  # None runs until the end token or the end of the context
    stop: tuple[str, ...] = ()
    raw_prompt: str | tuple[int, ...] | None = None  # text or ids to use in place of the templated messages
    logprobs: int | None = None  # how many alternatives to give with each token's own log-probability
    trace: bool = False  # record why each token came out
    cold: bool = False  # read the whole prompt, whatever is cached, keep out of history, and run alone
    thinking: bool | None = None  # None leaves it to the model's template
    continues: tuple[int, ...] = ()  # the ids of a reply that was cut off
    left_to_model: tuple[str, ...] = ()  # the fields of `sampling` that the model's own defaults replace
    suggested: tuple[int, ...] = ()  # ids outside the prompt that lookup may copy from, in this reply only
    begun: Message | None = None  # a reply to go on with, where its ids are not known
    structure: Structure = field(default_factory=Structure)
    logit_bias: tuple[tuple[int, float], ...] = ()  # token ids, each with what is added to its logit
    echo: bool = False  # give the prompt's tokens first
    effort: str | None = None  # how hard to reason, for a template that has levels
    cache_scope: str = "app"  # a request reuses only what requests of its own scope have cached
    prediction: str = ""  # text that lookup may copy from, like `suggested`
    suffix: str = ""  # with this, the reply is what stands between the raw prompt's text and it
    images: tuple[Image, ...] = ()  # those that marks in the messages name
    chat_id: str = ""  # with one, the prompt cache goes to disk too, and can later be forgotten
    template_arguments: dict[str, Any] = field(default_factory=dict, hash=False)  # further variables, as JSON

    def __post_init__(self) -> None:
        if self.max_tokens is not None:
            check_number("max tokens", self.max_tokens, 0 if self.echo else 1, whole=True)
        if self.logprobs is not None:
            check_number("logprobs", self.logprobs, 0, MAX_TOP_LOGPROBS, whole=True)
        for _, bias in self.logit_bias:
            check_number("A logit bias", bias, -MAX_BIAS, MAX_BIAS)
        if self.effort is not None:
            check_choice("reasoning effort", self.effort, EFFORTS)
        checked_json(self.template_arguments, "'chat_template_kwargs'")
        if taken := self.template_arguments.keys() & SET_BY_REQUEST:
            raise DraftlightError(
                f"'chat_template_kwargs' cannot set {min(taken)!r}, which the request does."
            )
        if "" in self.stop:
            raise DraftlightError("A stop string cannot be empty.")
        try:
            for text in self.texts():
                text.encode()
        except UnicodeEncodeError as error:
            raise DraftlightError("The message is not valid UTF-8 text.") from error

    def sampling_with(self, model_defaults: Sampling) -> Sampling:
        """The engine calls this, since a request may be made before its model has loaded."""
        return replace(self.sampling, **{name: getattr(model_defaults, name) for name in self.left_to_model})

    def texts(self) -> list[str]:
        if isinstance(self.raw_prompt, str):
            return [self.raw_prompt, self.suffix]
        messages = [*self.messages, *filter(None, [self.begun])]
        return [text for message in messages for text in message.texts()]


def never() -> bool:
    return False


@dataclass
class Steering:
    """Any thread may change this while a reply runs. It is read between rounds and prefill chunks."""

    speculation: Speculation
    cancelled: bool = False
    is_turn_over: Callable[[], bool] = field(default=never, repr=False)  # the worker sets it
