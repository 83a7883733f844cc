import re

import pytest

from draftlight import DraftlightError, Engine, Finished
from tests.support.processes import ROOT


@pytest.mark.real
def test_the_documented_example(capsys):
    manual = (ROOT / "docs" / "python.md").read_text(encoding="utf-8")
    exec(re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1], {})
    assert re.search(r"Paris.*\n[1-9]\d* of \d+ drafts accepted", capsys.readouterr().out)


def test_a_schema_a_trace_and_logprobs(pair):
    with Engine(*pair, device="cpu") as engine:
        events = engine.reply("hi", k=2, schema={"enum": ["yes", "no"]}, trace=True, logprobs=1)
        tokens = [token for event in events for token in event.tokens]
        assert "".join(token.text for token in tokens) in ('"yes"', '"no"')
        assert tokens[-1].trace.q == 1 and tokens[-1].logprobs[0].data == tokens[-1].text.encode()
        for options, cause in [
            ({"schema": {"enum": [{1}]}}, "not valid JSON"),
            ({"logprobs": 21}, "0 to 20"),
            ({"reasoning_effort": "some"}, "minimal, low"),
            ({"chat_template_kwargs": {"tools": []}}, "cannot set 'tools'"),
        ]:
            with pytest.raises(DraftlightError, match=cause):
                next(engine.reply("hi", **options))


def test_abandoned_replies_mistakes_and_closing(pair):
    def tokens(messages, **options):
        events = list(engine.reply(messages, temperature=0, max_tokens=9, **options))
        assert isinstance(events[-1], Finished)
        return [token.id for event in events for token in event.tokens]

    with Engine(*pair, device="cpu") as engine:
        expected = tokens("hi", k=0)
        next(engine.reply("something else"))
        assert tokens([{"role": "user", "content": "hi"}]) == expected and engine.notices == ()
        named = tokens([{"role": "user", "content": "hi", "name": "Al"}])
        assert named == tokens("This message is from Al.\n\nhi") != expected
        for messages, cause in [
            ("x" * 999, "context of 512"),
            ([{"role": "robot", "content": ""}], "robot"),
            ([{"role": "assistant", "content": "", "tool_calls": [{}]}], "tool_calls"),
        ]:
            with pytest.raises(DraftlightError, match=cause):
                tokens(messages)
    with pytest.raises(DraftlightError, match="closed"):
        tokens("hi")
    with pytest.raises(DraftlightError, match=r"config\.json"):
        Engine(pair[0].parent)
