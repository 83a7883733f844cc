"""Known models and the drafts that suit them."""

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"

DRAFT_FOR = {
    DEFAULT_MODEL: "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolLM2-360M-Instruct": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
