"""These let the CPU compute the feed-forward parts of layers that otherwise run on a card."""

import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from draftlight_backend.machine.graphs import upload
from draftlight_models.config.layers import ExpertsSpec, LayerSpec
from draftlight_models.kernels.cpu.formats import PackedMatrix
from draftlight_models.kernels.cpu.limits import MAX_ROWS
from draftlight_models.kernels.cpu.native import NativeKernels
from draftlight_models.kernels.cpu.pool import Program
from draftlight_models.kernels.handoff import hand_off
from draftlight_models.kernels.interface import ExpertWeights, Kernels, MlpWeights
from draftlight_models.network.transformer import (
    Layer,
    MixtureWeights,
    Transformer,
    add_feed_forward,
    tensors_in,
)

MATRICES = ("gate", "up", "down")
BIASES = ("gate_bias", "up_bias", "down_bias")


class Offload:
    """This holds what one model's offloaded layers share. They take turns, so one set of buffers serves."""

    def __init__(self, kernels: NativeKernels, is_pinned: bool) -> None:
        self.kernels = kernels
        self.parts: dict[int, OffloadedPart] = {}  # by layer
        self.streams_from: int | None = None  # the rows from which a prompt is faster on the card
        self.rows = 0  # of the present pass, without its padding
        self.seconds = 0.0  # that the CPU has worked on it
        hidden = kernels.spec.hidden
        experts = kernels.spec.experts
        widths = (hidden, experts.router_outputs, experts.active * hidden) if experts else (hidden, 1, 1)
        # A graph can hold a copy only if its main memory is pinned.
        self.x, self.logits, self.picks = (
            torch.zeros(MAX_ROWS, width, pin_memory=is_pinned) for width in widths
        )

    def attach(self, network: Transformer, layers: range, cached: int) -> Transformer:
        """Takes over the matrices that these layers were loaded with. Each keeps `cached` experts too."""
        attached = []
        for (index, spec), layer in zip(network.layer_specs.items(), network.layers, strict=True):
            if index in layers:
                is_mixture = isinstance(layer.feed_forward, MixtureWeights)
                parts = (self, network.kernels, spec, layer)
                self.parts[index] = OffloadedExperts(*parts, cached) if is_mixture else OffloadedMlp(*parts)
            attached.append(self.parts[index].layer if index in layers else layer)
        return replace(network, layers=attached)

    def begin_pass(self, rows: int) -> None:
        self.rows = rows
        self.seconds = 0.0

    def clear(self) -> None:
        """Padding rows read what earlier passes left here, which may be NaN."""
        self.picks.zero_()


class OffloadedPart:
    layer: Layer  # as the card runs it
    _program: Program
    _result: Tensor

    def __init__(self, offload: Offload, card: Kernels, device: torch.device) -> None:
        self._offload = offload
        self._card = card
        self._device = device
        self._sent = torch.cuda.Event() if device.type == "cuda" else None
        self._overlaps = False  # whether the card has work of its own meanwhile

    def send(self, kernels: Kernels, x: Tensor, logits: Tensor | None = None) -> None:
        kernels.to_host(self._offload.x, x)
        if logits is not None:
            kernels.to_host(self._offload.logits, logits)
        if self._overlaps:
            hand_off(self._mark_sent)

    def receive(self, kernels: Kernels, rows: int) -> Tensor:
        hand_off(self._compute)
        return kernels.from_host(self._result[:rows])

    def _mark_sent(self) -> None:
        if self._sent:
            self._sent.record(torch.cuda.current_stream(self._device))

    def _compute(self) -> None:
        if self._sent:
            if not self._overlaps:
                self._mark_sent()
            self._sent.synchronize()
        began = time.perf_counter()
        self._program.run(self._offload.rows)
        self._offload.seconds += time.perf_counter() - began

    def _on_host(self, vector: Tensor) -> Tensor:
        return self._offload.kernels.store_vector(vector.cpu())


class OffloadedMlp(OffloadedPart):
    def __init__(self, offload: Offload, card: Kernels, spec: LayerSpec, layer: Layer) -> None:
        super().__init__(offload, card, layer.mlp_norm.device)
        assert isinstance(layer.feed_forward, MlpWeights)
        self._weights = layer.feed_forward
        on_host = layer._replace(
            mlp_norm=self._on_host(layer.mlp_norm),
            mlp_post_norm=None if layer.mlp_post_norm is None else self._on_host(layer.mlp_post_norm),
            scale=None if layer.scale is None else self._on_host(layer.scale),
        )
        with offload.kernels.recording() as self._program:
            self._result = add_feed_forward(offload.kernels, spec, on_host, offload.x)
        self.layer = layer._replace(feed_forward=MlpWeights(None, None), offloaded=self)

    def streamed(self, rows: int) -> MlpWeights | None:
        return MlpWeights(*map(self._card.borrow, self._weights)) if rows > MAX_ROWS else None


class OffloadedExperts(OffloadedPart):
    """The card holds copies of a few, and the CPU computes the others."""

    def __init__(self, offload: Offload, card: Kernels, spec: LayerSpec, layer: Layer, cached: int) -> None:
        super().__init__(offload, card, layer.mlp_norm.device)
        mixture, experts = layer.feed_forward, spec.feed_forward
        assert isinstance(mixture, MixtureWeights) and isinstance(experts, ExpertsSpec)
        self.held = np.arange(cached)  # the expert in each of the card's places
        self.uses = np.zeros(experts.count, np.int64)  # the kernels count each expert's picks here
        self._overlaps = bool(cached) and not isinstance(card, NativeKernels)
        self._weights = mixture.experts
        self._result = offload.picks
        self._host_places = torch.zeros(experts.count, dtype=torch.int32)
        self._card_places = self._host_places.to(self._device, copy=True)
        self._set_places()

        own = self._weights._replace(scales=None, places=self._host_places)
        gain = self._on_host(layer.mlp_norm if mixture.experts_norm is None else mixture.experts_norm)
        with offload.kernels.recording() as self._program:
            offload.kernels.experts_for_card(
                offload.picks, experts, offload.x, gain, own, offload.logits, torch.from_numpy(self.uses)
            )
        none = self._weights._replace(**dict.fromkeys(MATRICES + BIASES))  # type: ignore[arg-type]
        self._cached = (self._copied(self.held.tolist()) if cached else none)._replace(
            places=self._card_places
        )
        self.layer = layer._replace(feed_forward=mixture._replace(experts=self._cached), offloaded=self)

    @property
    def expert_bytes(self) -> int:
        return sum(each.nbytes for each in _own_tensors(self._weights)) // len(self.uses)

    def streamed(self, rows: int) -> ExpertWeights | None:
        return self._copied(slice(None)) if rows > MAX_ROWS else None

    def swap_in(self, experts: Sequence[int], places: Sequence[int]) -> None:
        """Overwrites the card's tensors where they lie, so that its graphs stay right."""
        where = upload(places, self._device)
        for old, new in zip(_own_tensors(self._cached), _own_tensors(self._copied(experts)), strict=True):
            old.unflatten(0, (len(self.held), -1))[where] = new.unflatten(0, (len(experts), -1))
        self.held[list(places)] = experts
        self._set_places()

    def _set_places(self) -> None:
        on_card = torch.full_like(self._host_places, -1)
        on_card[torch.from_numpy(self.held)] = torch.arange(len(self.held), dtype=torch.int32)
        self._card_places.copy_(on_card)
        self._host_places.copy_(torch.arange(len(on_card)).where(on_card < 0, -1))

    def _copied(self, experts: Sequence[int] | slice) -> ExpertWeights:
        def chosen(tensor: Tensor) -> Tensor:
            return torch.unflatten(tensor, 0, (len(self.uses), -1))[experts].flatten(0, 1)

        def matrix(packed: PackedMatrix) -> object:
            return self._card.borrow(tuple(each._replace(panels=chosen(each.panels)) for each in packed))

        weights = self._weights
        copies = {name: matrix(getattr(weights, name)) for name in MATRICES}
        if weights.gate_bias is not None:
            copies |= {name: self._card.store_vector(chosen(getattr(weights, name))) for name in BIASES}
        return weights._replace(**copies)  # type: ignore[arg-type]


def _own_tensors(weights: ExpertWeights) -> list[Tensor]:
    """Each holds one expert's share after another's."""
    return tensors_in(tuple(getattr(weights, name) for name in MATRICES + BIASES))
