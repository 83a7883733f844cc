"""Writes a model as GGUF in 16 bits, and has llama.cpp's llama-quantize make the quantised files from it."""

import argparse
import subprocess
from pathlib import Path

from draftlight_models.hub.sources import fetch_weights, locate
from draftlight_models.progress import ignore_progress
from tests.support.checkpoints import DEFAULT_MODEL
from tests.support.gguf_files import write_gguf

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--types", nargs="+", default=["Q8_0", "Q4_K_M"])
    flags = parser.parse_args()
    source = locate(flags.model, ignore_progress)
    fetch_weights([source], ignore_progress)
    stem = flags.folder / Path(flags.model).name
    original = write_gguf(source.folder, Path(f"{stem}-F16.gguf"), "F16")
    for kind in flags.types:
        subprocess.run(["llama-quantize", original, f"{stem}-{kind}.gguf", kind], check=True)
