"""However an answer is cut into pieces, the same calls and the same text come out."""

import json
import random

import pytest

from draftlight.api.call_reader import CallReader
from draftlight_backend.structure import Structure
from draftlight_models.text.message import Tool
from draftlight_models.text.tool_support import FORMATS, TAGGED_FORMATS
from tests.support.chat_formats import CLOCK, WEATHER
from tests.support.schemas import TEXT, matching, or_null

GEMMA, XML, JSON = TAGGED_FORMATS
OSLO = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
IN_OSLO = ("weather", {"city": "Oslo"})


def xml(**values):
    listed = "".join(f"<parameter={name}>\n{value}\n</parameter>\n" for name, value in values.items())
    return f"<tool_call>\n<function=weather>\n{listed}</function>\n</tool_call>"


def gemma(arguments):
    return f"<|tool_call>call:weather{arguments}<tool_call|>".replace("'", '<|"|>')


def read(calls, text, seed, must_call=False):
    reader, chance, parts = (
        CallReader(calls, Structure(None, (WEATHER, CLOCK), must_call)),
        random.Random(seed),
        [],
    )
    while text:
        size = chance.randint(1, 1 + seed**2)
        parts += reader.push(text[:size])
        text = text[size:]
    found = []
    for part in (parts := parts + reader.finish()):
        if not isinstance(part, str):
            found += [[part.name, ""]] if part.name else []
            found[part.number][1] += part.arguments
    return "".join(part for part in parts if isinstance(part, str)), found


@pytest.mark.parametrize(
    ("calls", "text", "content", "expected"),
    [
        (JSON, OSLO, "", [IN_OSLO]),
        (JSON, f"Let me look.\n\n{OSLO}\n{OSLO}\n", "Let me look.", [IN_OSLO] * 2),
        (JSON, OSLO.removesuffix("</tool_call>"), "", [IN_OSLO]),
        (JSON, OSLO.replace("Oslo", "</tool_call>"), "", [("weather", {"city": "</tool_call>"})]),
        (JSON, '<tool_call>[{"name": "clock"}, {"name": "clock"}]</tool_call>', "", [("clock", {})] * 2),
        (JSON, f"<tool_call>oops</tool_call>\n{OSLO}", "<tool_call>oops</tool_call>", [IN_OSLO]),
        (XML, xml(city="42", days=3), "", [("weather", {"city": "42", "days": 3})]),
        (
            XML,
            xml(city=" a\n\nb", x="True", y="[1]"),
            "",
            [("weather", {"city": " a\n\nb", "x": True, "y": [1]})],
        ),
        (XML, f"So:\n\n{xml(city='Oslo')}\n{xml()}", "So:", [IN_OSLO, ("weather", {})]),
        (GEMMA, gemma("{city:'Oslo'}") * 2, "", [IN_OSLO] * 2),
        (
            GEMMA,
            gemma("{a:'x:\"\n<tool_call|>',b:{c:[1.5,true,null]}}"),
            "",
            [("weather", {"a": 'x:"\n<tool_call|>', "b": {"c": [1.5, True, None]}})],
        ),
    ],
    ids=range(11),
)
def test_calls_come_out_of_the_text(calls, text, content, expected):
    for seed in range(12):
        found_content, found = read(calls, text, seed)
        assert (found_content, [(name, json.loads(each)) for name, each in found]) == (content, expected)


@pytest.mark.parametrize(
    ("calls", "text"),
    [
        (JSON, "  a < b <tool \n"),
        (JSON, "Hm \n" + OSLO.replace("}}", "}") + " \n"),
        (JSON, OSLO.replace("weather", "unknown")),
        (JSON, OSLO.replace('{"city": "Oslo"}', "[1]")),
        (JSON, OSLO.replace('"Oslo"', "NaN")),
        (JSON, OSLO.replace("Oslo", "\\ud800")),
        (JSON, OSLO.replace('"Oslo"', "[" * 2000 + "]" * 2000)),
        (JSON, OSLO[:40]),
        (XML, xml(city="Oslo").replace("</parameter>", "")),
        (XML, OSLO),
        (GEMMA, gemma("{city:'Oslo}")),
    ],
    ids=range(11),
)
def test_a_malformed_call_comes_back_as_the_very_text(calls, text):
    for seed in range(12):
        assert read(calls, text, seed) == (text, [])


@pytest.mark.parametrize(
    ("schema", "written", "expected"),
    [
        (or_null(TEXT | {"maxLength": 5}), "20095", "20095"),
        (or_null(matching("^[0-9]+$")), "20095", "20095"),
        (or_null(matching("^[0-9]+$")), '"20095"', "20095"),
        (or_null(matching("^[0-9]+$")), "None", None),
        ({"type": ["string", "null"], "format": "path"}, "true", "true"),
        ({"allOf": [{"$ref": "#/$defs/text"}], "x-order": 1}, '"a"', '"a"'),
        ({"enum": ["1", "2", None]}, "1", "1"),
        ({"type": ["string", "integer"]}, "1", 1),
        ({"type": ["string", "integer"]}, "1.5", "1.5"),
    ],
    ids=range(9),
)
def test_a_bare_value_has_a_type_that_its_schema_allows(schema, written, expected):
    tool = Tool("weather", "", {"properties": {"zip": schema}, "$defs": {"text": TEXT}})
    _, piece = CallReader(XML, Structure(None, (tool,))).push(xml(zip=written))
    assert json.loads(piece.arguments) == {"zip": expected}


def test_a_call_that_the_grammar_holds_streams_as_it_grows():
    nested = OSLO.replace('"Oslo"', '{"a": {"b": "}</tool_call>"}}')
    for seed in range(12):
        found = [["weather", '{"city": {"a": {"b": "}</tool_call>"}}}'], ["weather", '{"city": "Oslo"}']]
        assert read(JSON, f"{nested}\n{OSLO}", seed, must_call=True) == ("", found)
        assert read(JSON, OSLO[:58], seed, must_call=True) == ("", [["weather", '{"city": "Osl']])


FILE = 'def f(a: "b"):\n    return {"é": a}  # </param <|" \\n\n' * 40
ARGUMENTS = json.dumps({"city": FILE, "days": 3})
ENTRY = f'{{"name": "weather", "arguments": {ARGUMENTS}'
LONG_CALLS = [
    f'<|tool_call>call:weather{{city:<|"|>{FILE}<|"|>,days:3}}<tool_call|>' * 2,
    "\n".join([xml(city=FILE, days=3)] * 2),
    "\n".join([f"<tool_call>\n{ENTRY}}}\n</tool_call>"] * 2),
    FORMATS[3].head("weather") + ARGUMENTS,
    f'{{"name": "weather", "parameters": {ARGUMENTS}}}',
    f"[TOOL_CALLS]weather[CALL_ID]a1b2c3d4e[ARGS]{ARGUMENTS}" * 2,
    f"[TOOL_CALLS]weather[ARGS]{ARGUMENTS}" * 2,
    f'[TOOL_CALLS] [{ENTRY}, "id": "a1b2c3d4e"}}, {ENTRY}}}]',
    f"<|tool_call|>[{ENTRY}}}, {ENTRY}}}]",
]


@pytest.mark.parametrize(
    ("calls", "text"), list(zip(FORMATS, LONG_CALLS, strict=True)), ids=range(len(FORMATS))
)
def test_a_long_call_streams_in_every_format_though_it_was_not_required(calls, text):
    reader = CallReader(calls, Structure(None, (WEATHER, CLOCK)), is_streamed=True)
    early = [part for character in text[:1500] for part in reader.push(character)]
    assert early[0].name == "weather" and len("".join(part.arguments for part in early)) > 1300
    parts = early + [part for character in text[1500:] for part in reader.push(character)] + reader.finish()
    assert reader.num_calls == 2 - calls.starts_reply
    for number in range(reader.num_calls):
        written = "".join(part.arguments for part in parts if part.number == number)
        assert json.loads(written) == {"city": FILE, "days": 3}
