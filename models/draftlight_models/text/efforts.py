"""This finds the levels of reasoning effort that a chat template knows."""

import re
from collections.abc import Callable, Sequence

NO_EFFORT = "none"
EFFORTS = (NO_EFFORT, "minimal", "low", "medium", "high", "xhigh", "max")  # OpenAI's, lowest first
USUAL_EFFORTS = ("low", "medium", "high")


def find_efforts(render: Callable[[str], str]) -> tuple[str, ...]:
    """`render` gives the prompt for a level, or an empty text if the template refuses that level."""
    if "sampleeffort" in render("sampleeffort").lower():
        return USUAL_EFFORTS  # it passes any word on, as gpt-oss's does
    levels_of: dict[str, list[str]] = {}
    for level in EFFORTS:
        if prompt := render(level).lower():
            levels_of.setdefault(prompt, []).append(level)
    if len(levels_of) < 2:
        return ()
    # Levels that give the same prompt are one level. It goes by the name in that prompt, if there is one.
    known = {
        max(levels[::-1], key=lambda level: (level in re.findall(r"\w+", prompt), level in USUAL_EFFORTS))
        for prompt, levels in levels_of.items()
    }
    return tuple(level for level in EFFORTS if level in known)


def nearest_effort(wanted: str, known: Sequence[str]) -> str:
    """Of two that are as near it gives the higher. It gives no effort at all only if that is wanted."""
    levels = [level for level in reversed(known) if level != NO_EFFORT or wanted == NO_EFFORT]
    return min(levels, key=lambda level: abs(EFFORTS.index(level) - EFFORTS.index(wanted)))
