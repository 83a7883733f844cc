"""The zeros of an unfinished download are told from those that a finished file has."""

import random
import shutil

import pytest
from safetensors.torch import load_file, save_file

from draftlight_models.errors import DamagedFile
from draftlight_models.hub.sources import locate
from draftlight_models.progress import ignore_progress
from draftlight_models.readers.unwritten import Extent, refuse_unwritten
from tests.support.gguf_files import write_gguf

FORMATS = ["safetensors", "F16", "Q8_0", "Q4_0"]
ZERO_TENSORS = {"an MLP": ["1.mlp"], "a layer's outputs": ["o_proj", "down_proj"]}


def written(folder, tmp_path, kind):
    """Gives the model's name, and its file of weights."""
    if kind == "safetensors":
        copy = shutil.copytree(folder, tmp_path / "copy")
        return copy, copy / "model.safetensors"
    return (write_gguf(folder, tmp_path / "model.gguf", kind),) * 2


def open_weights(name):
    locate(str(name), ignore_progress).reader.weights()


@pytest.mark.parametrize("kind", FORMATS)
def test_a_file_whose_end_or_middle_is_still_zeros_is_refused(pair, tmp_path, kind):
    name, file = written(pair[0], tmp_path, kind)
    whole = file.read_bytes()
    chance = random.Random(0)
    starts = [0.6, *(chance.uniform(0.2, 0.75) for _ in range(20))]
    for start, end in [*((each, 1) for each in starts), (0.35, 0.7)]:
        first, last = int(start * len(whole)), int(end * len(whole))
        file.write_bytes(whole[:first] + bytes(last - first) + whole[last:])
        with pytest.raises(DamagedFile, match="is incomplete"):
            open_weights(name)


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("zeros", ["padding rows", "a narrower MLP", *ZERO_TENSORS])
def test_a_finished_file_may_have_zeros(pair, tmp_path, kind, zeros):
    folder = shutil.copytree(pair[0], tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    for name, tensor in tensors.items():
        if zeros == "padding rows" and ("embed" in name or "lm_head" in name):
            tensor[200:] = 0
        elif any(part in name for part in ZERO_TENSORS.get(zeros, ())):
            tensor.zero_()
        elif zeros == "a narrower MLP" and "mlp" in name:
            (tensor.T if "down" in name else tensor)[64:] = 0
    save_file(tensors, folder / "model.safetensors")
    open_weights(written(folder, tmp_path, kind)[0])


def test_a_huge_file_that_stops_within_its_last_tensor_is_refused_without_reading_it(tmp_path):
    file = tmp_path / "huge"
    with file.open("wb") as output:
        output.write(b"w" * 100_000)
        output.truncate(1 << 36)  # sparse
    with pytest.raises(DamagedFile):
        refuse_unwritten(file, "huge", [Extent(0, 1 << 36, (1 << 24, 2048))])
