"""When no model is named, the pair last chosen runs, or else the best one for this machine."""

from dataclasses import replace

from draftlight_backend.machine.budget import bits_for, weight_bytes
from draftlight_backend.machine.findings import Findings
from draftlight_backend.machine.hardware import Machine
from draftlight_backend.requests import LoadOptions
from draftlight_models.errors import DraftlightError
from draftlight_models.hub.cache import free_disk_bytes
from draftlight_models.hub.catalog import PAIRS, QUICK_START, KnownPair
from draftlight_models.hub.choice import load_choice
from draftlight_models.hub.inventory import bytes_to_download
from draftlight_models.hub.sources import is_downloaded

MAIN_MEMORY_FRACTION = 0.6  # the default pair leaves the rest to the system and the browser
SHORTEST_DEFAULT_CONTEXT = 2048
# At this fraction of a target pass, k = 3 and an acceptance of 0.7 project to 1.6 times plain speed.
DEAREST_DRAFT_STEP = 0.2


def with_default_pair(options: LoadOptions, machine: Machine, findings: Findings) -> LoadOptions:
    if options.model is not None:
        return options
    try:
        if choice := load_choice():
            for name in choice.names():
                if not is_downloaded(name):
                    raise DraftlightError(f"{name} is no longer on disk.")
            draft = options.draft_model or choice.draft
            load_draft = options.load_draft and draft is not None
            return replace(options, model=choice.model, draft_model=draft, load_draft=load_draft)
    except DraftlightError as error:
        findings.tell(f"Using the default pair, not the one last chosen: {error}")
    return replace(options, model=best_pair(machine).target.name)


def best_pair(machine: Machine) -> KnownPair:
    suitable = [pair for pair in PAIRS if _suits(pair, machine)]
    # A card's free memory varies from start to start, and that should not bring another download.
    ready = [pair for pair in suitable if pair.target.for_gpu and not bytes_to_download(pair)]
    with_room = [pair for pair in suitable if bytes_to_download(pair) <= free_disk_bytes()]
    return [*ready, *with_room, QUICK_START][0]


def _suits(pair: KnownPair, machine: Machine) -> bool:
    try:
        setting, needed = machine.fit([model.spec for model in pair])
    except DraftlightError:
        return False
    if not machine.device.is_gpu:
        return not pair.target.for_gpu and needed <= MAIN_MEMORY_FRACTION * machine.memory.total
    # A GPU's pass takes as long as reading the weights. A draft is too small for that to hold: its many
    # short kernels set its time, so quantising it is not counted on to help.
    target_pass = weight_bytes(pair.target.spec, bits_for(setting.quant, is_draft=False), 2)
    pays = weight_bytes(pair.draft.spec, None, 2) <= DEAREST_DRAFT_STEP * target_pass
    return pays and setting.context >= (machine.options.context or SHORTEST_DEFAULT_CONTEXT)
