"""On a CPU, each frame that the browser draws is taken from the model. This says how many it may draw."""

from functools import cache
from typing import NamedTuple

from draftlight.chats.conversation import Running
from draftlight_backend.events import EngineInfo
from draftlight_backend.machine.host import automatic_threads
from draftlight_backend.serving.slot import Status

SHORTEST_FRAME_S = 0.05
LONGEST_FRAME_S = 0.3
CORE_SECONDS_FOR_A_FRAME = 0.6  # so the page takes the same share of any machine
FRAMES_FOR_FIGURES = 3  # a reply's figures and timeline cost as much to draw as its new text does

_cores = cache(automatic_threads)


class Pace(NamedTuple):
    frame_s: float = SHORTEST_FRAME_S
    figures_every: int = 1  # in frames


def pace_for(running: Running | None, status: Status) -> Pace:
    """Slows down once a reply has a speed, so that its first tokens show at once."""
    if running and running.turn.stats.decode_tok_s and isinstance(status, EngineInfo) and status.on_cpu:
        return cpu_pace(_cores())
    return Pace()


def cpu_pace(cores: int) -> Pace:
    frame_s = min(max(CORE_SECONDS_FOR_A_FRAME / cores, SHORTEST_FRAME_S), LONGEST_FRAME_S)
    return Pace(frame_s, FRAMES_FOR_FIGURES)
