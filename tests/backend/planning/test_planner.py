"""The planner divides a model that is larger than the card, and corrects itself."""

import json
from dataclasses import replace
from itertools import pairwise

import pytest
import torch

from draftlight.cli import main
from draftlight.ui.views.models.fitting import fit_of
from draftlight_backend.backends.gpu import TritonBackend
from draftlight_backend.backends.interface import NetworkPlan
from draftlight_backend.backends.native import NativeBackend
from draftlight_backend.backends.pytorch import TorchBackend
from draftlight_backend.loading import networks, probe, speed_trial
from draftlight_backend.loading.checking import fit_or_refuse
from draftlight_backend.loading.loader import Loader
from draftlight_backend.machine.device import CPU, Device, check_device_name
from draftlight_backend.machine.host import HostMemory
from draftlight_backend.measure import assumed_card
from draftlight_backend.planning import hardware
from draftlight_backend.planning.hardware import Helpers, Machine
from draftlight_backend.planning.split import WHOLE
from draftlight_backend.requests import LoadOptions
from draftlight_models.config.shapes import SHAPES, shape
from draftlight_models.config.usual_storage import stored_as, usual_matrices
from draftlight_models.errors import DoesNotFit, DraftlightError, NoSuchDevice
from draftlight_models.hub.catalog import MODELS
from draftlight_models.hub.choice import PairChoice
from draftlight_models.kernels.gpu.formats import FormatSet
from draftlight_models.kernels.gpu.tiles import TILES
from draftlight_models.kernels.pytorch import TorchKernels
from draftlight_models.network.transformer import tensors_in
from draftlight_models.progress import ignore_progress
from draftlight_models.weights.assembly import load_transformer
from draftlight_models.weights.random import RandomWeights
from tests.support.backends import ON_CPU, RATES, triton_on
from tests.support.checkpoints import write_checkpoint
from tests.support.pretend_gpu import pretend_gpu
from tests.support.replies import load, reply

DENSE, MIXTURE = (
    stored_as(MODELS[name].spec, "Q4_K_M") for name in ("Qwen/Qwen3.8-27B", "Qwen/Qwen3.5-35B-A3B")
)
WITHOUT_HEAD = replace(DENSE, mtp_layers=0)
SMALL_MIXTURE = shape(
    "qwen3_moe", 256, 256, 256, 2, 2, 1, 128, 64, **speed_trial.EXPERTS | {"num_experts": 16}
)


def machine(*gigabytes, memory=64, **options):
    sizes = [int(each * 1e9) for each in gigabytes]
    first, *others = (
        TritonBackend(Device(CPU.place, "card", True, free_bytes=size, total_bytes=size), torch.bfloat16)
        for size in sizes
    )
    memory = HostMemory(int(memory * 1e9), int(memory * 1e9))
    return Machine(LoadOptions(**options), [first], memory, helpers=Helpers(ON_CPU[0], RATES, others))


@pytest.mark.parametrize("gigabytes", [8, 12, 16, 24])
@pytest.mark.parametrize("spec", [DENSE, MIXTURE], ids=["27B", "35B-A3B"])
def test_a_full_size_plan_fits_and_fills_the_card(spec, gigabytes):
    fit = machine(gigabytes).fit([spec])
    assert fit.needed == fit.forecast.gpu_bytes <= gigabytes * 1e9 and fit.setting.context >= 4096
    assert fit.split == WHOLE or fit.needed > 0.9 * gigabytes * 1e9
    assert fit.split != WHOLE or gigabytes == 24
    weights = triton_on().weight_bytes(NetworkPlan(spec, "file"))
    assert fit.forecast.host_bytes < weights + 2e9 and fit.needed + fit.forecast.host_bytes > weights


def test_a_larger_card_is_never_predicted_to_be_much_slower():
    speeds = [machine(gigabytes).fit([DENSE]).forecast.tok_s for gigabytes in range(6, 26, 2)]
    assert all(later > hardware.WORTH_OF_CONTEXT * earlier for earlier, later in pairwise(speeds))
    assert speeds[-1] > 2 * speeds[0]


def test_the_cpu_takes_mlps_first_and_whole_layers_last():
    roomy, tight = (machine(gigabytes).fit([WITHOUT_HEAD]).split for gigabytes in (12, 5))
    assert roomy.cuts == (0,) and 0 < len(roomy.offloaded) < 64
    assert tight.cuts[0] > 0 and tight.offloaded.start == tight.cuts[0] and tight.offloaded.stop > 60


def test_short_main_memory_leaves_whole_layers_of_experts_on_the_card():
    roomy, tight = (machine(12, memory=memory).fit([MIXTURE]) for memory in (64, 20))
    assert len(roomy.split.offloaded) == 40 and roomy.split.cached
    assert len(tight.split.offloaded) < 40 and tight.forecast.host_bytes <= 17e9


def test_a_second_card_takes_layers_before_the_cpu_does():
    fit = machine(12, 12).fit([DENSE])
    assert (
        not fit.split.uses_cpu and fit.split.cuts[0] == 0 < fit.split.cuts[1] and not fit.forecast.host_bytes
    )


def test_a_drafter_stays_only_while_it_brings_more_than_it_costs():
    small, large = SHAPES["qwen3.5-9b"][1], SHAPES["qwen3.5-9b"][0]
    alone = machine(12).fit([WITHOUT_HEAD])
    assert machine(12).fit([WITHOUT_HEAD, small]).forecast.tok_s > 1.3 * alone.forecast.tok_s
    assert machine(16).fit([MIXTURE, large]).specs[1:] == []
    assert machine(16, draft_model="named").fit([MIXTURE, large]).specs[1:] == [large]


def test_a_model_that_fits_neither_is_refused_with_the_numbers_and_a_type_that_would():
    wide = stored_as(MODELS["Qwen/Qwen3.8-27B"].spec, "Q8_0")
    with pytest.raises(
        DoesNotFit, match=r"GB of main memory besides 7\.\d GB .* 13\.6 GB is free\. A Q4_K_M file"
    ):
        fit_or_refuse(machine(8, memory=16), [wide])
    with pytest.raises(DoesNotFit, match=r"CPU cannot take a share, since .* --quant none"):
        machine(8, quant="none").fit([wide])


def test_the_models_panel_is_given_the_plan_to_draw():
    card, host = fit_of(machine(12), [MIXTURE])["placement"]["bars"]
    assert 0.9 < card["share"] <= 1 and host["on_host"] and host["words"].endswith("of 54.4 GB")
    assert "most used of each layer's 256 experts" in fit_of(machine(12), [MIXTURE])["placement"]["words"]
    assert fit_of(machine(8, memory=8), [MIXTURE])["fits"] is False


@pytest.mark.parametrize("label", [None, "Q4_K_M"])
@pytest.mark.parametrize("spec", [SHAPES["tiny"][0], SMALL_MIXTURE], ids=["dense", "mixture"])
@pytest.mark.parametrize("on_card", [False, True])
def test_each_layers_bytes_are_those_that_it_holds(spec, label, on_card):
    backend = triton_on() if on_card else ON_CPU[0]
    pytest.importorskip("triton") if on_card else None
    plan = NetworkPlan(stored_as(spec, label), "file" if label else "int4")
    weights = RandomWeights(CPU.place, usual_matrices(spec, label))
    network = load_transformer(weights, plan.spec, backend.kernels(plan), keep_blocks=bool(label))
    for layer, (kept, large) in zip(network.layers, backend.layer_amounts(plan), strict=True):
        part = layer.feed_forward
        assert large.bytes == sum(
            each.nbytes for each in tensors_in(part.experts[1:] if spec.experts else part)
        )
        assert kept.bytes + large.bytes == pytest.approx(
            sum(each.nbytes for each in tensors_in(layer)), rel=0.01
        )


@pytest.fixture
def tight(tmp_path, monkeypatch):
    """Gives a model, and the GB with which a pretend card just holds it whole."""
    pretend_gpu(monkeypatch, built_in=FormatSet(TILES, ("int8",)))
    monkeypatch.setattr(hardware, "SPLIT_FRACTION", 1)
    monkeypatch.setattr(hardware, "SHRINKING", 0.9999)  # the weights are a sliver of the allowances
    model = write_checkpoint(tmp_path, num_hidden_layers=4, intermediate_size=512)
    return model, load(model, context=64, quant="int8").pair.fast_paths.plan.needed_bytes / 1e9


def test_a_model_that_is_too_large_is_split_unasked_and_says_so(tight):
    model, gigabytes = tight
    engine = load(model, context=64, quant="int8", gpu_memory=gigabytes - 150e-6)
    assert engine.info.notices[-1:] == (
        "The model is larger than the GPU. The CPU runs the MLPs of 2 of its 4 layers.",
    )
    assert len(reply(engine, limit=4).ids) == 4


def test_a_draft_that_does_not_pay_is_left_out_of_a_choice_but_not_if_a_flag_names_it(tight, tmp_path):
    model, gigabytes = tight
    draft = str(write_checkpoint(tmp_path / "draft", num_hidden_layers=4, intermediate_size=512, noise=0.1))
    options = LoadOptions(str(model), device="cpu", quant="int8", context=64, gpu_memory=gigabytes + 500e-6)
    choice = PairChoice(str(model), draft)
    assert "Running without" in Loader(options).check(choice, ignore_progress).warning
    assert Loader(options).download(choice, ignore_progress).draft is None
    assert Loader(replace(options, draft_model=draft)).load(None, ignore_progress).info.draft_model == draft


def test_running_out_of_memory_while_loading_leads_to_a_smaller_plan(tight, monkeypatch):
    def load_step(model, context, drafts_for, plan, *rest):
        if len(plan.split.offloaded) < 2:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return real(model, context, drafts_for, plan, *rest)

    real = networks.load_step
    monkeypatch.setattr(networks, "load_step", load_step)
    engine = load(tight[0], context=64, quant="int8")
    assert len(engine.pair.fast_paths.plan.split.offloaded) == 2
    assert sum("less room than expected" in each for each in engine.info.notices) == 1


def test_running_out_of_memory_in_a_reply_leads_to_a_smaller_plan(tight, monkeypatch):
    def out_of_memory(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    loader = Loader(LoadOptions(str(tight[0]), device="cpu", quant="int8", context=64))
    engine = loader.load(None, ignore_progress)
    with monkeypatch.context() as patch, pytest.raises(DraftlightError, match="load again"):
        patch.setattr(TorchKernels, "attend", out_of_memory)
        reply(engine, "a prompt that is too long for any graph")
    assert engine.needs_new_plan and engine.pair.fast_paths.plan.split == WHOLE
    assert loader.load(None, ignore_progress).pair.fast_paths.plan.split.offloaded
    assert loader.load(None, ignore_progress).pair.fast_paths.plan.split == WHOLE  # the room may be back


def test_several_cards_are_named_with_commas(tight, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    for names in ("cuda:0,cuda:0", "cuda:0,cpu", "cuda:0,", "cuda:0,cuda:2"):
        with pytest.raises(NoSuchDevice):
            check_device_name(names)
    monkeypatch.undo()
    pretend_gpu(monkeypatch, built_in=FormatSet(TILES, ("int8",)))
    monkeypatch.setattr(hardware, "SPLIT_FRACTION", 1)
    monkeypatch.setattr(probe, "check_device_name", lambda names: None)
    model, gigabytes = tight
    engine = load(model, context=64, quant="int8", device="cuda:0, cuda:1", gpu_memory=gigabytes - 150e-6)
    assert engine.info.path.startswith("Pretend GPU and Pretend GPU, int8")
    assert reply(engine, limit=8).ids == reply(load(model, context=64, quant="int8"), limit=8).ids


def test_the_rates_are_measured_once_and_kept(monkeypatch, tmp_path):
    monkeypatch.setattr(speed_trial, "_results_folder", lambda: tmp_path)
    for name, spec in {
        "TRIAL": SHAPES["tiny"][0],
        "MLP": SHAPES["tiny"][0],
        "EXPERTS": SMALL_MIXTURE,
    }.items():
        monkeypatch.setattr(speed_trial, f"{name}_SPEC", spec)
    rates = speed_trial.measured_rates(ON_CPU[1], NativeBackend(1))
    assert min(rates.card_bytes_per_s, *rates.host[:2]) > 0 and len(rates.host.weight_s) == 4
    assert speed_trial.measured_rates(ON_CPU[1], NativeBackend(1)) == rates


def test_doctor_plans_for_a_card_that_is_not_here_from_a_config_alone(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(assumed_card, "host_rates", lambda host: RATES.host)
    monkeypatch.setattr(assumed_card, "host_memory", lambda: HostMemory(32 << 30, 32 << 30))
    config = {"model_type": "llama", "vocab_size": 32000, "hidden_size": 6656, "intermediate_size": 17920}
    config |= {"num_hidden_layers": 60, "num_attention_heads": 52, "num_key_value_heads": 4}
    (tmp_path / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 8192}))
    assert main(["doctor", "--model", str(tmp_path), "--assume-gpu", "12", "--json"]) == 0
    placement = json.loads(capsys.readouterr().out)["placement"]
    assert 11e9 < placement["gpu_bytes"] <= 12e9 and 5e9 < placement["host_bytes"] < 9e9
    assert (placement["context"], placement["drafter"]) == (4096, "lookup") and 3 < placement[
        "predicted_tok_s"
    ] < 8
    for flags in (["--assume-gpu", "12"], ["--model", str(tmp_path), "--assume-gpu", "nan"]):
        assert main(["doctor", *flags]) == 1


@pytest.mark.parametrize(
    ("asked", "name", "has_kernels", "expected"),
    [
        ("auto", "smollm2-1.7b", True, True),
        ("auto", "smollm2-1.7b", False, False),
        ("auto", "qwen3-8b", True, False),
        ("int8", "qwen3-8b", False, True),
        ("none", "smollm2-1.7b", True, False),
    ],
)
def test_auto_rounds_the_cache_only_of_a_model_that_is_known_to_bear_it(asked, name, has_kernels, expected):
    backend = NativeBackend(1, asked) if has_kernels else TorchBackend(CPU, torch.float32, asked)
    assert backend.has_int8_cache(SHAPES[name][0]) == expected
