"""These are the kinds of field that the bodies of all protocols are made of."""

from itertools import groupby
from typing import Annotated, Any

import pydantic_core
from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, model_validator

from draftlight.settings import MAX_STOP_LENGTH, MAX_STOPS
from draftlight.validation import Items, StrictModel, or_else
from draftlight_backend.structure import BadSchema, checked_json
from draftlight_models.text.schemas.reading import KINDS

from .images import IMAGE_PARTS, RequestImages

Json = dict[str, Any]
TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text")


def without_nulls(value: object) -> object:
    return {k: v for k, v in value.items() if v is not None} if isinstance(value, dict) else value


class ApiModel(StrictModel):
    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, value: object) -> object:
        return without_nulls(value)


def only_types(*kinds: str) -> AfterValidator:
    def check(kind: str) -> str:
        if kind not in kinds:
            raise ValueError(f"is {kind[:100]!r}, which is not supported")
        return kind

    return AfterValidator(check)


def read_arguments(written: str) -> Any:
    """A model's broken call must not stop its chat, but templates take only an object."""
    try:
        return pydantic_core.from_json(written or "{}")
    except ValueError as error:
        if str(error).startswith("EOF") and written.lstrip().startswith("{"):  # it was cut off
            return pydantic_core.from_json(written, allow_partial="trailing-strings")
        return {"arguments": written}


def _arguments(given: object) -> object:
    arguments = read_arguments(given) if isinstance(given, str) else given or {}
    try:
        checked_json(arguments, "it")
    except BadSchema as error:
        raise ValueError(f"cannot be used: {error}".removesuffix(".")) from error
    return arguments


def _joined(content: object, info: ValidationInfo) -> object:
    """Line breaks part the texts, but not an image from its neighbours."""
    if not isinstance(content, list):
        return content
    runs = groupby(content, lambda part: isinstance(part, dict) and part.get("type") in IMAGE_PARTS)
    images = info.context
    assert isinstance(images, RequestImages)
    return "".join(
        "".join(map(images.mark, run)) if is_image else "\n".join(map(_text_of_part, run))
        for is_image, run in runs
    )


def _text_of_part(part: object) -> str:
    match part:
        case {"type": kind, "text": str(words)} if kind in TEXT_PARTS:
            return words
        case {"type": "refusal", "refusal": str(words)}:
            return words
        case {"type": str(kind)} if kind not in (*TEXT_PARTS, "refusal"):
            raise ValueError(f"has a part of the type {kind[:100]!r}, and only text and images are supported")
    raise ValueError('should have parts such as {"type": "text", "text": "…"}')


def _object_schema(schema: object) -> object:
    if isinstance(schema, dict) and schema.get("type") in tuple(KINDS - {"object"}):
        raise ValueError("should be the schema of an object")
    return schema or {"type": "object", "properties": {}}


Words = Annotated[str, BeforeValidator(_joined)]  # a text, or a list of parts that are texts and images
Arguments = Annotated[Json, BeforeValidator(_arguments), Field(default_factory=dict)]
Parameters = Annotated[
    Json, BeforeValidator(_object_schema), Field(default_factory=dict, validate_default=True)
]
Options = Annotated[Json, BeforeValidator(without_nulls), Field(default_factory=dict)]
Stops = Annotated[
    Items[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]],
    Field(max_length=MAX_STOPS),
    BeforeValidator(lambda given: given if isinstance(given, list) else [given]),
    or_else(f"should be at most {MAX_STOPS} texts of at most {MAX_STOP_LENGTH} characters each"),
]
