"""This lays out the page's settings, says what they mean for a reply, and saves them."""

from collections.abc import Mapping
from typing import Any

import gradio as gr

from draftlight.chats.storage.keeper import Keeper
from draftlight.settings import ReplySettings
from draftlight_backend.events import EngineInfo
from draftlight_backend.requests import (
    AUTO,
    DEFAULT_THRESHOLD,
    LOSSY_RULES,
    MAX_K,
    USUAL_K,
    Sampling,
    Speculation,
)
from draftlight_models.errors import DraftlightError

Values = Mapping[str, Any]  # by the names of DEFAULTS, under which they are stored too

# name: label, hint, lowest, highest, step
SLIDERS = {
    "temperature": ("Temperature", "0 always takes the likeliest token.", 0, 2, 0.05),
    "top_k": ("Top-k", "0 keeps every token.", 0, 200, 1),
    "top_p": ("Top-p", None, 0, 1, 0.01),
    "min_p": ("Min-p", None, 0, 1, 0.01),
    "repetition_penalty": ("Repetition penalty", "1 is off.", 1, 2, 0.01),
}
DRAFTERS = [("Auto", "auto"), ("Model", "model"), ("Lookup", "lookup")]
RULES = [
    ("Exact", "default"),
    ("Coupled", "coupled"),
    ("Threshold (lossy)", "threshold"),
    ("Strict (lossy)", "strict"),
]
DEFAULTS: dict[str, Any] = {
    **{"speculation": True, "auto_k": True, "k": USUAL_K, "drafter": "auto", "rule": "default"},
    **{"threshold": DEFAULT_THRESHOLD, "highlights": True, "rejected": False, "thinking": True},
    **{name: getattr(Sampling(), name) for name in SLIDERS},
    **{"seed": "", "max_tokens": "", "stops": "", "system": ""},
}
STEERING = ("speculation", "auto_k", "k", "drafter", "rule", "threshold")


class Controls:
    """A flag overrides what was saved, until its control is next changed."""

    def __init__(self, keeper: Keeper, flags: ReplySettings, speculation: Mapping[str, Any]) -> None:
        self.components: dict[str, Any] = {}
        self._keeper = keeper
        self._flags = flags
        self._default_rule = "exact" if speculation.get("rule") == "exact" else None
        self._from_flags = _as_values(flags, speculation)
        self._chosen = _usable(keeper.store.settings()) | self._from_flags
        self._defaults_shown = {name: [DEFAULTS[name]] for name in SLIDERS}

    def lay_out_panel(self) -> None:
        with gr.Sidebar(position="right", open=False, width=320, elem_id="settings"):
            gr.HTML("<h2>Settings</h2><p>Speculation changes at once; the rest with your next message.</p>")
            self._field("system", "System prompt for this chat", "The model's own", lines=3)
            self._add("thinking", gr.Checkbox, label="Think before answering", visible=False)
            lookup = "Lookup copies from earlier in the chat. Auto uses it where it beats the draft model."
            self._add("drafter", gr.Radio, choices=DRAFTERS, label="Drafter", info=lookup)
            lossy = "The lossy rules change what the model would say. They are here to learn from."
            self._add("rule", gr.Radio, choices=RULES, label="Acceptance rule", info=lossy)
            self._slider("threshold", "Threshold", "The least q at which a guess is kept.", 0.01, 1, 0.01)
            self._add("rejected", gr.Checkbox, label="Show rejected drafts")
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

    def save(self, name: str, value: Any) -> None:
        self._chosen[name] = value
        self._keeper.save_settings({name: value})

    def saved_values(self) -> dict[Any, Any]:
        """Gives the values for a page that loads, since Gradio's initial ones date from the app's start."""
        return {self.components[name]: value for name, value in self._chosen.items() if name != "system"}

    def adapt_to(self, info: EngineInfo) -> dict[Any, Any]:
        """Shows what only the loaded model can tell. Whatever the user has set stays."""
        drafter = (
            {"info": "No draft model is loaded, so drafts come from lookup."}
            if not info.draft_model
            else {"info": self.components["drafter"].info}
        )
        updates = {
            self.components["drafter"]: gr.update(interactive=bool(info.draft_model), **drafter),
            self.components["thinking"]: gr.update(visible=info.can_switch_thinking),
        }
        for name in SLIDERS.keys() - self._chosen.keys():
            slider = self.components[name]
            default = getattr(info.sampling, name)
            lowest = min(slider.minimum, default)
            highest = max(slider.maximum, default)
            if default not in self._defaults_shown[name]:
                self._defaults_shown[name].append(default)
            updates[slider] = gr.update(value=default, minimum=lowest, maximum=highest)
        return updates

    def speculation(self, values: Values) -> Speculation:
        typed = values["k"]  # a slider's number box can be empty or out of range while it is edited
        k = min(max(round(typed), 1), MAX_K) if isinstance(typed, int | float) else USUAL_K
        rule = self._default_rule if values["rule"] == "default" else values["rule"]
        threshold = values["threshold"] if values["rule"] == "threshold" else DEFAULT_THRESHOLD
        length: Any = 0 if not values["speculation"] else AUTO if values["auto_k"] else k
        return Speculation(length, values["drafter"], rule, threshold)

    def reply_settings(self, values: Values) -> ReplySettings:
        stops = tuple(line.replace(r"\n", "\n") for line in values["stops"].split("\n") if line)
        sampling = {name: values[name] for name in SLIDERS if not self._shows_a_default(name, values[name])}
        return ReplySettings(
            sampling | {"seed": _whole_number("The seed", values["seed"])},
            system=values["system"] or None,
            max_tokens=_whole_number("The longest reply", values["max_tokens"]),
            stop=self._flags.stop if values["stops"] == self._from_flags.get("stops") else stops,
            thinking=bool(values["thinking"]),
        )

    def _shows_a_default(self, name: str, value: Any) -> bool:
        """Such a slider is left to the model that answers, which may not be the one that set it."""
        return name not in self._chosen and value in self._defaults_shown[name]

    def _add(self, name: str, kind: Any, **options: Any) -> None:
        self.components[name] = kind(value=self._chosen.get(name, DEFAULTS[name]), elem_id=name, **options)

    def _slider(
        self, name: str, label: str, hint: str | None, lowest: float, highest: float, step: float
    ) -> None:
        value = self._chosen.get(name, DEFAULTS[name])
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


def _as_values(flags: ReplySettings, speculation: Mapping[str, Any]) -> dict[str, Any]:
    values = {**flags.sampling, **speculation, "thinking": flags.thinking, "system": flags.system}
    values["stops"] = "\n".join(stop.replace("\n", r"\n") for stop in flags.stop) or None
    for name, number in {"seed": flags.sampling.get("seed"), "max_tokens": flags.max_tokens}.items():
        values[name] = None if number is None else str(number)
    if (k := values.pop("k", None)) is not None:
        values |= {"speculation": k != 0} | (
            {} if k == 0 else {"auto_k": True} if k == AUTO else {"auto_k": False, "k": k}
        )
    if values.get("rule") == "exact":
        values["rule"] = "default"
    return {name: value for name, value in values.items() if value is not None}


def _usable(stored: Values) -> dict[str, Any]:
    """A lossy rule is never a default, so it is not taken up again."""
    choices = {"drafter": dict(DRAFTERS).values(), "rule": set(dict(RULES).values()) - set(LOSSY_RULES)}

    def is_usable(name: str, value: Any) -> bool:
        kinds = [float if type(each) is int else type(each) for each in (value, DEFAULTS[name])]
        return kinds[0] is kinds[1] and value in choices.get(name, [value])

    return {name: value for name, value in stored.items() if name in DEFAULTS and is_usable(name, value)}


def _whole_number(name: str, text: str) -> int | None:
    try:
        return int(text) if text.strip() else None
    except ValueError:
        raise DraftlightError(f"{name} must be a whole number, not {text!r}. See Settings.") from None
