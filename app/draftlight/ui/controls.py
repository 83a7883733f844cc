"""This writes the controls of the settings. scripts/settings.js connects them to their owner."""

from draftlight_backend.requests import DRAFTERS

from .fields import USUAL

RULES = {USUAL: "Exact", "coupled": "Coupled", "threshold": "Threshold (lossy)", "strict": "Strict (lossy)"}
RESET = '<button type="button" data-reset aria-label="Reset {}" title="Back to the default">↺</button>'


def controls() -> dict[str, str]:
    """Gives each group by the comment that stands in its place in html/settings.html."""
    drafters = {name: "MTP" if name == "mtp" else name.capitalize() for name in DRAFTERS}
    groups = {
        "temperature": [
            _slider("temperature", "Temperature", 0, 2, 0.05, "0 always takes the likeliest token.")
        ],
        "reply": [
            _switch("thinking", "Think before answering"),
            _setting("effort", "<label>Reasoning effort <select></select></label>"),
            _setting("max_tokens", '<label>Longest reply, in tokens <input placeholder="No limit"></label>'),
            _switch("highlights", "Highlights"),
            _switch("rejected", "Show rejected drafts"),
            _switch("unsure", "Shade tokens by how unsure the model was"),
            _slider("top_k", "Top-k", 0, 200, 1, "0 keeps every token."),
            _slider("top_p", "Top-p", 0, 1, 0.01),
            _slider("min_p", "Min-p", 0, 1, 0.01),
            _slider("repetition_penalty", "Repetition penalty", 1, 2, 0.01, "1 is off."),
            _setting("seed", '<label>Seed <input placeholder="Random"></label>'),
            _setting(
                "stops",
                "<label>Stop strings <textarea></textarea></label>",
                r"One a line; \n is a line break.",
            ),
        ],
        "advanced": [
            _choice("drafter", "Drafter", drafters, "Lookup copies from earlier in the chat."),
            _switch("tree", "Tree", "Auto may try several guesses for one place. A fixed k never does."),
            _switch("history", "History", "Auto may copy from earlier replies. Wrong guesses stay hidden."),
            _choice("rule", "Acceptance rule", RULES, "The lossy rules change what the model would say."),
            _slider("threshold", "Threshold", 0.01, 1, 0.01, "The least q at which a guess is kept."),
        ],
    }
    return {name: "".join(group) for name, group in groups.items()}


def _setting(name: str, html: str, hint: str = "") -> str:
    return f'<div id="{name}" class="dl-setting">{html}{hint and f"<p>{hint}</p>"}</div>'


def _switch(name: str, label: str, hint: str = "") -> str:
    return _setting(name, f'<label><input type="checkbox" role="switch"> {label}</label>', hint)


def _choice(name: str, legend: str, labels: dict[str, str], hint: str) -> str:
    radios = "".join(
        f'<label><input type="radio" name="{name}" value="{value}"> {label}</label>'
        for value, label in labels.items()
    )
    return _setting(name, f"<fieldset><legend>{legend}</legend>{radios}</fieldset>", hint)


def _slider(name: str, label: str, lowest: float, highest: float, step: float, hint: str = "") -> str:
    bounds = f'min="{lowest}" max="{highest}" step="{step}"'
    number = f'<label>{label} <input type="number" {bounds}></label>{RESET.format(label.lower())}'
    return _setting(name, f'{number}<input type="range" {bounds} aria-label="{label} slider">', hint)
