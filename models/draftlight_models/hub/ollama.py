"""This finds the models that Ollama keeps. It only ever reads Ollama's files, and never contacts Ollama."""

import contextlib
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from draftlight_models.config.spec import sampling_defaults
from draftlight_models.errors import DraftlightError
from draftlight_models.files import read_json, read_text
from draftlight_models.readers.gguf.parts import Part, part_on_disk
from draftlight_models.readers.gguf.reader import Modelfile
from draftlight_models.text.markers import WITHIN_REPLIES

PREFIX = "ollama:"
DRAFT_SUFFIX = "+draft"
# These are where Linux packages run Ollama as a service.
SERVICE_FOLDERS = ("/usr/share/ollama/.ollama/models", "/var/lib/ollama/models", "/var/lib/ollama")
LAYOUTS = ("manifests-v2", "manifests")  # each holds HOST/NAMESPACE/MODEL/TAG; the first is the newer
OWN_HOST = re.compile(r"^(registry\.ollama\.ai|ollama\.com)/(library/)?")
LAYER_TYPE = "application/vnd.ollama.image."
SAMPLING_PARAMETERS = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repeat_penalty": "repetition_penalty",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
}


@dataclass(frozen=True)
class OllamaModel:
    name: str  # as --model takes it
    store: Path
    manifest: Path
    layer: str = "model"  # or "draft", for the drafter that its manifest lists

    def drafts(self) -> list["OllamaModel"]:
        with contextlib.suppress(DraftlightError):  # reading the model will name the fault
            if self.layer == "model" and self._blobs("draft"):
                return [replace(self, name=self.name + DRAFT_SUFFIX, layer="draft")]
        return []

    def parts(self) -> list[Part]:
        if self._blobs("adapter"):
            raise DraftlightError(f"{self.name} adds a LoRA adapter to its model, which is not supported.")
        if not (blobs := self._blobs(self.layer)):
            raise DraftlightError(
                f"{self.name} has no GGUF file on this machine. It may run in Ollama's cloud."
            )
        return [part_on_disk(blob, f"The file of {self.name}") for blob in blobs]

    def projectors(self) -> list[Part]:
        blobs = self._blobs("projector") if self.layer == "model" else []
        return [part_on_disk(blob, f"The projector of {self.name}") for blob in blobs if blob.is_file()]

    def modelfile(self) -> Modelfile:
        given = {name: value for blob in self._blobs("params") for name, value in read_json(blob).items()}
        listed = given.get("stop")
        stops = [each for each in (listed if isinstance(listed, list) else [listed]) if isinstance(each, str)]
        # Lists that were made from a template's markers also hold those that open reasoning or a call.
        ends = [stop for stop in stops if stop and not any(marker in stop for marker in WITHIN_REPLIES)]
        system = "".join(map(read_text, self._blobs("system"))).strip()
        return Modelfile(sampling_defaults(given, SAMPLING_PARAMETERS), tuple(ends), system)

    def _blobs(self, kind: str) -> list[Path]:
        manifest = read_json(self.manifest)
        # A newer manifest may list one manifest for each way to run the model, of which some are on disk.
        for child in self._entries(manifest, "manifests"):
            if child.get("format", "gguf") == "gguf" and os.path.lexists(path := self._blob(child)):
                manifest = read_json(path)
                break
        layers = self._entries(manifest, "layers")
        return [self._blob(layer) for layer in layers if layer.get("mediaType") == LAYER_TYPE + kind]

    def _entries(self, manifest: dict[str, Any], name: str) -> list[dict[str, Any]]:
        entries = manifest.get(name) or []
        if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
            raise self._damaged()
        return entries

    def _blob(self, entry: dict[str, Any]) -> Path:
        if not (digest := re.fullmatch(r"sha256[:-]([0-9a-f]{64})", str(entry.get("digest")))):
            raise self._damaged()
        return self.store / "blobs" / f"sha256-{digest[1]}"

    def _damaged(self) -> DraftlightError:
        return DraftlightError(f"{self.manifest} is damaged. Pull the model again with Ollama.")


def stores() -> list[Path]:
    if chosen := os.environ.get("OLLAMA_MODELS", "").strip().strip("\"'"):
        return [Path(os.path.expanduser(chosen)).absolute()]  # noqa: PTH111 - it leaves an unknown ~user alone
    return [Path.home() / ".ollama" / "models", *map(Path, SERVICE_FOLDERS)]


def ollama_models() -> list[OllamaModel]:
    models: dict[str, OllamaModel] = {}
    for store in stores():
        for layout in LAYOUTS:
            with contextlib.suppress(OSError):  # the service's folder may be closed to this user
                for manifest in (store / layout).glob("*/*/*/[!.]*"):
                    *path, tag = manifest.relative_to(store / layout).parts
                    name = f"{PREFIX}{OWN_HOST.sub('', '/'.join(path))}:{tag}"
                    models.setdefault(name, OllamaModel(name, store, manifest))
    return [models[name] for name in sorted(models)]


def find_ollama_model(name: str) -> OllamaModel:
    """Follows Ollama, in which letter case does not count and the tag is `latest` unless one is given."""
    if name.endswith(DRAFT_SUFFIX):
        if drafts := find_ollama_model(name.removesuffix(DRAFT_SUFFIX)).drafts():
            return drafts[0]
        raise DraftlightError(f"{name.removesuffix(DRAFT_SUFFIX)} has no draft layer in Ollama's library.")
    wanted = OWN_HOST.sub("", name.removeprefix(PREFIX).lstrip("/")).removeprefix("library/").lower()
    models = {model.name.removeprefix(PREFIX).lower(): model for model in ollama_models()}
    tagged = [model for each, model in models.items() if each.rpartition(":")[0] == wanted]
    if model := models.get(wanted) or models.get(f"{wanted}:latest"):
        return model
    if len(tagged) == 1:
        return tagged[0]
    if models:
        names = ", ".join(model.name for model in tagged or models.values())
        raise DraftlightError(f"{name} is not in Ollama's library, which has {names}.")
    raise DraftlightError(
        f"{name} was not found: there are no readable Ollama models in {stores()[0]}. "
        "If they are kept elsewhere, set OLLAMA_MODELS."
    )
