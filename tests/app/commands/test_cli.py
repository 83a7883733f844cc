import codecs
import io
import json
import re
from dataclasses import replace

import pytest
from markdown_it import MarkdownIt

from draftlight.chats.documents.files import read_file
from draftlight.cli import main
from draftlight.commands.terminal import StatusPrinter, TokenPrinter, show_reply
from draftlight.commands.text_input import read_tasks
from draftlight_backend.events import Round, Stats, Token
from draftlight_backend.measure.bench import Lane, Run
from draftlight_backend.measure.shape_bench import round_cost
from draftlight_backend.requests import Speculation, Steering
from draftlight_models.errors import DraftlightError
from tests.support.documents import FACT, QUESTION, report
from tests.support.pretend_gpu import pretend_gpu
from tests.support.replies import load, reply, request, says, scripted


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
    expected, result = (
        reply(load(*pair), "the fox", k=4, rule="coupled", limit=30, **sampling),
        json.loads(output),
    )
    assert (status, result["text"], result["finish_reason"]) == (0, expected.text, "length")
    assert result["tokens"] == [{"id": t.id, "text": t.text, "origin": t.origin} for t in expected.tokens]
    assert result["prompt_token_ids"] == expected.prompt_ids
    assert result["stats"]["accepted"] == expected.origins.count("accepted") > 0
    assert result["stats"].keys() >= {"decode_tok_s", "first_token_s", "rounds", "drafted", "compiled"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_generate_follows_a_schema_file_and_traces_its_tokens(command, tmp_path, encoding):
    schema = {"enum": [{"é": 1}, {"é": 2}]}
    wrapped = {"name": "as OpenAI wraps it", "schema": schema} if encoding == "utf-8" else schema
    (path := tmp_path / "schema.json").write_text(json.dumps(wrapped, ensure_ascii=False), encoding)
    _, output, _ = command("generate", "the fox", "--schema", str(path), "--trace", "--logprobs=2", "-k2")
    result = json.loads(output)
    assert json.loads(result["text"]) in schema["enum"]
    forced = next(token for token in result["tokens"] if token["text"] == "é")
    assert (forced["q"], len(forced["top_logprobs"])) == (1, 2) and forced["logprob"] < -1


def test_generate_gives_the_model_what_it_needs_of_each_file(monkeypatch, capsys, tmp_path):
    def with_a_note(name, data, encoding):
        return replace(read_file(name, data, encoding), notes=("A chart was left out.",) * (name == "a.txt"))

    monkeypatch.setattr("draftlight.commands.text_input.read_file", with_a_note)
    monkeypatch.setattr("draftlight.commands.Loader.load", lambda *_: scripted(says(), context=3000))
    (tmp_path / "a.txt").write_text("Zoë\r\n", encoding="utf-16", newline="")
    (tmp_path / "b.txt").write_text("\n".join(line for page in report(40) for line in page))
    flags = [f"--attach={tmp_path / name}" for name in ("a.txt", "b.txt", "a.txt")]
    assert main(["generate", QUESTION, "--json", *flags]) == 0
    output, errors = capsys.readouterr()
    result = json.loads(output)
    short, long = result["attachments"]
    assert (short["name"], short["text"], short["notes"]) == ("a.txt", "Zoë", ["A chart was left out."])
    prompt = bytes(result["prompt_token_ids"]).decode()
    assert FACT in long["text"] and long["text"] in prompt and prompt.endswith(QUESTION)
    assert "a.txt: A chart was left out." in errors and "b.txt: Passages that match" in errors
    assert main(["generate", "hi", f"--attach={tmp_path / 'absent'}"]) == 1
    assert "absent: No such file" in capsys.readouterr().err


def test_a_schema_file_that_cannot_be_used_is_named(command, tmp_path):
    path = tmp_path / "schema.json"
    for content, cause in [
        (None, "Cannot read"),
        ("{\n,}", "line 2, column 1"),
        ("[]", "object"),
        ('{"not": {}}', '"not"'),
    ]:
        if content:
            path.write_text(content)
        status, output, errors = command("generate", "the fox", "--schema", str(path))
        assert (status, output) == (1, "") and cause in errors


def test_a_prompt_on_standard_input_and_a_system_prompt(command, monkeypatch):
    def prompt_ids(*words):
        return json.loads(command("generate", "--json", "--max-tokens=1", *words)[1])["prompt_token_ids"]

    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("\ufeffdéjà\r\nvu\r\n".encode())))
    assert prompt_ids("-") == prompt_ids("déjà\nvu") != prompt_ids("déjà\nvu", "--system", "be brief")


def test_a_guessed_encoding_is_named_and_can_be_overridden(command, monkeypatch, tmp_path):
    def generate(*words):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("Привет, мир".encode("cp1251"))))
        _, output, errors = command("generate", "--json", "--max-tokens=1", *words)
        return json.loads(output)["prompt_token_ids"], "Standard input was read as Windows-1251" in errors

    assert generate("-") == (generate("Привет, мир")[0], True)
    assert generate("-", "--encoding=latin-1") == (generate("Ïðèâåò, ìèð")[0], False)
    (prompts := tmp_path / "prompts.txt").write_bytes(b"caf\xe9")
    for encoding, cause in {"utf-8": "is not in UTF-8", "klingon": "'klingon' is not an encoding"}.items():
        status, _, errors = command("bench", "--prompts", str(prompts), "--encoding", encoding)
        assert status == 1 and cause in errors


def test_the_reply_goes_to_standard_output_and_the_figures_do_not(command):
    _, output, errors = command("generate", "the fox", "--max-tokens=20", "--temperature=0")
    assert output.strip() and "\x1b" not in output and "tok/s" not in output
    assert re.search(
        r"tok/s · [\d.]+× plain speed .* from the draft .* accepted .* tokens/pass .* to first token",
        errors,
    )


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["hi", "-k", "17"], "k must be auto or a whole number from 0 to 16"),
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
    result = json.loads(command("bench", "--json", "-k3", "--max-tokens=12")[1])
    assert result["identical_replies"] == result["prompts"] == 10
    assert 0 < result["accepted"] < result["drafted"]
    assert result["speedup"] == pytest.approx(result["decode_tok_s"] / result["plain_tok_s"])
    assert [lane["k"] for lane in result["lanes"]] == [0, 3] and len(result["acceptance_by_position"]) == 3
    read_gb_s = result["weights_gb"] * result["plain_tok_s"]
    assert result["bandwidth_share"] == pytest.approx(read_gb_s / result["bandwidth_gb_s"])


def test_bench_sweeps_k_by_task_and_plots_it(command, tmp_path):
    (tmp_path / "p.jsonl").write_text(
        '{"turns": ["a"], "category": "$x^$"}\n{"turns": ["b"], "category": "qa"}'
    )
    flags = ["--prompts", str(tmp_path / "p.jsonl"), "--plot", str(tmp_path / "p.svg"), "--temperature=0.8"]
    status, output, _ = command("bench", "--max-tokens=12", *flags)
    assert status == 0 and "coupled rule" in output and output.count("2 of 2\n") == 7
    assert re.search(r"k = 8 +auto\n\$x\^\$( +[\d.]+x){7}\nqa ", output)
    assert "Acceptance by position, k = 8" in (tmp_path / "p.svg").read_text()


@pytest.mark.parametrize(
    ("flag", "cause"),
    [("--plot=a.bmp", "must end in"), ("--plot=no/such.png", "no folder"), ("--lengths=0", "from 1 to 16")],
)
def test_bench_refuses_a_mistake_before_it_loads(command, flag, cause):
    status, _, errors = command("bench", flag)
    assert status == 1 and cause in errors and "Loading" not in errors


def test_acceptance_by_position_counts_only_what_the_verifier_got_to():
    rounds = [Round((), drafted, Stats(), kept) for kept, drafted in [(0, 0), (0, 3), (1, 3), (2, 2), (3, 3)]]
    assert Lane(None, [Run(rounds=rounds)]).acceptance_by_position() == [(3, 4), (2, 3), (1, 1)]


def test_prompt_files(tmp_path):
    (tmp_path / "a.txt").write_bytes(codecs.BOM_UTF16_LE + "één\r\n\r\ntwee\r\n".encode("utf-16-le"))
    (tmp_path / "a.jsonl").write_text(
        '{"turns": ["één", "later"], "category": "maths"}\n{"turns": ["twee"]}', encoding="utf-8-sig"
    )
    assert read_tasks(tmp_path / "a.txt") == [("één", "all"), ("twee", "all")]
    assert read_tasks(tmp_path / "a.jsonl") == [("één", "maths"), ("twee", "other")]
    (tmp_path / "b.jsonl").write_text('{"turns": ["fine"]}\n{"prompt": "x"}')
    with pytest.raises(DraftlightError, match="Line 2"):
        read_tasks(tmp_path / "b.jsonl")


def test_bench_on_random_weights_projects_from_what_it_measured(capsys):
    assert main(["bench", "--random-weights", "tiny", "--device=cpu", "--context=600", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert list(report["verify_ms"]) == ["1", "2", "3", "4", "5", "9", "17"]
    speed = report["plain_tok_s"]
    assert report["bandwidth_share"] == pytest.approx(report["weights_gb"] * speed / report["bandwidth_gb_s"])
    second = report["rounds"][1]
    assert second["projected_speedup"]["0.7"] == pytest.approx((1 + 0.7 + 0.49) * 1000 / second["ms"] / speed)


def test_break_even_acceptance():
    assert [round_cost(1, ms, 10).break_even_acceptance for ms in (9, 15, 21)] == [0, 0.5, None]


def test_bench_on_a_gpu_compares_the_ways_of_running(capsys, monkeypatch):
    pretend_gpu(monkeypatch, capture=lambda work: work)
    assert main(["bench", "--random-weights", "tiny", "--context=600"]) == 0
    output = capsys.readouterr().out
    assert re.search(r"eager [\d.]+ ms, graphs [\d.]+ ms", output)
    assert "because Triton's are off" in output and "projections" in output
    tables = MarkdownIt().enable("table").render(output).split("<table>")[1:]
    first_columns = [re.findall(r"<tr>\s*<t[hd]>(.*?)<", table) for table in tables]
    assert "Peak memory" in first_columns[0]
    assert first_columns[1] == ["Context", "128", "600"]
    assert first_columns[3] == ["Prompt", "32", "33", "512", "600"]


def test_doctor_says_what_runs_and_why(command, monkeypatch, pair):
    def no_capture(work):
        raise RuntimeError(f"no capture in {pair[0].parent}")

    pretend_gpu(monkeypatch, capture=no_capture)
    monkeypatch.setattr("pathlib.Path.home", lambda: pair[0].parent)
    monkeypatch.setattr("draftlight_backend.measure.doctor.unused_card", lambda: "An NVIDIA card sits idle.")
    status, output, _ = command("doctor")
    assert status == 0 and str(pair[0].parent) not in output
    for line in (
        "running +Pretend GPU, float32, PyTorch kernels",
        "reason +The GPU runs PyTorch's kernels.* because Triton's are off",
        "graphs +failed: no capture in ~",
        "note +An NVIDIA card",
    ):
        assert re.search(line, output)
    facts = json.loads(command("doctor", "--json")[1])
    results = {check["path"]: check["result"] for check in facts["checks"]}
    assert (results["device"], results["Triton kernels"], results["graphs"]) == ("passed", "off", "failed")


def test_doctor_needs_no_download_and_still_reports_when_loading_fails(capsys, monkeypatch):
    monkeypatch.setattr("draftlight_backend.measure.doctor.is_on_disk", lambda pair: False)
    assert main(["doctor", "--device=cpu"]) == 0
    assert re.search(r"random weights.*CPU kernels +passed", capsys.readouterr().out, re.DOTALL)
    assert main(["doctor", "--device=cuda:63"]) == 1
    assert re.search(r"torch +2\..*error +There is no device cuda:63", capsys.readouterr().out, re.DOTALL)


def test_reasoning_goes_to_standard_error_in_a_terminal():
    engine, answer, status = scripted(says("<think>hm</think>Yes")), io.StringIO(), io.StringIO()
    shown = show_reply(
        engine.reply(request(), Steering(Speculation(0))), StatusPrinter(status), TokenPrinter(answer)
    )
    assert (answer.getvalue(), shown.text()) == ("Yes\n", "Yes") and status.getvalue().startswith("hm\n")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("[" * 100_000, "nested too deeply"),
        ("9" * 9999, "too many digits"),
        ('{"turns": ["a"], "category": [[]]}', "not a text"),
    ],
    ids=["deep", "long number", "category"],
)
def test_a_prompt_line_that_cannot_be_read_is_named(command, tmp_path, line, cause):
    (tmp_path / "p.jsonl").write_text(line)
    status, _, errors = command("bench", "--prompts", str(tmp_path / "p.jsonl"))
    assert status == 1 and re.fullmatch(f"draftlight: Line 1 of .*{cause}.\n", errors)


@pytest.mark.parametrize(
    "words", [["--\x1b]0;x\x07"], ["chat", "\x1b]0;x\x07"], ["models", "list", "-\x1b]0;x\x07"]]
)
def test_escapes_in_a_bad_flag_are_spelt_out(capsys, words):
    with pytest.raises(SystemExit):
        main(words)
    errors = capsys.readouterr().err
    assert "\x1b" not in errors and "\\x1b]0;x\\x07" in errors
