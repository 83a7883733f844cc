"""Planted faults: the app steps down one level, goes on chatting and says why."""

import subprocess
from types import SimpleNamespace

import pytest
import torch

from draftlight_backend.backends.gpu import TritonBackend
from draftlight_backend.events import Round
from draftlight_backend.loading import probe
from draftlight_backend.loading.loader import Loader
from draftlight_backend.machine import device
from draftlight_backend.requests import LoadOptions, Speculation, Steering
from draftlight_backend.running import fast_paths
from draftlight_backend.running.selfcheck.compare import Mismatch
from draftlight_backend.running.selfcheck.sampling import check_sampler
from draftlight_backend.sampling import sampler
from draftlight_backend.serving.worker import Worker
from draftlight_models.errors import DraftlightError
from draftlight_models.kernels.cpu.native import NativeKernels
from draftlight_models.kernels.gpu.formats import FormatSet
from draftlight_models.kernels.gpu.quantised import QuantisedKernels
from draftlight_models.kernels.gpu.tiles import TILES
from draftlight_models.kernels.pytorch import TorchKernels
from draftlight_models.network.drafters.block import BlockNetwork
from draftlight_models.network.transformer import run_layer
from tests.support.drafters import KINDS
from tests.support.families import write_family
from tests.support.planted import plant
from tests.support.pretend_gpu import StandInCapture, pretend_gpu
from tests.support.processes import wait_for
from tests.support.replies import Reply, load, reply, request
from tests.support.workers import answer, settled

CHAT = {"prompt": "the lazy dog", "limit": 24, "temperature": 0.5, "seed": 3}
WITHOUT_TRITON = "PyTorch kernels, CUDA graphs"


@pytest.fixture(scope="module")
def expected(pair):
    with pytest.MonkeyPatch.context() as patch:
        pretend_gpu(patch, capture=None)
        return reply(load(*pair), k=3, **CHAT).tokens


def failing(*arguments):
    raise RuntimeError("planted failure\nwith a second line")


def only_the_first_row_right(self, x, matrix):
    return QuantisedKernels.linear(self, x[:1].expand_as(x), matrix)


def blind_past_256_keys(self, *arguments):
    placement = QuantisedKernels.place(self, *arguments)
    placement.mask[:, 256:] = False
    return placement


def siblings_see_each_other(self, layout, *rest):
    return QuantisedKernels.place(self, torch.stack([layout[0], layout[1], layout[2] | -1]), *rest)


def not_a_number(self, residual, x, matrix, bias=None):
    return residual * torch.nan


def moves_nothing(self, caches, moves):
    pass


def stale_capture(work):
    work()
    return lambda: None


@pytest.mark.parametrize(
    ("fault", "path", "cause", "running"),
    [
        ({}, None, None, "Triton kernels, CUDA graphs"),
        ({"operations": {"linear": only_the_first_row_right}}, "Triton kernels", "differ", WITHOUT_TRITON),
        ({"operations": {"linear": failing}}, "Triton kernels", "planted failure", WITHOUT_TRITON),
        ({"operations": {"place": blind_past_256_keys}}, "Triton kernels", "differ", WITHOUT_TRITON),
        ({"operations": {"place": siblings_see_each_other}}, "Triton kernels", "differ", WITHOUT_TRITON),
        ({"operations": {"add_linear": not_a_number}}, "Triton kernels", "nan", WITHOUT_TRITON),
        ({"operations": {"move_slots": moves_nothing}}, "Triton kernels", "differ", WITHOUT_TRITON),
        ({"capture": failing}, "graphs", "planted failure", "Triton kernels"),
        ({"capture": stale_capture}, "graphs", "other tokens", "Triton kernels"),
    ],
)
def test_a_fault_at_load_costs_only_its_own_path(pair, expected, monkeypatch, fault, path, cause, running):
    plant(monkeypatch, **fault)
    engine = load(*pair)
    assert engine.info.path == f"Pretend GPU, float32, {running}"
    assert [check.path for check in engine.info.checks if check.result == "failed"] == [path] * bool(path)
    assert [path in notice and cause in notice for notice in engine.info.notices] == [True] * bool(path)
    assert reply(engine, k=3, **CHAT).tokens == expected


@pytest.mark.parametrize("layer", [lambda *given: run_layer(*given) * 1.05, failing])
def test_a_faulty_compiled_layer_gives_way_to_the_eager_one(pair, expected, monkeypatch, layer):
    monkeypatch.setattr(fast_paths, "compile_layer", lambda: layer)
    engine = load(*pair, quant="none", compile=True)
    assert "eager" in engine.info.path and engine.info.notices[0].startswith("Running uncompiled")
    assert reply(engine, k=3, **CHAT).tokens == expected


def test_a_stale_replay_of_the_model_alone_is_caught(pair, monkeypatch):
    sound = StandInCapture()
    plant(
        monkeypatch, capture=lambda work: (stale_capture if "StaticExecutor" in repr(work) else sound)(work)
    )
    (notice,) = load(*pair).info.notices
    assert "without CUDA graphs" in notice and "differ from the reference" in notice


def test_a_graph_that_is_a_little_off_is_caught_even_in_bfloat16(pair, monkeypatch):
    def drifting(work):
        executor = getattr(getattr(work, "func", None), "__self__", None)
        return lambda: (work(), [each.mul_(1.03) for each in getattr(executor, "_results", ())])

    plant(monkeypatch, capture=drifting, dtype=torch.bfloat16)
    (notice,) = load(*pair).info.notices
    assert "without CUDA graphs" in notice and "differ from the reference" in notice


def test_a_wrong_deltanet_state_is_caught_though_the_pass_is_right(tmp_path, monkeypatch):
    def forgetful(self, spec, projected, weights, cache, placement):
        result = QuantisedKernels.delta_rule(self, spec, projected, weights, cache, placement)
        cache.state.mul_(0.5)
        return result

    plant(monkeypatch, {"delta_rule": forgetful})
    (notice,) = load(write_family(tmp_path, "qwen3.5")).info.notices
    assert "PyTorch's slower kernels" in notice and "differ from the reference" in notice


@pytest.mark.parametrize("part", ["evidence_table", "logprob_table", "noise", "masks"])
@torch.inference_mode()
def test_the_traced_coupled_and_masked_samplers_are_checked(monkeypatch, part):
    def on_the_device_alone(method, fault):
        sound = getattr(sampler.Sampler, method)

        def faulty(self, *arguments):
            return (fault if type(self) is sampler.Sampler else sound)(self, *arguments)

        monkeypatch.setattr(sampler.Sampler, method, faulty)

    table = sampler.Sampler._table
    faults = {
        "evidence_table": (
            "_table",
            lambda self, logits, chosen, traced: table(self, logits, chosen, traced * 0.9),
        ),
        "logprob_table": ("_table", lambda self, logits, *rest: table(self, logits * 0.9, *rest)),
        "noise": ("_load_noise", lambda self, row, depth: self._randomness.noise[row].fill_(1)),
        "masks": ("_load_masks", lambda self, row, paths: self._allowed.fill_(True)),
    }
    check_sampler(300, torch.device("cpu"), StandInCapture())
    on_the_device_alone(*faults[part])
    with pytest.raises(Mismatch):
        check_sampler(300, torch.device("cpu"), StandInCapture())


@pytest.mark.parametrize("keys", [512, 2048])
def test_a_gpu_whose_decode_attention_is_wrong_gives_way_to_the_cpu(pair, monkeypatch, keys):
    """As Metal's once did, it ignores the mask when there are few queries."""
    attention = torch.nn.functional.scaled_dot_product_attention

    def faulty(query, key, value, attn_mask, scale):
        is_hit = query.dtype == torch.float16 and query.shape[2] <= 8 and key.shape[2] == keys
        return attention(query, key, value, attn_mask=None if is_hit else attn_mask, scale=scale)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", faulty)
    pretend_gpu(monkeypatch, dtype=torch.float16)
    assert load(*pair).info.notices[0].startswith("Running on the CPU")


@pytest.mark.parametrize(
    ("family", "dtype", "running"),
    [("gemma3", "auto", "bfloat16"), ("qwen3", "auto", "float16"), ("gemma3", "float16", "float16")],
)
def test_gemma_gets_float16_only_if_asked(tmp_path, monkeypatch, family, dtype, running):
    pretend_gpu(monkeypatch, capture=None, dtype=torch.float16, wide_dtype=torch.bfloat16)
    engine = load(write_family(tmp_path, family), dtype=dtype, context=64)
    assert engine.info.path.startswith(f"Pretend GPU, {running},")
    assert ("overflow float16" in engine.info.reason) == (running == "bfloat16")


def reply_with_a_fault_after_two_rounds(engine, cause_fault):
    steering = Steering(Speculation(3))
    events = []
    for event in engine.reply(request("the lazy dog", limit=30), steering):
        events.append(event)
        if isinstance(event, Round) and event.stats.rounds == 2:
            cause_fault()
            steering.speculation = Speculation(7)
    return Reply(events)


def test_a_replay_that_fails_in_the_middle_of_a_reply_does_not_end_it(pair, monkeypatch, caplog):
    faults = []
    plant(monkeypatch, capture=lambda work: lambda: failing() if faults else work())
    engine = load(*pair)
    before = reply(engine, "the lazy dog", limit=30).ids
    result = reply_with_a_fault_after_two_rounds(engine, lambda: faults.append(True))
    assert result.ids == before and "in failing" in caplog.text
    assert result.notices == ["Running without CUDA graphs. What failed: graphs (planted failure)."]
    assert engine.info.path.endswith("Triton kernels") and engine.info.notices == tuple(result.notices)


@pytest.fixture
def worker_for():
    workers = []

    def start(target, draft):
        options = LoadOptions(str(target), str(draft), device="cpu", quant="int8", context=128)
        workers.append(Worker(Loader(options), lambda status: None))
        workers[-1].start()
        assert workers[-1].wait_until_loaded().path.endswith("Triton kernels, CUDA graphs")
        return workers[-1]

    yield start
    assert all(worker.close(30) for worker in workers)


@pytest.mark.parametrize("where", ["its Python", "its graph"])
def test_an_error_in_a_drafter_leaves_triton_and_the_graphs_on(
    tmp_path, monkeypatch, caplog, worker_for, where
):
    plant(monkeypatch, capture=lambda work: work)
    worker = worker_for(*KINDS["dflash"][0](tmp_path))
    before = answer(worker)
    drafter = worker.engine().pair.drafters[-1]
    with monkeypatch.context() as patch, pytest.raises(DraftlightError, match="planted failure"):
        patch.setattr(
            *(drafter, "first_logits") if where == "its Python" else (BlockNetwork, "normed_output"), failing
        )
        answer(worker)
    assert "Traceback" in caplog.text and "in failing" in caplog.text
    info = settled(worker)
    assert info.path.endswith("Triton kernels, CUDA graphs") and info.notices == ()
    assert worker.engine().pair.drafters[-1] is drafter and answer(worker) == before


def test_an_error_in_a_drafter_at_load_is_blamed_on_no_fast_path(tmp_path, pair, monkeypatch):
    plant(monkeypatch)
    monkeypatch.setattr(BlockNetwork, "normed_output", failing)
    with pytest.raises(RuntimeError, match="planted failure"):
        load(*KINDS["dflash"][0](tmp_path))
    assert load(*pair).info.notices == ()


def test_paths_go_on_again_if_the_round_fails_without_them_too(pair, monkeypatch):
    kernels = plant(monkeypatch, capture=lambda work: work)
    engine = load(*pair)
    before = reply(engine, limit=5).ids
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="planted failure"):
        patch.setattr(kernels, "error", RuntimeError("in a kernel"))
        patch.setattr(TorchKernels, "gated", failing)
        reply(engine, limit=5)
    assert engine.info.path.endswith("Triton kernels, CUDA graphs") and engine.info.notices == ()
    assert reply(engine, limit=5).ids == before and load(*pair).info.notices == ()


def test_without_triton_a_reply_ends_slowly_and_the_pair_is_planned_again(pair, monkeypatch, worker_for):
    kernels = plant(monkeypatch, capture=lambda work: work)
    worker = worker_for(*pair)
    before = answer(worker)
    kernels.error = RuntimeError("in a kernel")
    assert answer(worker) == before
    wait_for(lambda: (engine := worker.slot.engine) and not engine.needs_new_plan)
    info = settled(worker)
    assert info.path.endswith(WITHOUT_TRITON) and "in a kernel" in info.notices[0]


def test_kernels_that_fail_only_on_the_model_lead_to_another_plan(pair, monkeypatch):
    plant(monkeypatch, built_in=FormatSet(TILES, ("int8",)))
    monkeypatch.setattr(fast_paths, "check_kernels", failing)
    engine = load(*pair)
    assert not isinstance(engine.pair.fast_paths.plan.backend, TritonBackend)
    (notice,) = engine.info.notices
    assert engine.info.path.endswith(WITHOUT_TRITON) and "planted failure" in notice


@pytest.mark.parametrize(
    "message",
    ["CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate`", "CUDA error: out of memory"],
)
def test_running_out_of_memory_in_cublas_or_a_graph_turns_nothing_off(pair, monkeypatch, message):
    kernels = plant(monkeypatch, capture=lambda work: work)
    engine = load(*pair)
    kernels.error = RuntimeError(message)
    with pytest.raises(DraftlightError, match=r"The GPU ran out of memory\. The models load again"):
        reply(engine, limit=5)
    assert engine.info.path.endswith("Triton kernels, CUDA graphs")


def test_nan_from_the_kernels_turns_off_the_kernels_alone(pair, monkeypatch):
    kernels = plant(monkeypatch, capture=lambda work: work)
    engine = load(*pair)
    before = reply(engine, "the lazy dog", limit=30).ids
    result = reply_with_a_fault_after_two_rounds(engine, lambda: setattr(kernels, "add_linear", not_a_number))
    assert result.ids == before
    assert len(result.notices) == 1 and engine.info.path.endswith(WITHOUT_TRITON)


def test_nan_from_float16_names_the_cure_and_turns_nothing_off(pair, monkeypatch):
    plant(monkeypatch, capture=lambda work: work, dtype=torch.float16)
    engine = load(*pair)
    before = reply(engine, limit=5).ids
    gain = engine.pair.target.step.network.layers[0].mlp_norm
    with torch.inference_mode():
        gain *= 2**14
        with pytest.raises(DraftlightError, match=r"overflow float16\. Try --dtype bfloat16"):
            reply(engine, limit=5)
        gain /= 2**14
    assert engine.info.path.endswith("Triton kernels, CUDA graphs") and reply(engine, limit=5).ids == before


def test_a_gguf_file_keeps_its_numbers_on_the_gpu_and_is_checked(pair, monkeypatch, tmp_path):
    pytest.importorskip("gguf")
    from tests.support.gguf_files import write_gguf

    file = write_gguf(pair[0], tmp_path / "model.gguf", "Q5_1")
    plant(monkeypatch)
    widened = reply(load(file, quant="none"), limit=12)
    engine = load(file, pair[1])
    assert engine.info.path == "Pretend GPU, Q5_1, Triton kernels, CUDA graphs" and not engine.info.notices
    assert reply(engine, k=3, limit=12).ids == widened.ids


def test_without_triton_the_graphs_wrap_pytorchs_kernels(pair, monkeypatch):
    pretend_gpu(monkeypatch, no_triton="Triton is not installed")
    info = load(*pair).info
    assert info.path == f"Pretend GPU, float32, {WITHOUT_TRITON}"
    assert info.notices == ("Running on PyTorch's slower kernels: Triton is not installed.",)


def test_a_gpu_that_cannot_compute_gives_way_to_the_cpu(pair, monkeypatch):
    pretend_gpu(monkeypatch)
    monkeypatch.setattr(probe, "check_device", failing)
    info = load(*pair).info
    assert info.path.startswith("CPU, int8") and info.notices[0].startswith("Running on the CPU")


def test_wrong_cpu_kernels_give_way_to_pytorch(pair, monkeypatch):
    store_gated = NativeKernels.store_gated
    monkeypatch.setattr(NativeKernels, "store_gated", lambda self, gate, up: store_gated(self, up, gate))
    info = load(*pair).info
    assert "float32" in info.path and "CPU kernels (its results differ" in info.notices[0]


@pytest.mark.parametrize(
    ("build", "advice"),
    [(None, "CPU-only.*launch.py setup"), ("13.0", r"driver \(535.1\) supports CUDA 13.0")],
)
def test_an_nvidia_card_that_torch_cannot_use_is_noticed(monkeypatch, build, advice):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.version, "cuda", build)
    monkeypatch.setattr(
        subprocess, "run", lambda *_, **__: SimpleNamespace(stdout="GeForce RTX 4090, 535.1\n")
    )
    with pytest.raises(DraftlightError, match=f"no device cuda.*RTX 4090.*{advice}"):
        device.check_device_name("cuda")
