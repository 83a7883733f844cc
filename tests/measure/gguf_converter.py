"""Has llama.cpp's own converter and quantiser write a tiny model of each newer family, and each drafter.

For a model it prints the largest difference from transformers' logits, and for a drafter from its oracle's.
A quantised file's are compared with those of its own weights in float32.
"""

import argparse
import itertools
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from draftlight_backend.steps.interface import Pass
from tests.backend.running import test_images
from tests.support.checkpoints import edit_json, write_sentencepiece_tokenizer
from tests.support.convertible import write_convertible, write_gemma4_tokenizer
from tests.support.drafters import KINDS
from tests.support.families import MIXTURES, QWEN2, QWEN3, WINDOW, write_seeing_qwen
from tests.support.gguf_files import open_gguf
from tests.support.replies import load
from tests.support.seeing import GEMMA4_ROPE, SEERS, write_seer
from tests.support.steered_drafts import steered, worst_error

TOKENS = torch.randint(300, (2 * WINDOW,), generator=torch.Generator().manual_seed(0))
# Each is as llama.cpp expects the family's released models to be.
GEMMA4 = {"rope_parameters": GEMMA4_ROPE, "num_kv_shared_layers": 0}
MODELS = {
    "smollm3": ("smollm3", {"num_hidden_layers": 5, "no_rope_layer_interval": 4}),
    "qwen3.5": ("qwen3.5", {"linear_key_head_dim": 32}),
    "gemma3": ("gemma3", {}),
    "gemma3-27b": (
        "gemma3",
        {"num_hidden_layers": 62, "num_attention_heads": 2, "query_pre_attn_scalar": 32},
    ),
    "gemma4": ("gemma4", GEMMA4),
    "gemma4-unified": ("gemma4", GEMMA4 | {"model_type": "gemma4_unified_text"}),
    "gemma4-moe": ("gemma4-moe", GEMMA4),
    "qwen3.5-moe": ("qwen3.5-moe", {"linear_key_head_dim": 32}),
    **{name: (name, {}) for name in ("granite-moe", "qwen3-moe", "gpt-oss", "phi3", "ministral3")},
    "gemma4-e": ("gemma4-e", GEMMA4 | {"num_kv_shared_layers": 2, "num_global_key_value_heads": None}),
}
# The converter knows a BPE by a hash of its ids, and cannot know a generated one.
CONVERT = """
import json, sys
sys.path[:0] = [sys.argv[1], sys.argv[1] + "/gguf-py"]
import conversion.base, convert_hf_to_gguf
conversion.base.TextModel.get_vocab_base_pre = lambda *_: "qwen2"
for sys.argv[1:] in json.load(sys.stdin):
    convert_hf_to_gguf.main()
"""
SCORE = """
import json, sys, llama_cpp
tokens = json.load(sys.stdin)
model = llama_cpp.Llama(sys.argv[1], logits_all=True, type_k=0, type_v=0, n_threads=1, verbose=False)
model.eval(tokens)
print(json.dumps(model.scores[: len(tokens)].tolist()))
"""
TYPES = ("Q8_0", "IQ4_NL", "MXFP4_MOE")  # those whose blocks are narrow enough for a tiny model
DRAFTERS = ("mtp", "assistant", "dflash", "dflash-gemma", "dflash2", "dspark")


def write_model(folder, family, overrides):
    write_convertible(folder, family, **overrides)
    if family in ("gemma3", "phi3"):
        (folder / "tokenizer.json").unlink()
        write_sentencepiece_tokenizer(folder)
    elif family.startswith("gemma4"):
        pad_gemma4_tokenizer(folder)
    if overrides.get("model_type") == "gemma4_unified_text":
        edit_json(folder / "config.json", architectures=["Gemma4UnifiedForConditionalGeneration"])


def pad_gemma4_tokenizer(folder):
    """The converter pads nothing."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(write_gemma4_tokenizer(folder))
    rows = json.loads((folder / "config.json").read_text())["vocab_size"]
    tokenizer.add_tokens([f"<unused{row}>" for row in range(len(tokenizer), rows)])
    tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))


def run(command, given=None):
    done = subprocess.run(command, input=json.dumps(given), capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr[-3000:])
    return done.stdout


@torch.inference_mode()
def logits_of(file, quant="none"):
    return load(file, quant=quant).pair.target.step(Pass(TOKENS, 0, len(TOKENS))).logits.clone()


@torch.inference_mode()
def compare(folder, file, python):
    kind = "AutoModelForImageTextToText" if "vl" in file.name else "AutoModelForCausalLM"
    reference = getattr(transformers, kind).from_pretrained(folder)(TOKENS[None]).logits[0]
    ours = logits_of(file)
    llama_cpp = python and json.loads(run([python, "-c", SCORE, file], TOKENS.tolist()))
    return {
        "file": file.name,
        "mtp_layers": open_gguf(file).spec().mtp_layers,
        "largest_logit": float(reference.abs().max()),
        "from_transformers": float((ours - reference).abs().max()),
        "from_llama_cpp": llama_cpp and float((ours - torch.tensor(llama_cpp)).abs().max()),
    }


def compare_quantised(file, kind, quantiser):
    small = file.with_suffix(f".{kind}.gguf")
    run([quantiser, file.absolute(), small.absolute(), kind])
    exact = logits_of(small)
    errors = (logits_of(small, "int8") - exact).square().mean(1).sqrt() / exact.std()
    return {"file": small.name, "median_error_of_the_kernels": float(errors.median())}


def measure_models(scratch, source, quantiser, python):
    folders = {name: scratch / name for name in MODELS}
    for name, model in MODELS.items():
        write_model(folders[name], *model)
    for kind, text in {"qwen2_vl": QWEN2, "qwen3_vl": QWEN3}.items():
        folders[kind] = write_seeing_qwen(scratch / kind, kind, text)
    files = {}
    commands = []
    for name, folder in folders.items():
        for options in ([], ["--fuse-qkv"] + ["--fuse-gate-up-exps"] * (name == "qwen3.5-moe")):
            file = scratch / f"{name}{'-fused' * bool(options)}.gguf"
            files[file] = folder
            commands.append([str(folder), "--outtype", "f32", "--outfile", str(file), *options])
    run([sys.executable, "-c", CONVERT, source], commands)
    for file, folder in files.items():
        print(json.dumps(compare(folder, file, python)), flush=True)
    for name, kind in itertools.product(MIXTURES if quantiser else (), TYPES):
        print(json.dumps(compare_quantised(scratch / f"{name}.gguf", kind, quantiser)), flush=True)


def measure_towers(scratch, source):
    folders = {}
    commands = []
    for name in SEERS:
        (root := scratch / f"seer-{name}").mkdir()
        folder = folders[name] = write_seer(root, name)
        if name == "gemma4-unified":  # the converter wants to know of an audio part
            edit_json(folder / "config.json", audio_config={"audio_embed_dim": 64})
        for kind, file, options in (("f32", "model.gguf", []), ("f32", "mmproj.gguf", ["--mmproj"])):
            commands.append([str(folder), "--outtype", kind, "--outfile", str(root / file), *options])
        commands[-2] += ["--no-mtp"] * (name == "qwen3.5")
    run([sys.executable, "-c", CONVERT, source], commands)
    for name, folder in folders.items():
        if name == "gemma4-unified":
            edit_json(folder / "config.json", audio_config=None)
        engine = load(folder.parent / "model.gguf", quant="none", context=test_images.CONTEXT)
        print(
            json.dumps({"tower": name, "from_transformers": test_images.error_of(engine, folder, name)}),
            flush=True,
        )


def measure_drafters(scratch, source):
    pairs = {}
    commands = []
    for kind in DRAFTERS:
        (root := scratch / f"drafter-{kind}").mkdir()
        target, folder = pairs[kind] = KINDS[kind][0](root)
        options = ["--target-model-dir", str(target)] if folder else ["--mtp"]
        if kind in ("assistant", "dflash-gemma"):
            pad_gemma4_tokenizer(target)
        if kind == "assistant":
            for file in target.glob("tokenizer*"):
                shutil.copy(file, folder)
            text = json.loads((folder / "config.json").read_text())["text_config"]
            edit_json(folder / "config.json", text_config=text | {"rope_parameters": GEMMA4_ROPE})
        if kind == "dspark":  # the converter drops its head, which in released drafters is the target's
            tensors = load_file(folder / "model.safetensors")
            head = load_file(target / "model.safetensors")["lm_head.weight"]
            save_file(tensors | {"lm_head.weight": head}, root / "shared")
            (root / "shared").replace(folder / "model.safetensors")
        commands.append(
            [str(folder or target), "--outtype", "f32", "--outfile", str(root / "mtp-a.gguf"), *options]
        )
    run([sys.executable, "-c", CONVERT, source], commands)
    for kind, (target, folder) in pairs.items():
        engine = load(target, target.parent / "mtp-a.gguf", quant="none", context=200)
        error = worst_error(steered(engine, pytest.MonkeyPatch())[1], KINDS[kind][1](target, folder))
        print(json.dumps({"drafter": kind, "from_its_oracle": error}), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="llama.cpp's source tree")
    parser.add_argument("--python", help="one that has llama-cpp-python, to compare with its logits too")
    parser.add_argument("--quantiser", type=Path, help="its llama-quantize program")
    parser.add_argument("--keep", type=Path, help="a folder in which to leave the models")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        measure_towers(flags.keep or Path(temporary), flags.source)
        measure_drafters(flags.keep or Path(temporary), flags.source)
        measure_models(flags.keep or Path(temporary), flags.source, flags.quantiser, flags.python)
