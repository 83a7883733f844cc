"""This lays out the controls of the settings. scripts/settings.js connects them to their owner."""

from typing import Any

import gradio as gr

from draftlight_assets import read
from draftlight_backend.requests import DRAFTERS, MAX_K

from .fields import USUAL_RULE
from .preferences import Preferences

# name: label, hint, lowest, highest, step
SLIDERS = {
    "temperature": ("Temperature", "0 always takes the likeliest token.", 0, 2, 0.05),
    "top_k": ("Top-k", "0 keeps every token.", 0, 200, 1),
    "top_p": ("Top-p", None, 0, 1, 0.01),
    "min_p": ("Min-p", None, 0, 1, 0.01),
    "repetition_penalty": ("Repetition penalty", "1 is off.", 1, 2, 0.01),
}
DRAFTER_CHOICES = [("MTP" if name == "mtp" else name.capitalize(), name) for name in DRAFTERS]
RULES = [
    ("Exact", USUAL_RULE),
    ("Coupled", "coupled"),
    ("Threshold (lossy)", "threshold"),
    ("Strict (lossy)", "strict"),
]


class Controls:
    def __init__(self, preferences: Preferences) -> None:
        self._preferences = preferences

    def lay_out_panel(self) -> None:
        with gr.Sidebar(position="right", open=False, width=320, elem_id="settings"):
            gr.HTML(read("html/settings.html"))
            gr.Textbox(
                label="System prompt for this chat",
                placeholder="The model's own",
                lines=3,
                max_lines=9,
                interactive=True,
                elem_id="system",
            )
            self._add("thinking", gr.Checkbox, label="Think before answering")
            lookup = "Lookup copies from earlier in the chat. Auto uses it where it beats the draft model."
            self._add("drafter", gr.Radio, choices=DRAFTER_CHOICES, label="Drafter", info=lookup)
            tree = "Auto k may try several guesses for one place. A fixed k always drafts one chain."
            self._add("tree", gr.Checkbox, label="Tree", info=tree)
            lossy = "The lossy rules change what the model would say. They are here to learn from."
            self._add("rule", gr.Radio, choices=RULES, label="Acceptance rule", info=lossy)
            self._slider("threshold", "Threshold", "The least q at which a guess is kept.", 0.01, 1, 0.01)
            self._add("rejected", gr.Checkbox, label="Show rejected drafts")
            self._add("unsure", gr.Checkbox, label="Shade tokens by how unsure the model was")
            for name, description in SLIDERS.items():
                self._slider(name, *description)
            self._field("seed", "Seed", "Random")
            self._field("max_tokens", "Longest reply, in tokens", "No limit")
            self._field("stops", "Stop strings", r"One a line; \n is a line break", lines=2)

    def lay_out_steering(self) -> None:
        self._add("speculation", gr.Checkbox, label="Speculation", container=False)
        self._add("k", gr.Slider, minimum=1, maximum=MAX_K, step=1, label="k", container=False, buttons=[])
        self._add("auto_k", gr.Checkbox, label="Auto", container=False)
        self._add("highlights", gr.Checkbox, label="Highlights", container=False)

    def _add(self, name: str, kind: Any, **options: Any) -> None:
        value = self._preferences.shown(name)
        kind(value=value, elem_id=name, elem_classes="dl-setting", interactive=True, **options)

    def _slider(
        self, name: str, label: str, hint: str | None, lowest: float, highest: float, step: float
    ) -> None:
        value = self._preferences.shown(name)
        self._add(
            name,
            gr.Slider,
            minimum=min(lowest, value),
            maximum=max(highest, value),
            step=step,
            label=label,
            info=hint,
        )

    def _field(self, name: str, label: str, placeholder: str, lines: int = 1) -> None:
        self._add(name, gr.Textbox, label=label, placeholder=placeholder, lines=lines, max_lines=lines**2)
