"""When no model is named, the pair last chosen runs, or else the best one for this machine."""

from dataclasses import replace

from draftlight_backend.backends.interface import NetworkPlan
from draftlight_backend.machine.findings import Findings
from draftlight_backend.planning.hardware import Machine
from draftlight_backend.requests import LoadOptions
from draftlight_models.errors import DraftlightError
from draftlight_models.hub.cache import free_disk_bytes
from draftlight_models.hub.catalog import PAIRS, QUICK_START, KnownPair
from draftlight_models.hub.choice import Remembered, load_remembered
from draftlight_models.hub.inventory import bytes_to_download
from draftlight_models.hub.sources import is_downloaded

from .remembered import CHOOSE_AGAIN, refuse_missing_choice, with_pair, with_pair_on_disk

MAIN_MEMORY_FRACTION = 0.6  # the default pair leaves the rest to the system and the browser
LARGEST_DOWNLOAD = 20e9  # larger pairs stay in the catalogue, for those who ask
LEAST_TOK_S = 10  # about as fast as people read


def with_default_pair(options: LoadOptions, machine: Machine, findings: Findings) -> LoadOptions:
    """Only a first run, or a choice that is still pending, leads to a download."""
    if options.model is not None:
        return options
    unreadable = ""
    try:
        remembered = load_remembered()
    except DraftlightError as error:
        remembered = Remembered(first_run=False)
        unreadable = str(error)
    if remembered.chosen:
        refuse_missing_choice()
        return with_pair_on_disk(options, remembered.chosen, findings)
    best = best_pair(machine)
    if remembered.first_run and not (remembered.pending or remembered.paused):
        return replace(options, model=best.target.name)

    on_disk = (pair for pair in PAIRS if is_downloaded(pair.target.name) and _suits(pair, machine))
    if pair := best if is_downloaded(best.target.name) else next(on_disk, None):
        if unreadable:
            findings.tell(f"Using the default pair, not the one last chosen: {unreadable}")
        elif pair != best and not remembered.pending:
            findings.tell(
                f"Using {pair.target.name}, which is on disk. {best.target.name} suits this machine better, "
                "and can be downloaded under Models."
            )
        return with_pair_on_disk(options, pair.choice(), findings)
    if remembered.pending:
        return with_pair(options, remembered.pending)
    if remembered.paused:
        cause = f"The download of {remembered.paused[0].model} was stopped before its end."
    else:
        cause = unreadable or f"The default model, {best.target.name}, is not on disk."
    raise DraftlightError(f"{cause} {CHOOSE_AGAIN}")


def best_pair(machine: Machine) -> KnownPair:
    proven = [pair for pair in PAIRS if pair.target.may_be_default]
    originals = [pair for pair in proven if not pair.target.stands_for and _suits(pair, machine)]
    suitable = [each for pair in originals for each in (*_as_gguf(pair, machine), pair)]
    # A pair that is on disk spares a download, which may be larger than one that is made unasked.
    ready = [pair for pair in suitable if pair.target.for_gpu and not bytes_to_download(pair)]
    with_room = [
        pair for pair in suitable if bytes_to_download(pair) <= min(LARGEST_DOWNLOAD, free_disk_bytes())
    ]
    return [*ready, *with_room, QUICK_START][0]


def _as_gguf(pair: KnownPair, machine: Machine) -> list[KnownPair]:
    """Where a pair would be quantised anyway, its maker's GGUF files are a far smaller download."""
    if not (machine.device.is_gpu and machine.backends[0].runs_blocks):
        return []
    quant = machine.least_fit(pair.specs).setting.quant
    files = [each for each in PAIRS if each.target.stands_for == (pair.target.name, quant)]
    return [each for each in files if _suits(each, machine)]


def _suits(pair: KnownPair, machine: Machine) -> bool:
    specs = pair.specs
    try:
        fit = replace(machine, helpers=None).least_fit(specs)  # a default is never split
    except DraftlightError:
        return False
    if not machine.device.is_gpu:
        return not pair.target.for_gpu and fit.needed <= MAIN_MEMORY_FRACTION * machine.memory.total
    # The card's size decides, since its free memory varies and should not bring another download.
    budget = machine.budget(specs)
    if not budget.roomy(machine.options.quant, machine.options.context):
        return False
    weights = machine.backends[0].weight_bytes(NetworkPlan(pair.target.spec, fit.setting.quant))
    return not machine.gpu_bytes_per_s or machine.gpu_bytes_per_s / weights >= LEAST_TOK_S
