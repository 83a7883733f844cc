"""Has llama.cpp's own converter write a tiny model of each newer family, and compares logits from the files.

It prints the largest difference from transformers' logits, and from llama.cpp's on the same file.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers

from draftlight_backend.steps.interface import Pass
from tests.support.checkpoints import edit_json, write_sentencepiece_tokenizer
from tests.support.convertible import write_convertible, write_gemma4_tokenizer
from tests.support.families import WINDOW
from tests.support.gguf_files import open_gguf
from tests.support.replies import load

# Each is as llama.cpp expects the family's released models to be.
GEMMA4_ROPE = {
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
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


def write_model(folder, family, overrides):
    write_convertible(folder, family, **overrides)
    if family == "gemma3":
        (folder / "tokenizer.json").unlink()
        write_sentencepiece_tokenizer(folder)
    elif family.startswith("gemma4"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(write_gemma4_tokenizer(folder))
        rows = json.loads((folder / "config.json").read_text())["vocab_size"]
        tokenizer.add_tokens([f"<unused{row}>" for row in range(len(tokenizer), rows)])  # it pads nothing
        tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))
    if overrides.get("model_type") == "gemma4_unified_text":
        edit_json(folder / "config.json", architectures=["Gemma4UnifiedForConditionalGeneration"])


def run(command, given):
    done = subprocess.run(command, input=json.dumps(given), capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr[-3000:])
    return done.stdout


@torch.inference_mode()
def compare(folder, file, python):
    tokens = torch.randint(300, (2 * WINDOW,), generator=torch.Generator().manual_seed(0))
    ours = load(file, quant="none").pair.target.step(Pass(tokens, 0, len(tokens))).logits
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder)(tokens[None]).logits[0]
    llama_cpp = torch.tensor(json.loads(run([python, "-c", SCORE, file], tokens.tolist())))
    return {
        "file": file.name,
        "mtp_layers": open_gguf(file).spec().mtp_layers,
        "largest_logit": float(reference.abs().max()),
        "from_transformers": float((ours - reference).abs().max()),
        "from_llama_cpp": float((ours - llama_cpp).abs().max()),
    }


def measure(scratch, source, python):
    files = {}
    commands = []
    for name, model in MODELS.items():
        folder = scratch / name
        write_model(folder, *model)
        for options in ([], ["--fuse-qkv"]):
            file = scratch / f"{name}{''.join(options)}.gguf"
            files[file] = folder
            commands.append([str(folder), "--outtype", "f32", "--outfile", str(file), *options])
    run([sys.executable, "-c", CONVERT, source], commands)
    for file, folder in files.items():
        print(json.dumps(compare(folder, file, python)), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="llama.cpp's source tree")
    parser.add_argument("--python", default=sys.executable, help="one that has llama-cpp-python")
    parser.add_argument("--keep", type=Path, help="a folder in which to leave the models")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        measure(flags.keep or Path(temporary), flags.source, flags.python)
