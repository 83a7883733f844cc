"""This reads a whole model from a GGUF file alone."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from typing import TYPE_CHECKING, NamedTuple

from draftlight_models.config.drafters import DrafterSpec
from draftlight_models.config.spec import GenerationDefaults, ModelSpec, sampling_defaults, token_ids
from draftlight_models.config.vision import CANNOT_SEE
from draftlight_models.errors import Cancelled, DraftlightError, HubUnreachable
from draftlight_models.text.template import TemplateSource
from draftlight_models.text.tokenizer import Tokenizer

from ..templates import written_out
from ..unwritten import Extent, refuse_unwritten
from .architectures import architecture_of
from .drafters import holds_drafter, read_drafter
from .header import Header, TensorInfo, read_header
from .names import find_tensors
from .ollama_dialect import in_usual_terms, is_ollamas_gemma3, stand_in_template
from .ollama_head import with_head_as_blocks
from .parts import Part
from .pre_tokenizers import lacks_pre_tokenizer
from .projector import vision_of
from .settings import SAMPLING_KEYS, spec_of
from .storage import storage_of
from .tokenizer import build_tokenizer
from .vocabulary import Vocabulary, read_vocabulary

if TYPE_CHECKING:
    from .tensors import GgufTower, GgufWeights

OWN_TOWER = (
    "Its vision tower is in Ollama's older layout, which Draftlight cannot read. Download the model's GGUF "
    "file from Hugging Face instead."
)
CHOOSE_A_CHAT_MODEL = "Choose the model's instruct or chat version, or a newer conversion of it."
IN_OLLAMAS_FORMAT = (
    "If Ollama chats with it, that is by a template in Ollama's own language, which Draftlight cannot read. "
    "Download the model's GGUF file from Hugging Face instead."
)


class Modelfile(NamedTuple):
    """Ollama keeps these settings beside a model's file. They go before the file's own."""

    sampling: dict[str, float]
    stops: tuple[str, ...]
    system: str


class GgufReader:
    def __init__(
        self, parts: Sequence[Part], modelfile: Modelfile | None = None, projectors: Sequence[Part] = ()
    ) -> None:
        """Reads and checks the headers. Of the projectors, it takes the first that suits the model."""
        self._label = parts[0].label
        self._modelfile = modelfile
        header = joined = _joined_header(parts)
        self._stored = list(header.tensors.values())
        self._architecture = architecture_of(header.metadata, self._label)
        family = self._architecture.family
        try:
            self._header = header = in_usual_terms(with_head_as_blocks(header))
            spec: ModelSpec
            if holds_drafter(header):
                spec, self._tensors = read_drafter(header, family)
            else:
                spec = spec_of(header, family)
                self._tensors = find_tensors(header, spec, family)
        except DraftlightError as error:
            raise DraftlightError(f"{error} ({self._label})") from None
        self._spec = replace(spec, storage=storage_of(spec, self._tensors, header.metadata))
        self._stand_in = stand_in_template(header, in_library=modelfile is not None)
        self.projector: Part | None = None
        self._tower: dict[str, TensorInfo] = {}
        self._why_blind = OWN_TOWER * any(name.startswith("v.") for name in joined.tensors)
        for part in () if isinstance(spec, DrafterSpec) else projectors:
            if self._take_projector(part):
                break

    def _take_projector(self, part: Part) -> bool:
        try:
            header = read_header(part)
            self._spec = replace(self._spec, vision=vision_of(header, self._header.metadata, self._spec))
        except (Cancelled, HubUnreachable):
            raise
        except DraftlightError as error:
            self._why_blind = f"{error} ({part.label})"
            return False
        self.projector, self._tower, self._why_blind = part, header.tensors, ""
        return True

    def tower(self) -> "GgufTower":
        from .tensors import GgufTower

        assert self.projector and self._spec.vision
        extents = [Extent(each.offset, each.offset + each.size, each.shape) for each in self._tower.values()]
        refuse_unwritten(self.projector.path, self.projector.label, extents)
        return GgufTower(self._tower, self._spec.vision.width)

    def spec(self) -> ModelSpec:
        return self._spec

    def tokenizer(self) -> Tokenizer:
        vocabulary = self._vocabulary
        with self._naming_the_file():
            return build_tokenizer(vocabulary)

    def pieces(self) -> Mapping[int, str]:
        """A trained drafter uses its target's tokens."""
        return {} if isinstance(self._spec, DrafterSpec) else self._vocabulary.pieces()

    def template(self) -> TemplateSource:
        text = self._stand_in or self._header.metadata.get("tokenizer.chat_template")
        if not isinstance(text, str) or not text:
            advice = IN_OLLAMAS_FORMAT if self._modelfile else CHOOSE_A_CHAT_MODEL
            raise DraftlightError(f"{self._label} has no chat template. {advice}")
        return TemplateSource(
            written_out(text, self._label),
            self._vocabulary.named_tokens(),
            self._label,
            adds_start=True,
            stops=self._modelfile.stops if self._modelfile else (),
            system=self._modelfile.system if self._modelfile else "",
        )

    def defaults(self) -> GenerationDefaults:
        metadata = self._header.metadata
        sampling = sampling_defaults(metadata, SAMPLING_KEYS)
        if self._modelfile:
            sampling |= self._modelfile.sampling
        suppressed = token_ids(metadata.get("tokenizer.ggml.suppress_tokens"))
        return GenerationDefaults(self._vocabulary.end_tokens(), sampling, suppressed)

    def check_weights(self) -> None:
        for part, tensors in groupby(self._stored, lambda tensor: tensor.part):
            extents = [Extent(each.offset, each.offset + each.size, each.shape) for each in tensors]
            refuse_unwritten(part.path, part.label, extents)

    def weights(self) -> "GgufWeights":
        from .tensors import GgufWeights

        self.check_weights()
        return GgufWeights(self._tensors, self._architecture)

    def notices(self) -> tuple[str, ...]:
        notices = [f"{CANNOT_SEE} {self._why_blind}"] if self._why_blind else []
        if lacks_pre_tokenizer(self._header.metadata):
            notices.append(
                f"{self._label} does not name its pre-tokenizer, so llama.cpp's general one is used."
            )
        elif self._stand_in:
            notices.append(
                f"{self._label} has no chat template, so Draftlight uses its own for Gemma's turns."
            )
        return tuple(notices)

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        with self._naming_the_file():
            # Ollama's Gemma 3 lists the token for an image, which has no embedding.
            kept = self._spec.vocab_rows if is_ollamas_gemma3(self._header) else None
            vocabulary = read_vocabulary(self._header.metadata, kept)
            if (tokens := max(vocabulary.pieces(), default=-1) + 1) not in range(
                1, self._spec.vocab_rows + 1
            ):
                raise DraftlightError(f"There are {tokens} tokens for {self._spec.vocab_rows} embeddings.")
        return vocabulary

    @contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except DraftlightError as error:
            raise DraftlightError(f"{error} ({self._label})") from None
        except Exception as error:  # the tokenizers package raises plain Exception
            raise DraftlightError(f"Cannot read the tokenizer in {self._label}: {error}") from error


def _joined_header(parts: Sequence[Part]) -> Header:
    """The first part has the settings. Each has some of the tensors, and says which part it is."""
    headers = [read_header(part) for part in parts]
    tensors: dict[str, TensorInfo] = {}
    for number, (part, header) in enumerate(zip(parts, headers, strict=True)):
        stated_number = header.metadata.get("split.no", 0)
        stated_count = header.metadata.get("split.count") or 1
        if (stated_number, stated_count) != (number, len(parts)):
            raise DraftlightError(
                f"{part.label} is one part of a split model, but its name does not say which. The parts "
                "must keep their names, which end as in -00001-of-00003.gguf."
            )
        if tensors.keys() & header.tensors.keys():
            raise DraftlightError(f"{part.label} and {parts[0].label} are not parts of the same model.")
        tensors |= header.tensors
    return Header(headers[0].metadata, tensors)
