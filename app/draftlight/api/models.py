"""This names the models on this machine for clients, and loads the one that a request asks for."""

import asyncio
import contextlib
import re
from collections import Counter
from collections.abc import AsyncIterator
from pathlib import PurePath
from typing import Any

from starlette.concurrency import run_in_threadpool

from draftlight_backend.events import EngineInfo, Failed
from draftlight_backend.loading import remembered
from draftlight_backend.serving.slot import Slot
from draftlight_models.hub.choice import PairChoice
from draftlight_models.hub.identity import lasting_name, short_title
from draftlight_models.hub.library import LocalModel, local_models
from draftlight_models.hub.sources import own_path

from .errors import ApiError

POLL_S = 0.05
DEFAULT = "default"
GGUF_ENDING = re.compile(r"(-\d{5}-of-\d{5})?\.gguf$", re.IGNORECASE)


def short_names(names: list[str]) -> dict[str, str]:
    """A path goes by its last part, with as many folders before it as tell it from the others."""

    def short(name: str, folders: int) -> str:
        if not own_path(name):
            return name
        parents = PurePath(name).parts[1:-1]
        return "/".join([*parents[max(len(parents) - folders, 0) :], GGUF_ENDING.sub("", short_title(name))])

    depths = dict.fromkeys(names, 0)
    for _ in range(max((len(PurePath(name).parts) for name in names), default=0)):
        counts = Counter(short(*each).casefold() for each in [*depths.items(), (DEFAULT, 0)])
        depths = {name: depth + (counts[short(name, depth).casefold()] > 1) for name, depth in depths.items()}
    return {name: short(name, depth) for name, depth in depths.items()}


class ModelSwitch:
    def __init__(self, slot: Slot) -> None:
        self._slot = slot
        self._switching = asyncio.Lock()

    def listing(self) -> dict[str, str]:
        """Gives each model's name for clients, by its whole name. The one in use comes first."""
        in_use = [lasting_name(model) for model in filter(None, [self._slot.model])]
        return short_names(list(dict.fromkeys([*in_use, *_chat_models()])))

    def is_in_use(self, wanted: Any) -> bool:
        """A model's name may come in any letter case, and without its owner."""
        loaded = (self._slot.model or DEFAULT).casefold()
        return isinstance(wanted, str) and wanted.casefold() in (DEFAULT, loaded, loaded.rpartition("/")[2])

    def named(self, wanted: Any) -> str:
        """Only what is listed can be named, so a client can neither read any path nor start a download."""
        if self.is_in_use(wanted):
            return lasting_name(self._slot.model or self.ready().model)
        listing = self.listing()
        folded = wanted.casefold() if isinstance(wanted, str) else None
        found = [name for name, short in listing.items() if folded in (name.casefold(), short.casefold())]
        found = found or [name for name in listing if folded == short_title(name).casefold()]
        if len(found) == 1:
            return found[0]
        choices = ", ".join(listing[name] for name in found)
        cause = f"may be any of {choices}" if found else "is not on this machine"
        message = f"The model {wanted!r:.200} {cause}. Ask for 'default', or for one that /v1/models lists."
        raise ApiError(404, message, "model", "model_not_found")

    def ready(self) -> EngineInfo:
        status = self._slot.status
        if isinstance(status, EngineInfo):
            return status
        if isinstance(status, Failed):
            raise ApiError(503, f"The model failed to load: {status.message}", code="model_failed")
        raise ApiError(503, f"The model is still loading ({status.label}).", code="model_loading")

    @contextlib.asynccontextmanager
    async def using(self, wanted: Any) -> AsyncIterator[EngineInfo]:
        """A reply that is queued within this comes before any other client's switch."""
        if self.is_in_use(wanted) and not self._switching.locked() and not self._is_asleep():
            yield self.ready()
            return
        async with self._switching:
            name = await run_in_threadpool(self.named, wanted)
            if name != lasting_name(self._slot.model or ""):
                await self._load(name)
            elif self._is_asleep():
                self._slot.wake()
                await self._settled()
            yield self.ready()

    def _is_asleep(self) -> bool:
        return isinstance(status := self._slot.status, EngineInfo) and status.is_unloaded

    async def _load(self, name: str) -> None:
        slot = self._slot
        if slot.attempt:  # the user's own choice, which a client must not call off
            raise ApiError(503, "Another model is being loaded.", "model", "model_loading")
        for pair in await run_in_threadpool(_pairs_for, name):  # the model may fit only without its draft
            slot.switch(pair)
            attempt = slot.latest
            await self._settled()
            if slot.model == name:
                return
            if slot.latest is not attempt or not slot.error:
                raise ApiError(503, "The load was called off on Draftlight's page.", "model", "model_loading")
        raise ApiError(400, slot.error, "model", "model_failed")

    async def _settled(self) -> None:
        slot = self._slot
        attempt = slot.latest
        while not (attempt.is_over and slot.is_settled):
            await asyncio.sleep(POLL_S)


def _chat_models() -> dict[str, LocalModel]:
    return {model.name: model for model in local_models() if model.can_chat}


def _pairs_for(name: str) -> list[PairChoice]:
    """The draft is the one last chosen with the model, or else the one that the Models panel offers."""
    model = _chat_models().get(name)
    chosen = remembered.read().chosen
    earlier = [chosen.draft] if chosen and chosen.model == name and remembered.is_on_disk(chosen) else []
    drafts = [*earlier, *(model.usual_drafts() if model else [])]
    return [PairChoice(name, draft) for draft in dict.fromkeys([*drafts[:1], None])]
