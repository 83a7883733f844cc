"""A variant is one of the GGUF models in a repository or folder. They usually differ only in their types."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from draftlight_models.errors import DraftlightError
from draftlight_models.progress import size_in_words
from draftlight_models.readers.gguf.parts import NUMBERED, first_parts, part_names

TYPE_IN_NAME = re.compile(
    r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q\d(?:_[A-Z0-9]{1,3})+|BF16|FP?16|FP?32|[MN][XV]FP4)(?![A-Z0-9])"
)
# Projectors and importance matrices come with a model. A quantised model's name may say "imatrix".
UNUSED = re.compile(r"MMPROJ|^(EAGLE3|IMATRIX)[-_.]|^(?!.*Q\d_).*IMATRIX")
PROJECTOR_TYPES = ("BF16", "F16", "Q8_0")  # the best first; float32 only doubles the download
DRAFTER = re.compile(r"(MTP|DFLASH2?|DSPARK)[-_.]")


@dataclass(frozen=True)
class Variant:
    label: str  # its type if no other variant has that, or else its first file
    files: tuple[str, ...]
    size: int  # in bytes

    @property
    def type(self) -> str | None:
        return type_in_name(self.files[0])

    @property
    def is_drafter(self) -> bool:
        """Such a file lies among its model's, so only its own name selects it."""
        return _names_drafter(self.files[0])

    @property
    def model(self) -> str:
        """Gives what its file's name has in common with the other types of the same model."""
        stem = PurePosixPath(NUMBERED.sub(r"\3", self.files[0])).stem.upper()
        return re.sub(r"[\W_]", "", TYPE_IN_NAME.sub("", stem))


class SeveralVariants(DraftlightError):
    """The user has to say which one is meant. `choices` holds them by the names that would say so."""

    def __init__(self, place: str, choices: Mapping[str, Variant]) -> None:
        example = next((name for name, each in choices.items() if each.type == "Q4_K_M"), next(iter(choices)))
        super().__init__(
            f"{place} has {len(choices)} GGUF models: {_in_words(list(choices.values()))}. "
            f"Name one, as in {example}"
        )
        self.place = place
        self.choices = choices


def type_in_name(file: str) -> str | None:
    found = TYPE_IN_NAME.findall(NUMBERED.sub("", file).upper())
    return found[-1] if found else None


def _is_unused(file: str) -> bool:
    return bool(UNUSED.search(PurePosixPath(file).name.upper()))


def _names_drafter(file: str) -> bool:
    return bool(DRAFTER.match(PurePosixPath(file).name.upper()))


def is_projector(file: str) -> bool:
    return "MMPROJ" in (name := PurePosixPath(file).name.upper()) and name.endswith(".GGUF")


def projectors_for(model_file: str, files: Collection[str]) -> list[str]:
    """Lists the likeliest first. One that is named after another model among the files is left out."""
    own = Variant("", (model_file,), 0).model
    others = {each.model for each in variants_among(dict.fromkeys(files, 0))} - {own}

    def named(file: str) -> str:
        return re.sub("MMPROJ|MODEL", "", Variant("", (file,), 0).model)

    def rank(file: str) -> tuple[bool, int]:
        kind = type_in_name(file)
        return named(file) != own, (*PROJECTOR_TYPES, kind).index(kind)

    return sorted((file for file in files if is_projector(file) and named(file) not in others), key=rank)


def titles_of(variants: Sequence[Variant]) -> list[str]:
    """Types tell the files of one model apart. Different models go by their files' names."""
    is_one_model = len({each.model for each in variants}) == 1
    return [each.label if is_one_model else each.files[0] for each in variants]


def variants_among(sizes: Mapping[str, int]) -> list[Variant]:
    """Groups files, given by name and size, into variants. The smallest comes first."""
    firsts = first_parts(sizes)
    # Some repositories offer the same model both whole and in parts.
    firsts = [name for name in firsts if not NUMBERED.search(name) or NUMBERED.sub(r"\3", name) not in sizes]
    firsts = [name for name in firsts if not _is_unused(name)]
    types = Counter(type_in_name(name) for name in firsts if not _names_drafter(name))
    variants = []
    for first in firsts:
        kind = None if _names_drafter(first) else type_in_name(first)
        files = tuple(part_names(first))
        size = sum(sizes.get(name, 0) for name in files)
        variants.append(Variant(kind if kind and types[kind] == 1 else first, files, size))
    return sorted(variants, key=lambda each: each.size)


def variants_in(folder: Path) -> list[Variant]:
    try:
        files = [path for path in folder.iterdir() if path.suffix.lower() == ".gguf" and path.is_file()]
        return variants_among({path.name: path.stat().st_size for path in files})
    except OSError as error:
        raise DraftlightError(f"Cannot open {folder}: {error.strerror}.") from error


def matching(variants: Sequence[Variant], wanted: str | None) -> list[Variant]:
    """Takes a type in either letter case, or the name of any of a variant's files."""
    if not wanted:
        return [each for each in variants if not each.is_drafter]
    if exact := [each for each in variants if wanted in each.files]:
        return exact

    def is_named(file: str) -> bool:
        names = (file, NUMBERED.sub(r"\3", file))
        return any(wanted in (name, PurePosixPath(name).name) for name in names)

    of_type = [each for each in matching(variants, None) if each.type == wanted.upper()]
    return [each for each in variants if each in of_type or any(map(is_named, each.files))]


def closest(variants: Sequence[Variant], wanted: str | None) -> list[Variant]:
    """Where a repository has no file of a type, Unsloth's mixture of that name stands for it."""
    return matching(variants, wanted) or matching(variants, f"UD-{wanted}")


def no_such_variant(place: str, wanted: str, variants: Sequence[Variant]) -> DraftlightError:
    if _is_unused(wanted):
        return DraftlightError(
            f"{wanted} is a vision projector, an EAGLE drafter or an importance matrix, not a model."
        )
    if not variants:
        return DraftlightError(
            f"{place} has no GGUF files of a model. Leave out ':{wanted}', or name a GGUF repository."
        )
    return DraftlightError(
        f"{place} has no {wanted}. It has {_in_words(matching(variants, None) or variants)}."
    )


def _in_words(variants: Sequence[Variant]) -> str:
    sizes = (size_in_words(each.size) for each in variants)
    return ", ".join(f"{title} ({size})" for title, size in zip(titles_of(variants), sizes, strict=True))
