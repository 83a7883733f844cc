"""The schemas within the limits that cost most to enforce, each as a function that gives its `Structure`."""

from draftlight_backend.structure import Structure
from draftlight_models.text.message import Tool

from .schemas import TEXT, WHOLE, among, between, formatted, listed, matching, or_null, record


def to(name):
    return {"$ref": f"#/$defs/{name}"}


def wide(count, part=lambda n: TEXT, required=False):
    properties = {f"p{n}": part(n) for n in range(count)}
    return record(() if required else properties, **properties)


def chain(length, link, last):
    definitions = {f"{n}": link(to(n + 1)) for n in range(length)} | {f"{length}": last}
    return {"$defs": definitions, **to(0)}


def nested(depth, wrap, inner):
    return wrap(nested(depth - 1, wrap, inner)) if depth else inner


def choice_of_keys(prefix, count):
    return {
        "anyOf": [{"properties": {f"{prefix}{n}": WHOLE}, "required": [f"{prefix}{n}"]} for n in range(count)]
    }


def scrambled(count, length):
    return [f"{n * 2654435761 % 2**32:08x}"[:length] for n in range(count)]


NODE = {"$defs": {"node": record(parent=to("node"), name=TEXT)}, **to("node")}
LONG = {"const": "the quick brown fox " * 5000}
SCHEMAS = {
    "a node that holds itself": lambda: NODE,
    "a const of 100,000 characters": lambda: LONG,
    "a const of 250,000 characters": lambda: {"const": "".join(scrambled(31_000, 8))},
    "a const of 15,000 characters": lambda: {"const": "".join(scrambled(1875, 8))},
    "a const list of 40,000 numbers": lambda: {"const": [n % 9973 for n in range(40_000)]},
    "an enum of 20,000 texts": lambda: among(*scrambled(20_000, 8)),
    "an enum of 36,000 numbers": lambda: {"enum": list(range(36_000))},
    "an enum of 12,000 objects": lambda: {"enum": [{f"k{n}": n} for n in range(12_000)]},
    "501 optional properties": lambda: wide(501),
    "5,000 optional properties": lambda: wide(5000),
    "5,000 required properties": lambda: wide(5000, required=True),
    "5,000 optional properties, and others": lambda: wide(5000) | {"additionalProperties": True},
    "5,000 different lengths": lambda: wide(5000, lambda n: TEXT | {"maxLength": n + 1}),
    "5,000 different ranges": lambda: wide(5000, lambda n: {"maximum": n * 7919 + 0.12345}),
    "4,000 different patterns": lambda: wide(4000, lambda n: matching(rf"^\p{{L}}+{n}$")),
    "4,000 addresses": lambda: wide(4000, lambda n: {"format": "uri", "maxLength": 100 + n}),
    "2,000 properties, one at least": lambda: wide(2000) | {"minProperties": 1},
    "3,000 patterns for keys": lambda: {"patternProperties": {f"^{n}x$": TEXT for n in range(3000)}},
    "lists 63 deep": lambda: nested(63, lambda inner: listed(inner, 1), {}),
    "lists of 1,000, 60 deep": lambda: nested(60, lambda inner: listed(inner, 1000, 1000), {"const": 1}),
    "a billion items at least": lambda: listed({"const": 1}, 10**9),
    "999,999 items at most": lambda: listed(WHOLE, 1, 999_999),
    "60,000 places in a list": lambda: {"type": "array", "prefixItems": [{}] * 60_000},
    "a billion characters at least": lambda: TEXT | {"minLength": 10**9},
    "a pattern of a billion letters": lambda: matching("^((a{1000}){1000}){1000}$"),
    "a pattern with 2^200 states": lambda: matching("^[a-z ]*[a-m][a-z ]{200}$"),
    "a pattern of nested counts": lambda: matching(r"^((\w{1,50} ?){1,50},?){1,50}$"),
    "a pattern of 40,000 classes": lambda: matching(r"\p{L}" * 40_000),
    "a pattern of 1,000 classes": lambda: matching(r"\p{L}" * 1000),
    "a pattern of 25,000 words": lambda: matching("|".join(scrambled(25_000, 8))),
    "5,000 references in a chain": lambda: chain(5000, lambda rest: rest, TEXT),
    "2,000 objects in a chain": lambda: chain(2000, lambda rest: record(a=rest), TEXT),
    "60 references that each double": lambda: chain(60, lambda rest: record(a=rest, b=rest), LONG),
    "60 allOf that each double": lambda: chain(60, lambda rest: {"allOf": [rest, rest]}, record(a=LONG)),
    "references to each of 25 levels": lambda: {
        "anyOf": [{"$ref": "#/$defs/top" + "/items" * n} for n in range(25)],
        "$defs": {"top": nested(25, listed, {"prefixItems": [{}] * 55_000})},
    },
    "an ambiguous recursion": lambda: {"anyOf": [listed({"$ref": "#"}, n % 3, n + 3) for n in range(2000)]},
    "anyOf 3,000 objects": lambda: choice_of_keys("a", 3000),
    "oneOf 3,000 objects": lambda: {"oneOf": choice_of_keys("a", 3000)["anyOf"]},
    "allOf 20 anyOf": lambda: {"allOf": [choice_of_keys(f"k{n}_", 10) for n in range(20)]},
    "a long const beside 1,500 choices": lambda: {"allOf": [record(a=LONG), choice_of_keys("b", 1500)]},
    "one schema counts, and one has the const": lambda: {
        "allOf": [listed(LONG), {"minItems": 9000, "prefixItems": [{}]}]
    },
}


def tools(count, parameters, strict):
    return Structure(
        tools=tuple(Tool(f"f{n}", "", parameters(n), strict) for n in range(count)), must_call=True
    )


def usual_parameters(number):
    fields = {
        "path": TEXT | {"maxLength": 100 + number},
        "id": matching(f"^t{number}-[0-9a-f]{{8}}$"),
        "link": formatted("uri"),
        "mode": among("read", "write", f"mode{number}"),
        "limit": or_null(between(1, 10 + number)),
        "tags": listed(record(key=TEXT, value=TEXT), 0, 20),
    }
    return record(list(fields)[2:], **fields)


STRUCTURES = {
    **{
        name: lambda strict, schema=schema: Structure(schema(), strict=strict)
        for name, schema in SCHEMAS.items()
    },
    "256 tools with 4,096 different lengths": lambda strict: tools(
        256, lambda t: wide(16, lambda n: TEXT | {"maxLength": t * 16 + n}), strict
    ),
    "256 usual tools": lambda strict: tools(256, usual_parameters, strict),
    "256 tools that combine": lambda strict: tools(
        256, lambda t: {"allOf": [choice_of_keys(f"{t}{key}", 3) for key in "abcd"]}, strict
    ),
    "a tool of 5,000 optional properties": lambda strict: tools(1, lambda t: wide(5000), strict),
    "25,000 choices": lambda strict: Structure(pattern="|".join(scrambled(25_000, 8))),
}
