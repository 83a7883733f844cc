"""On a CPU the page draws less often, and still ends up with everything."""

import json
from contextlib import closing
from dataclasses import replace

import pytest

from draftlight.chats.conversation import Running
from draftlight.ui.routes import pacing
from draftlight_backend.events import Stats
from draftlight_backend.requests import Speculation, Steering
from tests.support.chatterbox import Counter
from tests.support.markup import WatchedReply, tokens_of


@pytest.fixture
def watched():
    with closing(WatchedReply()) as watched:
        watched.tabs.worker.slot.status = replace(Counter.info, on_cpu=True)
        watched.turn.prompt_tokens = 1
        watched.conversation.running = Running(watched.turn, Steering(Speculation()), [], Stats(), 0)
        watched.update()
        yield watched


def drawn_after_a_round(watched):
    watched.add(tokens_of(["a "] * 4))
    watched.turn.stats = Stats(len(watched.turn.tokens), 30.0 + len(watched.turn.rounds))
    patch = json.loads(watched.update())
    return {*patch.pop("turns")[watched.turn.id], *patch}


def test_text_comes_with_every_frame_and_the_figures_with_every_third(watched):
    assert "footer" in drawn_after_a_round(watched)  # which said that the turn waits
    everything = {"reply", "timeline", "footer", "scale", "context"}
    frames = [drawn_after_a_round(watched) for _ in range(5)]
    assert frames == [{"reply"}, everything, {"reply"}, {"reply"}, everything]


def test_figures_that_were_held_back_come_when_the_reply_stalls_or_ends(watched):
    drawn_after_a_round(watched)
    assert drawn_after_a_round(watched) == {"reply"}
    assert "32.0" in watched.update()
    assert drawn_after_a_round(watched) == {"reply"}
    watched.turn.ending = "stop"
    assert "33.0" in watched.update()


def test_on_a_gpu_every_frame_has_the_figures(watched):
    watched.tabs.worker.slot.status = Counter.info
    assert all("footer" in drawn_after_a_round(watched) for _ in range(4))


@pytest.mark.parametrize(("cores", "frame_s"), [(1, 0.3), (2, 0.3), (8, 0.075), (16, 0.05)])
def test_more_cores_allow_more_frames(cores, frame_s):
    assert pacing.cpu_pace(cores).frame_s == pytest.approx(frame_s)
