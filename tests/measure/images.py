"""Compares SmolVLM with transformers, and its time to the first token with llama.cpp's.

`exact` needs only the model. `race SERVER FILE` takes llama-server, and a GGUF file beside its projector.
"""

import argparse
import base64
import statistics
import subprocess
import time
from pathlib import Path

import httpx
import torch
import transformers

from draftlight_backend.requests import Speculation, Steering
from tests.support.pictures import about, word_picture
from tests.support.processes import wait_for
from tests.support.replies import Reply, load

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHAPES = {"HARBOUR": (640, 480), "violin": (300, 900), "Ticket": (512, 512), "MEADOW": (1920, 400)}
SHAPES |= {"cactus": (97, 61), "WINTER": (3000, 4000)}
QUESTION = "Describe this image, and say which word is written in it."


def answer(engine, asked, k=0):
    return Reply(list(engine.reply(asked, Steering(Speculation(k)))))


def exact():
    processor = transformers.AutoProcessor.from_pretrained(MODEL)
    oracle = transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    engine = load(MODEL, quant="none", dtype="float32", cache_quant="none")
    pictures = [word_picture(word, size) for word, size in SHAPES.items()]
    for shown in [*([each] for each in pictures), [pictures[1], pictures[3]]]:
        ours = answer(engine, about(*shown, QUESTION, limit=32))
        parts = [*[{"type": "image"}] * len(shown), {"type": "text", "text": QUESTION}]
        text = processor.apply_chat_template([{"role": "user", "content": parts}], add_generation_prompt=True)
        inputs = processor(text=text, images=[each.pixels() for each in shown], return_tensors="pt")
        prompt = inputs["input_ids"][0].tolist()
        written = oracle.generate(**inputs, do_sample=False, max_new_tokens=32)[0, len(prompt) :].tolist()
        is_same = ours.ids == [token for token in written if token not in engine.end_tokens]
        print(
            f"{len(prompt)} ids, equal: {ours.prompt_ids == prompt}; text equal: {is_same}; {ours.text!r}",
            flush=True,
        )


def drafted():
    engine = load(MODEL, DRAFT)
    for word, size in SHAPES.items():
        asked = about(word_picture(word, size), QUESTION, limit=64)
        plain, fast = answer(engine, asked), answer(engine, asked, "auto")
        other = answer(engine, about(word_picture(word, size), "Which word is it?", limit=12), "auto")
        print(
            f"same text: {plain.text == fast.text}; {fast.stats.from_draft} of {fast.stats.tokens} drafted; "
            f"another question reuses {other.events[0].cached / len(other.prompt_ids):.1%}: {other.text!r}"
        )


def race(server, file):
    (projector,) = Path(file).parent.glob("*mmproj*")
    engine = load(file)
    threads = str(engine.pair.fast_paths.plan.threads)
    flags = ["-m", file, "--mmproj", str(projector), "-t", threads, "--port", "7891", "-np", "1"]
    peer = subprocess.Popen([server, *flags], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    http = httpx.Client(base_url="http://127.0.0.1:7891", trust_env=False, timeout=600)

    def is_up():
        try:
            return http.get("/health").is_success
        except httpx.TransportError:
            return False

    try:
        wait_for(is_up)
        ratios = []
        for word, size in list(SHAPES.items())[:4]:
            picture = word_picture(word, size)
            url = f"data:image/png;base64,{base64.b64encode(picture.data).decode()}"
            parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": QUESTION}]
            began = time.perf_counter()
            body = {"messages": [{"role": "user", "content": parts}], "max_tokens": 1}
            tokens = http.post("/v1/chat/completions", json=body).json()["usage"]["prompt_tokens"]
            between = time.perf_counter()
            ours = answer(engine, about(picture, QUESTION, limit=1), "auto")
            theirs_s, ours_s = between - began, time.perf_counter() - between
            ratios.append(ours_s / theirs_s)
            print(
                f"{size}: {ours_s:.1f} s for {len(ours.prompt_ids)} ids; peer {theirs_s:.1f} s for {tokens}"
            )
        print(f"median share of the peer's time: {statistics.median(ratios):.2f}")
    finally:
        peer.terminate()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("part", choices=["exact", "drafted", "race"])
    parser.add_argument("paths", nargs="*")
    flags = parser.parse_args()
    globals()[flags.part](*flags.paths)
