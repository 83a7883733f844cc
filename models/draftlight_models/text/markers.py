"""These are the marks with which models set their reasoning and their tool calls apart from an answer."""

from typing import NamedTuple


class ReasoningTags(NamedTuple):
    open: str
    close: str
    label: str = ""  # a word that follows the opening tag
    gap: str = ""  # what the model writes between the closing tag and its answer
    headers: tuple[
        str, ...
    ] = ()  # if given, one of them starts every answer that is no call; usually the first
    tokens: tuple[str, ...] = ()  # the control tokens in these, which other families use to mark turns

    @property
    def opening(self) -> str:
        return self.open + self.label

    def are_open_after(self, prompt: str) -> bool:
        """Only the prompt's very end counts: an earlier tag belongs to an old turn, or the user typed it."""
        return prompt.rstrip().endswith(self.opening)

    def are_closed_after(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.headers or self.close)

    def split(self, reply: str) -> tuple[str, str] | None:
        """Gives the reasoning and the answer of a reply that starts with its reasoning between the tags."""
        before, closed, answer = reply.lstrip().partition(self.close)
        if not closed or not before.startswith(self.opening):
            return None
        return before.removeprefix(self.opening), answer


THINK = ReasoningTags("<think>", "</think>", gap="\n\n")
THOUGHT_CHANNEL = ReasoningTags("<|channel>", "<channel|>", label="thought")  # Gemma 4's
MISTRAL_THINK = ReasoningTags("[THINK]", "[/THINK]")
# gpt-oss writes its reasoning, its answer and its calls as messages on different channels.
HARMONY = ReasoningTags(
    "<|channel|>analysis<|message|>",
    "<|end|><|start|>assistant",
    headers=tuple(
        f"<|channel|>{name}<|message|>" for name in ("final", "final <|constrain|>json", "commentary")
    ),
    tokens=("<|channel|>", "<|message|>", "<|constrain|>", "<|end|>", "<|start|>"),
)
HARMONY_CALL = "<|channel|>commentary to=functions."
REASONING_TAGS = (THINK, THOUGHT_CHANNEL, MISTRAL_THINK)

CALL_TAGS = ("<tool_call>", "</tool_call>")
RESULT_TAGS = ("<tool_response>", "</tool_response>")
GEMMA_CALL_TAGS = ("<|tool_call>", "<tool_call|>")
GEMMA_QUOTE = '<|"|>'

MISTRAL_CALLS, MISTRAL_ID, MISTRAL_ARGUMENTS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
GRANITE_CALLS = "<|tool_call|>"

WRITTEN_BY_MODEL = frozenset(
    [tag for tags in REASONING_TAGS for tag in tags[:2]]
    + [*CALL_TAGS, *GEMMA_CALL_TAGS, GEMMA_QUOTE, MISTRAL_CALLS, MISTRAL_ID, MISTRAL_ARGUMENTS, GRANITE_CALLS]
)
# A reply's parts are told apart by the text of these, so they show although they are control tokens.
WITHIN_REPLIES = WRITTEN_BY_MODEL.union(RESULT_TAGS)
