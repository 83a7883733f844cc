"""Which pair runs when none is named, and whether one fits."""

import errno
import json
from dataclasses import replace

import pytest
import torch

from draftlight_backend.backends.gpu import GpuBackend, TritonBackend
from draftlight_backend.backends.interface import AS_STORED, NetworkPlan
from draftlight_backend.loading import default_pair, probe
from draftlight_backend.loading.default_pair import best_pair, with_default_pair
from draftlight_backend.loading.loader import Loader
from draftlight_backend.machine.device import APPLE_BUILT_IN, NVIDIA_BUILT_IN, PLAIN_PYTORCH, Device
from draftlight_backend.machine.findings import Findings
from draftlight_backend.machine.host import HostMemory, within_control_groups
from draftlight_backend.planning.budget import Budget
from draftlight_backend.planning.hardware import Machine
from draftlight_backend.requests import LoadOptions
from draftlight_models.config.drafters import mismatch
from draftlight_models.config.spec import read_spec
from draftlight_models.config.tensors import all_stacks, vocabulary_tables
from draftlight_models.errors import DraftlightError
from draftlight_models.hub import inventory
from draftlight_models.hub.catalog import MODELS, PAIRS, drafts_known_for
from draftlight_models.hub.choice import PairChoice, choice_file, save_choice
from draftlight_models.hub.sources import fetch_weights, locate
from draftlight_models.progress import ignore_progress
from tests.support.backends import ON_CPU, triton_on
from tests.support.checkpoints import DEFAULT_MODEL, MEDIUM, SMALL
from tests.support.library import hub  # noqa: F401
from tests.support.replies import load

# ruff: noqa: F811 - `hub` is a fixture

GB = 10**9


@pytest.fixture
def roomy(hub, monkeypatch):
    monkeypatch.setattr(default_pair, "free_disk_bytes", lambda: 1000 * GB)
    monkeypatch.setattr(probe, "host_memory", lambda: HostMemory(16 * GB, 16 * GB))


def best_on_gpu(gibibytes, kernels=None, shares_memory=False, bytes_per_s=None, **options):
    """The driver keeps a little of a card's memory, and the desktop and the browser take 1 GB."""
    total = int(gibibytes * 0.97 * 2**30)
    card = Device(torch.device("cpu"), "card", True, torch.bfloat16, total - GB, total)
    card = replace(card, shares_memory=shares_memory)
    memory = HostMemory(64 * GB, 64 * GB)
    backend = TritonBackend(card, card.dtype) if kernels is None else GpuBackend(card, card.dtype, kernels)
    computer = Machine(LoadOptions(**options), [backend], memory, gpu_bytes_per_s=bytes_per_s)
    pair = best_pair(computer)
    setting, needed, *_ = computer.fit(pair.specs)
    assert needed <= card.free_bytes
    assert default_pair.bytes_to_download(pair) <= 20 * GB
    return pair.target.name, *setting


@pytest.mark.parametrize(
    ("gibibytes", "name", "quant", "context"),
    [
        (4, DEFAULT_MODEL, "int4", 4096),
        (8, "Qwen/Qwen3-4B-GGUF:Q4_K_M", AS_STORED, 8192),
        (12, "Qwen/Qwen3-8B-GGUF:Q4_K_M", AS_STORED, 8192),
        (16, "Qwen/Qwen3-8B-GGUF:Q4_K_M", AS_STORED, 16384),
        (24, "Qwen/Qwen3-8B-GGUF:Q8_0", AS_STORED, 32768),
        (80, "Qwen/Qwen3-8B", "none", 32768),
    ],
)
def test_each_card_gets_a_pair_that_fits_and_is_a_small_download(roomy, gibibytes, name, quant, context):
    assert best_on_gpu(gibibytes) == (name, quant, context)


@pytest.mark.parametrize("gibibytes", [6, 8, 12, 16, 24, 48])
@pytest.mark.parametrize(
    ("kernels", "shares_memory", "fast"),
    [
        (PLAIN_PYTORCH, False, {"none"}),
        (NVIDIA_BUILT_IN, False, {"none", "int4"}),
        (APPLE_BUILT_IN, True, {"int8"}),
    ],
)
def test_without_triton_only_a_precision_with_a_kernel_is_chosen(
    roomy, gibibytes, kernels, shares_memory, fast
):
    _, quant, context = best_on_gpu(gibibytes, kernels, shares_memory)
    assert quant in fast and context <= 8192


def test_a_slow_gpu_with_much_memory_gets_a_model_that_keeps_up_with_reading(roomy):
    speeds = [300e9, 60e9, 30e9]
    names = [best_on_gpu(24, APPLE_BUILT_IN, True, bytes_per_s)[0] for bytes_per_s in speeds]
    assert names == ["Qwen/Qwen3-8B", "Qwen/Qwen3-4B", DEFAULT_MODEL]


def test_flags_the_disk_and_earlier_downloads_bear_on_the_choice(roomy, monkeypatch):
    assert best_on_gpu(24, quant="none", context=8192) == ("Qwen/Qwen3-4B", "none", 8192)
    monkeypatch.setattr(default_pair, "free_disk_bytes", lambda: 15 * GB)
    assert best_on_gpu(80)[0] == "Qwen/Qwen3-4B"
    assert best_on_gpu(24)[0] == "Qwen/Qwen3-8B-GGUF:Q8_0"
    monkeypatch.setattr(default_pair, "bytes_to_download", lambda pair: int("GGUF" in pair.target.name))
    assert best_on_gpu(12)[0] == "Qwen/Qwen3-8B"
    monkeypatch.setattr(default_pair, "bytes_to_download", lambda pair: int("32B" not in pair.target.name))
    assert best_on_gpu(80)[0] == "Qwen/Qwen3-32B"


@pytest.mark.parametrize(
    ("total", "free", "name"), [(256, 256, DEFAULT_MODEL), (4, 4, MEDIUM), (16, 2, MEDIUM)]
)
def test_a_cpu_gets_smollm2(roomy, total, free, name):
    assert best_pair(Machine(LoadOptions(), ON_CPU, HostMemory(total * GB, free * GB))).target.name == name


# These files also hold towers for images and sound, so the language model's published count is compared.
TEXT_WEIGHTS = {
    "Qwen/Qwen3.8-27B": 26.90e9,
    "Qwen/Qwen3.5-9B": 8_953_803_264,
    "Qwen/Qwen3.5-4B": 4_205_751_296,
    "Qwen/Qwen3.5-2B": 1.88e9,
    "Qwen/Qwen3.5-35B-A3B": 34.66e9,
    "google/gemma-4-26B-A4B-it": 25.2e9,
    "openai/gpt-oss-20b": 20.91e9,  # its files are part MXFP4 and part bfloat16
    "google/gemma-4-31B-it": 30_697_345_340,
    "google/gemma-4-12B-it": 11.95e9,
    "google/gemma-4-E4B-it": 7.5e9,
    "google/gemma-4-E2B-it": 4_647_449_891,
}


def test_the_catalogues_sizes_follow_from_its_shapes():
    for model in MODELS.values():
        spec = replace(model.spec, tied_head=False) if model.name.endswith("0.6B") else model.spec
        spec = replace(spec, storage=None) if model.name in TEXT_WEIGHTS else spec
        size = (ON_CPU[0] if spec.storage else triton_on()).weight_bytes(
            NetworkPlan(spec, AS_STORED if spec.storage else "none")
        )
        tokenizer = 32e6 * model.name.endswith("assistant")
        expected = 2 * TEXT_WEIGHTS.get(model.name, 0) or model.download_bytes - tokenizer
        # The kernels' Q4_K takes 3% more than the file's.
        assert expected == pytest.approx(size, rel=0.03 if spec.storage or tokenizer else 0.01), model.name


def test_each_trained_drafter_in_the_catalogue_suits_its_target_and_no_other():
    targets = [pair.target for pair in PAIRS if not pair.target.stands_for]
    for drafter in (model for model in MODELS.values() if model.made_for):
        suited = [target.name for target in targets if not mismatch(drafter.spec, target.spec)]
        assert suited == [drafter.made_for]
    assert drafts_known_for("Qwen/Qwen3-8B-GGUF:Q8_0") == [
        "Qwen/Qwen3-0.6B-GGUF:Q8_0",
        "z-lab/Qwen3-8B-DFlash-b16",
    ]


@pytest.mark.real
@pytest.mark.parametrize("name", [SMALL, MEDIUM])
def test_the_catalogues_shapes_are_the_real_ones(name):
    def sizes(spec):
        return all_stacks(spec), vocabulary_tables(spec), spec.max_context, spec.mixers[0].head_dim

    assert sizes(read_spec(locate(name, ignore_progress).folder)) == sizes(MODELS[name].spec)


def chosen(**options):
    findings = Findings()
    options = LoadOptions(device="cpu", **options)
    options = with_default_pair(options, probe.probe_machine(options), findings)
    return options.model, options.load_draft and options.draft_model, findings.notices


def test_the_last_choice_holds_until_a_flag_overrides_it_or_it_is_gone(roomy, pair):
    target, draft = map(str, pair)
    save_choice(PairChoice(target, draft))
    assert json.loads(choice_file().read_text()) == {"version": 1, "model": target, "draft": draft}
    assert chosen() == (target, draft, [])
    assert chosen(model="a/b") == ("a/b", None, []) and chosen(load_draft=False) == (target, False, [])
    save_choice(PairChoice(target))
    assert chosen() == (target, False, []) and chosen(draft_model="a/b") == (target, "a/b", [])
    save_choice(PairChoice(target, "test/draft"))
    model, draft, (notice,) = chosen()
    assert (model, draft) == (target, False) and "test/draft is not on disk" in notice
    save_choice(PairChoice("test/tiny"))
    with pytest.raises(DraftlightError, match="no longer on disk: test/tiny"):
        chosen()


def put_on_disk(hub, pair, *names):
    hub.models |= dict.fromkeys(names, pair[0])
    fetch_weights([locate(name, ignore_progress) for name in names], ignore_progress)


def test_only_a_first_run_downloads_the_default_pair(roomy, hub, pair):
    hub.models |= {DEFAULT_MODEL: pair[0], SMALL: pair[1]}
    assert Loader(LoadOptions(device="cpu")).load(None, ignore_progress).names == [DEFAULT_MODEL, SMALL]
    assert chosen() == (DEFAULT_MODEL, SMALL, [])
    inventory.remove(DEFAULT_MODEL)
    with pytest.raises(DraftlightError, match=f"{DEFAULT_MODEL}, is not on disk"):
        chosen()
    put_on_disk(hub, pair, MEDIUM)
    model, draft, (notice,) = chosen()
    assert (model, draft) == (MEDIUM, SMALL) and "suits this machine better" in notice


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("{", "not valid JSON"),
        ('{"version": 1, "model": 3}', "damaged"),
        ('{"version": 1, "settings": {"context": "long"}}', "damaged"),
        ('{"version": 1, "paused": 3}', "damaged"),
        ('{"version": 2}', "newer"),
    ],
)
def test_an_unreadable_choice_is_reported_and_kept(roomy, hub, pair, content, cause):
    choice_file().write_text(content)
    with pytest.raises(DraftlightError, match=cause):
        chosen()
    put_on_disk(hub, pair, DEFAULT_MODEL, SMALL)
    model, _, (notice,) = chosen()
    with pytest.raises(DraftlightError, match=cause):
        save_choice(PairChoice("a/b"))
    assert model == DEFAULT_MODEL and cause in notice and choice_file().read_text() == content


def test_too_little_main_memory_is_refused_before_the_download(hub, monkeypatch):
    monkeypatch.setattr(probe, "host_memory", lambda: HostMemory(GB, GB // 10))
    with pytest.raises(DraftlightError, match=r"0\.1 GB of memory free\. Try a smaller model"):
        load("test/tiny")
    assert hub.weight_requests == []


@pytest.mark.parametrize(("free", "advice"), [(4, "int8 --context 4096"), (2.6, "int4 --context 4096")])
def test_the_refusal_names_a_setting_that_fits(free, advice):
    budget = Budget([MODELS[DEFAULT_MODEL].spec, MODELS[SMALL].spec], ON_CPU, int(free * GB))
    with pytest.raises(DraftlightError, match=f"Try --quant {advice}"):
        budget.choose("none", 4096)
    assert budget.choose(advice[:4], 4096) == (advice[:4], 4096)


def test_memory_that_runs_out_all_the_same_gives_advice(pair, monkeypatch):
    def refuse(*arguments, **options):
        raise OSError(errno.ENOMEM, "Cannot allocate memory")

    monkeypatch.setattr("draftlight_backend.loading.networks.Step", refuse)
    with pytest.raises(DraftlightError, match=r"Memory ran out while loading .*target\. Try"):
        load(*pair)
    monkeypatch.setattr("draftlight_backend.loading.networks.Step", lambda *_: torch.empty(1 << 60))
    with pytest.raises(DraftlightError, match=r"Memory ran out while loading .*target\. Try"):
        load(*pair, quant="none")


def test_a_containers_limit_counts(tmp_path):
    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    whole = HostMemory(9000, 6000)
    write("proc/self/cgroup", "0::/a/b\n")
    write("sys/fs/cgroup/a/b/memory.max", "max\n")
    assert within_control_groups(whole, tmp_path) == whole
    write("sys/fs/cgroup/a/memory.max", "4000\n")
    write("sys/fs/cgroup/a/memory.stat", "anon 1500\nfile 2000\n")
    assert within_control_groups(whole, tmp_path) == (4000, 2500)
