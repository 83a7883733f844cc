"""This protocol says what loading needs from a model's files, whatever their format."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Protocol

from draftlight_models.config.spec import GenerationDefaults, ModelSpec
from draftlight_models.text.template import TemplateSource
from draftlight_models.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from draftlight_models.network.tower import TowerWeights
    from draftlight_models.weights.checkpoint import Weights


class ModelReader(Protocol):
    """Only the methods for weights need those to be on disk, and only `weights` and `tower` bring torch."""

    def spec(self) -> ModelSpec: ...

    def tokenizer(self) -> Tokenizer: ...

    def pieces(self) -> Mapping[int, str]:
        """Gives the tokenizer's pieces, where possible without the cost of building it."""

    def template(self) -> TemplateSource: ...

    def defaults(self) -> GenerationDefaults: ...

    def check_weights(self) -> None:
        """Refuses files that are cut short or only partly written. It reads little of them."""

    def weights(self) -> "Weights": ...

    def tower(self) -> "TowerWeights":
        """Call it only if the spec has a vision tower."""

    def notices(self) -> tuple[str, ...]:
        """Says what of the files is not used as it stands."""
