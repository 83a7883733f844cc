"""The side panel: drafter, sampling and reply settings."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import gradio as gr

from draftlight_backend.events import EngineInfo
from draftlight_backend.requests import Sampling
from draftlight_models.errors import DraftlightError

from ..settings import ReplySettings

# field: label, hint, lowest, highest, step
SLIDERS = {
    "temperature": ("Temperature", "0 always takes the likeliest token.", 0, 2, 0.05),
    "top_k": ("Top-k", "0 keeps every token.", 0, 200, 1),
    "top_p": ("Top-p", None, 0, 1, 0.01),
    "min_p": ("Min-p", None, 0, 1, 0.01),
    "repetition_penalty": ("Repetition penalty", "1 is off.", 1, 2, 0.01),
}


class SettingsPanel:
    def __init__(self, flags: ReplySettings, drafter: str) -> None:
        self._flags = flags
        sampling = replace(Sampling(), **flags.sampling)
        with gr.Sidebar(position="right", open=False, width=320, elem_id="settings"):
            gr.HTML("<h2>Settings</h2><p>The drafter changes at once; the rest with your next message.</p>")
            self.drafter = gr.Radio(
                [("Draft model", "auto"), ("Context lookup", "lookup")],
                value="lookup" if drafter == "lookup" else "auto",
                label="Drafter",
                info="Lookup copies from earlier in the chat: good for quoting and editing.",
                elem_id="drafter",
            )
            self.sliders = {}
            for name, (label, hint, lowest, highest, step) in SLIDERS.items():
                value = getattr(sampling, name)
                self.sliders[name] = gr.Slider(
                    min(lowest, value),
                    max(highest, value),
                    value,
                    step=step,
                    label=label,
                    info=hint,
                    elem_id=name,
                )
            self._seed = _field("Seed", sampling.seed, "Random", "seed")
            self._max_tokens = _field("Longest reply, in tokens", flags.max_tokens, "No limit", "max_tokens")
            self._system = _field("System prompt", flags.system, "The model's own", "system", lines=3)
            self._stop_text = "\n".join(stop.replace("\n", r"\n") for stop in flags.stop)
            self._stop = _field(
                "Stop strings", self._stop_text, r"One a line; \n is a line break", "stops", lines=2
            )
        self.inputs = {*self.sliders.values(), self._seed, self._max_tokens, self._system, self._stop}

    def read(self, values: Mapping[Any, Any]) -> ReplySettings:
        sampling = {name: values[slider] for name, slider in self.sliders.items()}
        stop_text = values[self._stop]
        stops = tuple(line.replace(r"\n", "\n") for line in stop_text.split("\n") if line)
        return ReplySettings(
            sampling | {"seed": _whole_number("The seed", values[self._seed])},
            system=values[self._system] or None,
            max_tokens=_whole_number("The longest reply", values[self._max_tokens]),
            stop=self._flags.stop if stop_text == self._stop_text else stops,
        )

    def adapt_to(self, info: EngineInfo, values: Mapping[Any, Any]) -> dict[Any, Any]:
        """Updates for what only the loaded model can tell. Whatever the user has set stays."""
        updates: dict[Any, Any] = {self.drafter: gr.skip()}
        if not info.draft_model:
            updates[self.drafter] = gr.update(
                value="lookup", interactive=False, info="No draft model is loaded."
            )
        for name, slider in self.sliders.items():
            default = getattr(info.sampling, name)
            if name not in self._flags.sampling and values[slider] == slider.value != default:
                lowest, highest = min(slider.minimum, default), max(slider.maximum, default)
                updates[slider] = gr.update(value=default, minimum=lowest, maximum=highest)
        return updates


def _field(label: str, value: object, placeholder: str, elem_id: str, lines: int = 1) -> gr.Textbox:
    text = "" if value is None else str(value)
    return gr.Textbox(
        text, label=label, placeholder=placeholder, lines=lines, max_lines=lines**2, elem_id=elem_id
    )


def _whole_number(name: str, text: str) -> int | None:
    try:
        return int(text) if text.strip() else None
    except ValueError:
        raise DraftlightError(f"{name} must be a whole number, not {text!r}. See Settings.") from None
