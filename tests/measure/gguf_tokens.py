"""Compares a GGUF file's token ids with those of llama.cpp's llama-tokenize, which must be on PATH."""

import argparse
import json
import random
import subprocess
from functools import partial
from pathlib import Path

import transformers

from draftlight.commands.text_input import read_tasks
from draftlight_assets import FOLDER
from draftlight_models.hub.sources import locate
from draftlight_models.progress import ignore_progress
from draftlight_models.text.template import ChatTemplate

AWKWARD = [
    "In 1945, 86400 s made 3.14159 days; 1,000,000 - 007 = ٣٤٥ ½ x²",
    "你好,世界。日本語のテキスト、한국어 문장",
    "🦊 👩‍👩‍👧‍👦 🇳🇿 ❤️ é e\u0301 ﬁ",
    "a  b   c    d\t\te \n\n\n  f \r\n\r\n g        ",
    "def add(a, b):\n        return a  +  b  # it's DON'T we'LL\n",
    "Cửa Việt, nhiều việc; हिन्दी में; <think>a</think>",
    "<|im_start|>user\n Hi <|im_end|>\n<s> a</s>",
]


def mixed_text(pieces=4000):
    """Puts the awkward characters beside each other in every way."""
    letters = "".join(AWKWARD)
    chooser = random.Random(0)
    starts = [chooser.randrange(len(letters)) for _ in range(pieces)]
    return "".join(letters[start : start + chooser.randint(1, 6)] for start in starts)


def llama_cpp_ids(file, text):
    command = ["llama-tokenize", "--model", file, "--stdin", "--ids", "--no-escape", "--log-disable"]
    return json.loads(subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--prompts", type=Path, default=FOLDER / "prompts/bench_prompts.jsonl")
    parser.add_argument("--original", help="the model's folder or name, to compare with transformers too")
    flags = parser.parse_args()
    reader = locate(flags.file, ignore_progress).reader
    template = ChatTemplate(reader.template(), reader.tokenizer())
    texts = [*(task.prompt for task in read_tasks(flags.prompts)), *AWKWARD, mixed_text()]
    references = {"llama.cpp": partial(llama_cpp_ids, flags.file)}
    if flags.original:
        references["transformers"] = transformers.AutoTokenizer.from_pretrained(flags.original).encode
    for name, encode in references.items():
        expected = {text: encode(text) for text in texts}
        differing = [text[:60] for text, ids in expected.items() if template.raw_ids(text) != ids]
        tokens = sum(map(len, expected.values()))
        print(json.dumps({"reference": name, "texts": len(texts), "tokens": tokens, "differing": differing}))
