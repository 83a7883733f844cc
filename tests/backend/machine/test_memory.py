import pytest
import torch
from torch.utils._pytree import tree_leaves

from draftlight_backend.backends.interface import NetworkPlan
from draftlight_backend.backends.pytorch import network_bytes
from draftlight_backend.loading.loader import Loader
from draftlight_backend.machine.host import HostMemory
from draftlight_backend.planning.budget import (
    Budget,
    Setting,
)
from draftlight_backend.planning.hardware import Machine
from draftlight_backend.requests import LoadOptions
from draftlight_models.config.shapes import SHAPES
from draftlight_models.errors import DraftlightError
from draftlight_models.hub.choice import PairChoice
from draftlight_models.kernels import blocks
from draftlight_models.kernels.blocks import LazyMatrix
from draftlight_models.kernels.cpu import build
from draftlight_models.kernels.gpu.formats import FormatSet
from draftlight_models.kernels.gpu.tiles import TILES
from draftlight_models.kernels.pytorch import TorchKernels
from draftlight_models.progress import ignore_progress
from draftlight_models.weights.checkpoint import Checkpoint
from tests.support.backends import FLOAT32, ON_CPU, triton_on
from tests.support.checkpoints import write_checkpoint
from tests.support.drafters import KINDS
from tests.support.families import write_family
from tests.support.pretend_gpu import pretend_gpu
from tests.support.replies import load, reply


def budget(gigabytes):
    free = int(gigabytes * 1e9)
    return Budget(SHAPES["qwen3-8b"], [triton_on()], free, roomy_bytes=free)


def held_weights(runner):
    network = runner.step.network
    held = tree_leaves([network.embedding, network.layers, network.final_norm, network.head])
    return sum(tensor.nbytes for tensor in held if torch.is_tensor(tensor))


def plan_of(runner, pair, quant):
    return NetworkPlan(
        runner.step.network.spec, quant, pair.target.step.network.spec if runner is pair.draft else None
    )


def test_the_shapes_have_the_sizes_in_their_names():
    billions = {name: [round(network_bytes(s, 1) / 1e9, 1) for s in specs] for name, specs in SHAPES.items()}
    assert billions == {
        "tiny": [0, 0],
        "smollm2-1.7b": [1.7, 0.1],
        "llama-2-7b": [6.7, 1.1],
        "qwen3-4b": [4.0, 0.6],
        "qwen3-8b": [8.2, 0.6],
        "qwen3-30b-a3b": [30.5, 0.6],
        "smollm3-3b": [3.1, 0.1],
        "qwen3.5-2b": [1.9, 0.8],
        "qwen3.5-9b": [9.0, 0.8],
        "gpt-oss-20b": [20.9, 0.1],
        "gemma-3-4b": [3.9, 0.3],
        "gemma-4-e2b": [4.6, 0.3],  # half of them in its per-layer embedding
        "gemma-4-31b": [30.8, 0.3],
    }


@pytest.mark.parametrize("quant", ["none", "int8", "int4"])
def test_the_sums_equal_the_tensors_really_held(pair, monkeypatch, quant):
    pretend_gpu(monkeypatch, capture=None, built_in=FormatSet(TILES))
    loaded = load(*pair, quant=quant, dtype="bfloat16", context=200).pair
    backend = loaded.fast_paths.plan.backend
    for runner in loaded.runners:
        spec = runner.step.network.spec
        assert held_weights(runner) == backend.weight_bytes(plan_of(runner, loaded, quant))
        assert sum(t.nbytes for t in runner.step.cache.tensors()) == backend.cache_bytes(spec, 200)


@pytest.mark.parametrize(
    ("gigabytes", "quant", "context", "chosen"),
    [
        (24, "auto", None, ("none", 4096)),
        (19.5, "auto", None, ("int8", 4096)),
        (15, "auto", None, ("int8", 4096)),
        (9, "auto", None, ("int4", 4096)),
        (7.4, "auto", None, ("int4", 1024)),
        (24, "auto", 32768, ("int8", 32768)),
        (24, "int4", None, ("int4", 4096)),
    ],
)
def test_the_best_setting_that_fits_is_chosen(gigabytes, quant, context, chosen):
    assert budget(gigabytes).choose(quant, context) == chosen


def test_a_setting_that_cannot_fit_is_refused_with_one_that_does():
    with pytest.raises(DraftlightError, match=r"15.0 GB free. Try --quant int8 --context 4096"):
        budget(15).choose("none", 4096)
    with pytest.raises(DraftlightError, match="Try a smaller model"):
        budget(4).choose("auto", None)
    assert "--quant int8" in budget(24).advice(Setting("none", 4096))


def test_a_tight_gpu_loads_quantised_and_says_so(pair, monkeypatch):
    monkeypatch.setattr(
        Budget, "needed", lambda self, setting: {"none": 4e9, "int8": 2e9, "int4": 1e9}[setting.quant]
    )
    pretend_gpu(monkeypatch, free_bytes=3 * 10**9, built_in=FormatSet(TILES, ("int8", "int4")))
    info = load(*pair).info
    assert "int8" in info.path
    assert info.notices[-1] == "Running with --quant int8 --context 512, to fit the GPU's free 3.0 GB."


def test_running_out_of_memory_gives_advice_and_the_next_message_works(pair, monkeypatch):
    def out_of_memory(*arguments):
        raise torch.OutOfMemoryError("CUDA out of memory")

    pretend_gpu(monkeypatch)
    engine = load(*pair)
    before = reply(engine, "the fox", k=2, limit=9).ids
    with monkeypatch.context() as patch:
        patch.setattr(TorchKernels, "attend", out_of_memory)
        patch.setattr(TorchKernels, "new_cache", out_of_memory)
        with pytest.raises(DraftlightError, match=r"ran out of memory\. The models load again"):
            reply(engine, "a new prompt, too long for any of the graphs")
        patch.setattr("draftlight_backend.loading.probe.check_device", lambda *_: 0.0)
        with pytest.raises(DraftlightError, match=r"Memory ran out while loading .*target\. Try"):
            load(*pair)
    assert reply(engine, "the fox", k=2, limit=9).ids == before and "CUDA graphs" in engine.info.path


@pytest.mark.parametrize(("quant", "cache_quant"), [("int8", "none"), ("int4", "int8"), ("none", "int8")])
def test_the_sums_equal_what_the_cpu_holds(pair, quant, cache_quant):
    loaded = load(*pair, quant=quant, context=200, cache_quant=cache_quant).pair
    assert loaded.target.step.cache.layers[0].keys.is_floating_point() == (cache_quant == "none")
    backend = loaded.fast_paths.plan.backend
    for runner in loaded.runners:
        spec = runner.step.network.spec
        assert held_weights(runner) == backend.weight_bytes(plan_of(runner, loaded, quant))
        cache = sum(t.nbytes for t in runner.step.cache.tensors())
        assert cache == backend.cache_bytes(spec, 200)


@pytest.mark.parametrize("quant", ["none", "int8"])
@pytest.mark.parametrize("kind", ["mtp", "assistant", "dflash"])
def test_the_sum_for_a_trained_drafter_is_what_it_holds_beside_its_target(tmp_path, kind, quant):
    loaded = load(*KINDS[kind][0](tmp_path), quant=quant, context=200).pair
    network, target = loaded.drafters[-1].step.network, loaded.target.step.network
    shared = {
        each.data_ptr() for each in tree_leaves([target.embedding, target.head]) if torch.is_tensor(each)
    }
    parts = [part for name, part in vars(network).items() if name not in ("rotations", "caches")]
    held = sum(t.nbytes for t in tree_leaves(parts) if torch.is_tensor(t) and t.data_ptr() not in shared)
    assert loaded.fast_paths.plan.backend.weight_bytes(
        NetworkPlan(network.spec, quant, target.spec)
    ) == pytest.approx(held, rel=0.02)


@pytest.mark.parametrize("fault", [None, "no compiler", "odd shape"])
def test_a_check_foretells_the_precision_and_memory_that_load(pair, tmp_path, monkeypatch, fault):
    folder = write_checkpoint(tmp_path / "odd", intermediate_size=100) if fault == "odd shape" else pair[0]
    if fault == "no compiler":
        monkeypatch.setenv("DRAFTLIGHT_HOME", str(tmp_path))
        monkeypatch.setattr(build, "compilers", list)
    loader, choice = Loader(LoadOptions(device="cpu")), PairChoice(str(folder))
    fit = loader.check(choice, ignore_progress).fit
    loaded = loader.load(choice, ignore_progress).pair
    assert fit.setting == loaded.fast_paths.plan.setting == ("none" if fault else "int8", 512)
    network = loaded.target.step.network
    held = tree_leaves([network.embedding, network.layers, network.final_norm, network.head])
    held += loaded.target.step.cache.tensors()
    beside = loader.machine.budget([network.spec]).workspace(fit.setting)
    beside += loaded.fast_paths.plan.prompt_cache_bytes
    assert fit.needed - beside == sum(t.nbytes for t in held if torch.is_tensor(t))


def test_without_the_cpu_kernels_the_advice_does_not_name_them():
    tight = Budget(SHAPES["smollm2-1.7b"], [FLOAT32], int(9e9))
    with pytest.raises(DraftlightError, match="Try --quant none --context 1024"):
        tight.choose("none", 4096)


@pytest.mark.parametrize("quant", ["none", "int8"])
@pytest.mark.parametrize("name", ["qwen3.5", "gemma4-e"])
def test_the_sums_know_rings_states_and_shared_keys(tmp_path, name, quant):
    step = load(write_family(tmp_path, name), quant=quant, context=400).pair.target.step
    held = sum(tensor.nbytes for tensor in step.cache.tensors())
    assert held == ON_CPU[quant == "none"].cache_bytes(step.network.spec, 400)


def cpu_with(gigabytes, **options):
    memory = HostMemory(int(gigabytes * 1e9), int(gigabytes * 1e9))
    return Machine(LoadOptions(**options), ON_CPU, memory)


@pytest.mark.parametrize(
    ("shape", "gigabytes", "context"),
    [
        ("smollm2-1.7b", 19, 8192),  # all that the model has
        ("smollm2-1.7b", 6, 4096),
        ("smollm3-3b", 19, 32768),
        ("smollm3-3b", 11, 16384),
        ("qwen3-8b", 14, 4096),
    ],
)
def test_the_default_context_grows_into_spare_memory(shape, gigabytes, context):
    setting, needed, *_ = cpu_with(gigabytes).fit(SHAPES[shape])
    assert setting == ("int8", context) and needed < gigabytes * 1e9
    assert cpu_with(gigabytes, context=1000).fit(SHAPES[shape]).setting.context == 1000


def test_the_estimate_counts_the_prompt_cache_but_never_refuses_a_pair_for_it(monkeypatch):
    specs = SHAPES["smollm2-1.7b"]
    least = cpu_with(19, context=4096).least_fit(specs).needed
    assert cpu_with(19, context=4096).fit(specs).needed == least + 2e9
    assert cpu_with(least / 1e9 + 1e-6).fit(specs).needed == pytest.approx(least)


@pytest.mark.parametrize("quant", ["none", "int8"])
def test_a_vocabulary_table_is_never_read_whole(tmp_path, monkeypatch, quant):
    monkeypatch.setattr(blocks, "WIDENED_AT_ONCE", 64 * 100)
    folder = write_checkpoint(tmp_path, vocab_size=1000)
    whole, read_rows, sizes = Checkpoint.read, LazyMatrix.__getitem__, []

    def read(self, name, *shape):
        assert 1000 not in shape
        return whole(self, name, *shape)

    monkeypatch.setattr(Checkpoint, "read", read)
    monkeypatch.setattr(
        LazyMatrix, "__getitem__", lambda *at: sizes.append(len(rows := read_rows(*at))) or rows
    )
    load(folder, quant=quant)
    assert sum(sizes) >= 1000 and max(sizes) <= 256
