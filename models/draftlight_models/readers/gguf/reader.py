"""This reads a whole model from a GGUF file alone."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from draftlight_models.config.spec import GenerationDefaults, ModelSpec, token_ids
from draftlight_models.errors import DraftlightError
from draftlight_models.text.template import TemplateSource
from draftlight_models.text.tokenizer import Tokenizer

from .architectures import architecture_of
from .header import Header, TensorInfo, read_header
from .names import find_tensors
from .ollama_dialect import in_usual_terms, is_ollamas_gemma3, stand_in_template
from .parts import Part
from .settings import sampling_of, spec_of
from .storage import storage_of
from .tokenizer import build_tokenizer
from .vocabulary import Vocabulary, read_vocabulary

if TYPE_CHECKING:
    from .tensors import GgufWeights


class GgufReader:
    def __init__(self, parts: Sequence[Part], sampling: Mapping[str, float] | None = None) -> None:
        """Reads and checks the headers. `sampling` overrides the file's own defaults."""
        self._label = parts[0].label
        header = _joined_header(parts)
        self._architecture = architecture_of(header.metadata, self._label)
        family = self._architecture.family
        try:
            self._header = header = in_usual_terms(header)
            spec = spec_of(header, family)
            self._tensors = find_tensors(header, spec, family)
        except DraftlightError as error:
            raise DraftlightError(f"{error} ({self._label})") from None
        self._spec = replace(spec, storage=storage_of(spec, self._tensors, header.metadata))
        self._sampling = sampling_of(self._header.metadata) | dict(sampling or {})

    def spec(self) -> ModelSpec:
        return self._spec

    def tokenizer(self) -> Tokenizer:
        vocabulary = self._vocabulary
        with self._naming_the_file():
            return build_tokenizer(vocabulary)

    def pieces(self) -> Mapping[int, str]:
        return self._vocabulary.pieces()

    def template(self) -> TemplateSource:
        text = stand_in_template(self._header) or self._header.metadata.get("tokenizer.chat_template")
        if not isinstance(text, str) or not text:
            raise DraftlightError(
                f"{self._label} has no chat template. Choose the model's instruct or chat version, "
                "or a newer conversion of it."
            )
        return TemplateSource(text, self._vocabulary.named_tokens(), self._label, adds_start=True)

    def defaults(self) -> GenerationDefaults:
        suppressed = token_ids(self._header.metadata.get("tokenizer.ggml.suppress_tokens"))
        return GenerationDefaults(self._vocabulary.end_tokens(), self._sampling, suppressed)

    def weights(self) -> "GgufWeights":
        from .tensors import GgufWeights

        return GgufWeights(self._tensors, self._architecture)

    def template_has(self, text: str) -> bool:
        return text in str(self._header.metadata.get("tokenizer.chat_template"))

    def notices(self) -> tuple[str, ...]:
        metadata = self._header.metadata
        if metadata.get("tokenizer.ggml.model") == "gpt2" and not metadata.get("tokenizer.ggml.pre"):
            return (f"{self._label} is too old to name its pre-tokenizer, so its replies may be worse.",)
        if stand_in_template(self._header):
            return (f"{self._label} has no chat template, so Draftlight uses its own for Gemma's turns.",)
        return ()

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
