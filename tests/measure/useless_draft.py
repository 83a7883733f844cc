"""Writes a draft with the size and tokenizer of SmolLM2-135M and random weights."""

import argparse
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from draftlight_models.hub.sources import fetch_weights, locate
from draftlight_models.progress import ignore_progress
from tests.support.checkpoints import SMALL

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder, source = parser.parse_args().folder, locate(SMALL, ignore_progress)
    fetch_weights([source], ignore_progress)
    shutil.copytree(source.folder, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    torch.manual_seed(0)
    real = load_file(source.folder / "model.safetensors")
    save_file(
        {name: torch.randn_like(each) * each.std() for name, each in real.items()},
        folder / "model.safetensors",
    )
