import re

import pytest

from draftlight import DraftlightError, Engine, Finished
from tests.support.processes import ROOT


@pytest.mark.real
def test_the_documented_example(capsys):
    manual = (ROOT / "docs" / "python.md").read_text(encoding="utf-8")
    exec(re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1], {})
    assert re.search(r"Paris.*\n[1-9]\d* of \d+ drafts accepted", capsys.readouterr().out)


def test_abandoned_replies_mistakes_and_closing(pair):
    def tokens(messages, **options):
        events = list(engine.reply(messages, temperature=0, max_tokens=9, **options))
        assert isinstance(events[-1], Finished)
        return [token.id for event in events for token in event.tokens]

    with Engine(*pair, device="cpu") as engine:
        expected = tokens("hi", k=0)
        next(engine.reply("something else"))
        assert tokens([{"role": "user", "content": "hi"}]) == expected and engine.notices == ()
        for messages, cause in [("x" * 999, "context of 512"), ([{"role": "robot", "content": ""}], "robot")]:
            with pytest.raises(DraftlightError, match=cause):
                tokens(messages)
    with pytest.raises(DraftlightError, match="closed"):
        tokens("hi")
    with pytest.raises(DraftlightError, match=r"config\.json"):
        Engine(pair[0].parent)
