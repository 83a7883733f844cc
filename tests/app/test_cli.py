import codecs
import io
import json
import re

import pytest

from draftlight.cli import main
from draftlight.inputs import read_prompts
from draftlight.terminal import TokenPrinter
from draftlight_backend.events import Token
from draftlight_models.errors import DraftlightError
from tests.support.replies import load, reply


@pytest.fixture
def command(pair, capsys):
    def run(name, *words):
        status = main([name, "--model", str(pair[0]), "--draft-model", str(pair[1]), "--device=cpu", *words])
        return status, *capsys.readouterr()

    return run


def test_generate_json_is_the_decoders_reply(command, pair):
    flags = "--temperature 0.3 --top-k 9 --top-p 0.9 --min-p 0.01 --repetition-penalty 1.1 --seed 5"
    status, output, _ = command("generate", "the fox", "--json", "-k", "4", "--max-tokens=30", *flags.split())
    sampling = {
        "temperature": 0.3,
        "top_k": 9,
        "top_p": 0.9,
        "min_p": 0.01,
        "repetition_penalty": 1.1,
        "seed": 5,
    }
    expected, result = reply(load(*pair), "the fox", k=4, limit=30, **sampling), json.loads(output)
    assert (status, result["text"], result["finish_reason"]) == (0, expected.text, "length")
    assert result["tokens"] == [vars(token) for token in expected.tokens]
    assert result["prompt_token_ids"] == expected.prompt_ids
    assert result["stats"]["accepted"] == expected.origins.count("accepted") > 0
    assert result["stats"].keys() >= {"decode_tok_s", "first_token_s", "rounds", "drafted", "compiled"}


def test_a_prompt_on_standard_input_and_a_system_prompt(command, monkeypatch):
    def prompt_ids(*words):
        return json.loads(command("generate", "--json", "--max-tokens=1", *words)[1])["prompt_token_ids"]

    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("\ufeffdéjà\r\nvu\r\n".encode())))
    assert prompt_ids("-") == prompt_ids("déjà\nvu") != prompt_ids("déjà\nvu", "--system", "be brief")


def test_the_reply_goes_to_standard_output_and_the_figures_do_not(command):
    _, output, errors = command("generate", "the fox", "--max-tokens=20", "--temperature=0")
    assert output.strip() and "\x1b" not in output and "tok/s" not in output
    assert re.search(
        r"tok/s · [\d.]+× plain speed · \d+ of \d+ accepted .* tokens/pass .* to first token", errors
    )


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["hi", "-k", "17"], "k must be a whole number from 0 to 16"),
        (["hi", "--temperature", "nan"], "temperature"),
        (["hi", "--top-p", "1.5"], "top-p"),
        (["hi", "--max-tokens", "0"], "max tokens"),
        (["hi", "--stop", ""], "stop string"),
        (["hi", "--context", "8"], "context of 8"),
        (["\udcff"], "UTF-8"),
        (["  "], "empty"),
    ],
)
def test_a_mistake_gives_one_message(command, words, cause):
    status, output, errors = command("generate", *words)
    assert (status, output) == (1, "")
    assert errors.splitlines()[-1].startswith("draftlight: ") and cause in errors.splitlines()[-1]


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("no_colour", "expected"),
    [
        ("", "\x1b[32mok\\x1b\x1b[0m\x1b[33;4m]0;x\\x07\\x9b\\x0d\n\x1b[0m"),
        ("1", "ok\\x1b]0;x\\x07\\x9b\\x0d\n"),
    ],
)
def test_a_models_escapes_are_spelt_out(monkeypatch, no_colour, expected):
    monkeypatch.setenv("NO_COLOR", no_colour)
    monkeypatch.setenv("TERM", "xterm")
    screen = Terminal()
    TokenPrinter(screen).write((Token(1, "ok\x1b", "accepted"), Token(2, "]0;x\x07\x9b\r\n", "resampled")))
    assert screen.getvalue() == expected


def test_bench_compares_the_same_replies(command):
    result = json.loads(command("bench", "--json", "--max-tokens=12")[1])
    assert result["identical_replies"] == result["prompts"] == 8
    assert 0 < result["accepted"] < result["drafted"]
    assert result["speedup"] == pytest.approx(result["decode_tok_s"] / result["plain_tok_s"])


def test_prompt_files(tmp_path):
    (tmp_path / "a.txt").write_bytes(codecs.BOM_UTF16_LE + "één\r\n\r\ntwee\r\n".encode("utf-16-le"))
    (tmp_path / "a.jsonl").write_text(
        '{"turns": ["één", "later"]}\n{"turns": ["twee"]}', encoding="utf-8-sig"
    )
    assert read_prompts(tmp_path / "a.txt") == read_prompts(tmp_path / "a.jsonl") == ["één", "twee"]
    (tmp_path / "b.jsonl").write_text('{"turns": ["fine"]}\n{"prompt": "x"}')
    with pytest.raises(DraftlightError, match="Line 2"):
        read_prompts(tmp_path / "b.jsonl")
