"""What editors send: a prediction of the reply, and the text after the cursor."""

import openai
import pytest
import tokenizers

from tests.support.chat_formats import Puppet, write_family_text
from tests.support.serving import serving_puppet

TEXT = "def area(width, height):\n    return width * height\n"
FIM = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|fim_pad|>")


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    with serving_puppet(Puppet(write_family_text(tmp_path_factory.mktemp("model"), "qwen3"))) as app:
        app.client = openai.OpenAI(base_url=f"{app.address}/v1", api_key="none", max_retries=0)
        yield app


def test_a_prediction_saves_passes_and_changes_no_text(app):
    def ask(**options):
        app.puppet.says(TEXT)
        result = app.client.chat.completions.create(
            model="default",
            messages=[{"role": "user", "content": "?"}],
            temperature=0,
            extra_body={"speculation": {"k": 16, "drafter": "lookup"}},
            **options,
        )
        assert result.choices[0].message.content == TEXT
        return result.speculation["rounds"]

    right, wrong = ({"type": "content", "content": text} for text in (TEXT, "nothing like it " * 100_000))
    assert 3 * ask(prediction=right) < min(ask(), ask(prediction=wrong))


def test_a_suffix_is_refused_by_a_model_without_the_tokens(app):
    with pytest.raises(openai.BadRequestError, match="no tokens for filling in the middle") as refusal:
        app.client.completions.create(model="default", prompt="a", suffix="b")
    assert refusal.value.param == "suffix"


@pytest.mark.parametrize("are_special", [True, False])
def test_the_middle_is_filled_in_up_to_the_files_end(tmp_path, are_special):
    folder = write_family_text(tmp_path, "qwen3")
    library = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    (library.add_special_tokens if are_special else library.add_tokens)(list(FIM))
    library.save(str(folder / "tokenizer.json"))
    with serving_puppet(Puppet(folder)) as app:
        app.puppet.says("x + 1<|fim_pad|>more")
        client = openai.OpenAI(base_url=f"{app.address}/v1", api_key="none", max_retries=0)
        (choice,) = client.completions.create(
            model="default", prompt="a<|im_end|>", suffix="b", temperature=0
        ).choices
        assert (choice.text, choice.finish_reason) == ("x + 1", "stop")
        assert app.puppet.prompt_text() == "<|fim_prefix|>a<|im_end|><|fim_suffix|>b<|fim_middle|>"
        assert app.puppet.prompt[0] == library.token_to_id(FIM[0])
        assert library.token_to_id("<|im_end|>") not in app.puppet.prompt
