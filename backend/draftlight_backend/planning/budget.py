"""This is the one estimate of the memory that a pair needs, on a CPU or a GPU, and of what fits.

It is checked before any weights download, because Linux kills a process that outgrows memory.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from draftlight_backend.backends.interface import AS_STORED, Backend, NetworkPlan
from draftlight_backend.requests import DEFAULT_CONTEXT, MAX_K
from draftlight_models.config.drafters import DrafterSpec, mtp_spec
from draftlight_models.config.spec import ModelSpec
from draftlight_models.errors import DoesNotFit, DraftlightError

VOCABULARY_SIZED_BUFFERS = 20  # logits, probabilities and the temporaries of sorting them
SHORTEST_CONTEXT = 512
MOST_CHATS = 32  # in a prompt cache
MOST_UNREAD = 512  # of the target's hidden states that wait for a trained drafter


class Setting(NamedTuple):
    quant: str  # none, int8, int4 or AS_STORED
    context: int

    def flags(self) -> str:
        return f"--quant {'auto' if self.quant == AS_STORED else self.quant} --context {self.context}"


@dataclass(frozen=True)
class Budget:
    specs: Sequence[ModelSpec]  # the target, then any drafters
    backends: Sequence[Backend]  # the best first
    free_bytes: int
    usual_context: int = DEFAULT_CONTEXT
    roomy_bytes: float = float("inf")  # past this, a wider precision is not worth the memory

    @property
    def quants(self) -> list[str]:
        """Lists those that are fast here, the widest first."""
        return self.backends[0].quants(self.specs)

    def backend_for(self, quant: str) -> Backend:
        for backend in self.backends:
            if not (
                obstacle := next(filter(None, (backend.obstacle(each, quant) for each in self.specs)), None)
            ):
                return backend
        raise DraftlightError(f"{quant} on a GPU needs {obstacle}. Use --quant none.")

    def needed(self, setting: Setting) -> int:
        """Gives the most that loading and running take, before any chats are kept in the prompt cache."""
        backend = self.backend_for(setting.quant)
        return self.workspace(setting) + sum(
            backend.weight_bytes(plan) + backend.cache_bytes(plan.spec, setting.context)
            for plan in self.networks(setting.quant)
        )

    def workspace(self, setting: Setting) -> int:
        backend = self.backend_for(setting.quant)
        plans = self.networks(setting.quant)
        # A round holds the sampler's buffers, the tables of RoPE and the hidden states that drafters read.
        values = 0
        for spec, *_ in plans:
            values += (
                sum(rope.dims for rope in {mixer.rope for mixer in spec.mixers} if rope) * setting.context
            )
            if isinstance(spec, DrafterSpec):  # twice, since they are joined before they are read
                values += 2 * MOST_UNREAD * len(spec.taps) * spec.target_hidden
        sampler = (MAX_K + 1) * self.specs[0].vocab_rows * 4 * VOCABULARY_SIZED_BUFFERS
        return backend.workspace_bytes(plans, setting.context, sampler + values * backend.dtype.itemsize)

    def largest_prompt_cache(self, setting: Setting) -> int:
        backend = self.backend_for(setting.quant)
        return MOST_CHATS * sum(backend.cache_bytes(spec, setting.context) for spec in self.specs)

    def lengthened(self, setting: Setting, comfortable_bytes: float) -> Setting:
        """Doubles the context for as long as the pair stays within these bytes."""
        longest = min(self.backend_for(setting.quant).longest_default_context, self.specs[0].max_context)
        while setting.context < longest:
            longer = setting._replace(context=min(2 * setting.context, longest))
            if self.needed(longer) > comfortable_bytes:
                break
            setting = longer
        return setting

    def roomy(self, quant: str, context: int | None) -> list[Setting]:
        """Lists the settings that have the whole context and leave room to spare, the widest first."""
        longest = self.longest_context(context)
        settings = [Setting(each, longest) for each in self._quants(quant)]
        return [setting for setting in settings if self.needed(setting) <= self.roomy_bytes]

    def longest_context(self, context: int | None) -> int:
        return min(context or self.usual_context, self.specs[0].max_context)

    def choose(self, quant: str, context: int | None) -> Setting:
        """Gives the best setting that fits. A quant of "auto" and a context of None may be lowered."""
        allowed = self._settings(quant, context)
        chosen = self._first_fitting(allowed)
        if chosen:
            return chosen
        free = f"{self.free_bytes / 1e9:.1f} GB"
        where = f"the GPU has {free} free" if self._is_gpu else f"this machine has {free} of memory free"
        raise DoesNotFit(
            f"The models need {self.needed(allowed[-1]) / 1e9:.1f} GB with {allowed[-1].flags()}, "
            f"and {where}. {self.advice(allowed[-1])}",
            self.needed(allowed[-1]),
        )

    def advice(self, failed: Setting) -> str:
        """Names a setting that fits, and is smaller than the one that did not."""
        candidates = [*self._settings("auto", failed.context), *self._settings("auto", None)]
        if AS_STORED in self.quants:
            candidates += self._settings("int4", None)
        limit = 0.9 * self.needed(failed)
        smaller = self._first_fitting([setting for setting in candidates if self.needed(setting) < limit])
        if smaller:
            return f"Try {smaller.flags()}, which needs {self.needed(smaller) / 1e9:.1f} GB."
        if self._is_gpu:
            return "Try a smaller model, --drafter lookup or --device cpu."
        return "Try a smaller model, or close other programs."

    @property
    def _is_gpu(self) -> bool:
        return self.backends[0].device.is_gpu

    def networks(self, quant: str) -> list[NetworkPlan]:
        target, *drafts = self.specs
        drafts += [mtp_spec(target)] if target.mtp_layers else []
        return [NetworkPlan(target, quant), *(NetworkPlan(each, quant, target) for each in drafts)]

    def _first_fitting(self, settings: Sequence[Setting]) -> Setting | None:
        return next((setting for setting in settings if self.needed(setting) <= self.free_bytes), None)

    def _quants(self, quant: str) -> Sequence[str]:
        return self.quants if quant == "auto" else [quant]

    def narrowest(self, quant: str, context: int | None) -> list[Setting]:
        """Lists the narrowest precision with the whole context, and then with each half of the last."""
        settings = [Setting(self._quants(quant)[-1], self.longest_context(context))]
        while not context and settings[-1].context // 2 >= SHORTEST_CONTEXT:
            settings.append(settings[-1]._replace(context=settings[-1].context // 2))
        return settings

    def _settings(self, quant: str, context: int | None) -> list[Setting]:
        """Lists the best first. Precision is given up before context."""
        return [*self.roomy(quant, context), *self.narrowest(quant, context)]
