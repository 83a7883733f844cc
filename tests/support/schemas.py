"""Twenty schemas of the kinds that clients send, each with a request that suits it."""

TEXT, WHOLE, NUMBER, FLAG = ({"type": kind} for kind in ("string", "integer", "number", "boolean"))


def record(optional=(), **properties):
    required = [name for name in properties if name not in optional]
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def listed(items, least=0, most=None):
    return {"type": "array", "items": items, "minItems": least} | ({"maxItems": most} if most else {})


def among(*choices):
    return {"type": "string", "enum": list(choices)}


def between(least, most, kind="integer"):
    return {"type": kind, "minimum": least, "maximum": most}


def formatted(name):
    return {"type": "string", "format": name}


def matching(pattern):
    return {"type": "string", "pattern": pattern}


def or_null(schema):
    return {"anyOf": [schema, {"type": "null"}]}


SCHEMAS = {
    "person": (
        "Extract the person: Marta Kowalska, 41, is a marine biologist who lives in Gdansk.",
        record(full_name=TEXT, age=WHOLE, occupation=TEXT, city=TEXT),
    ),
    "sentiment": (
        "Judge this review: The battery died after two days and support never answered.",
        record(
            sentiment=among("positive", "neutral", "negative"),
            confidence=between(0, 1, "number"),
            reason=TEXT,
        ),
    ),
    "event": (
        "Make a calendar entry: Alice and Bob go to the science fair on 12 March 2027 at 10:30.",
        record(
            title=TEXT, date=formatted("date"), start=matching(r"^\d{2}:\d{2}$"), participants=listed(TEXT)
        ),
    ),
    "recipe": (
        "Give a short recipe for pancakes.",
        record(
            name=TEXT,
            servings=between(1, 12),
            ingredients=listed(record(item=TEXT, amount=NUMBER, unit=among("g", "ml", "piece")), 2, 5),
        ),
    ),
    "steps": (
        "Solve 8x + 7 = -23 step by step.",
        record(steps=listed(record(explanation=TEXT, output=TEXT), 1, 4), final_answer=TEXT),
    ),
    "invoice": (
        "Invoice INV-2041 from Acme: 3 bolts at 0.40 and 2 hinges at 5.25, in euros, not yet paid.",
        record(
            number=matching(r"^INV-[0-9]{4}$"),
            vendor=TEXT,
            currency=among("EUR", "USD", "GBP"),
            lines=listed(record(product=TEXT, quantity=WHOLE, unit_price=NUMBER), 1, 4),
            paid=FLAG,
        ),
    ),
    "contact": (
        "Read this card: Tom Reed, tom@example.com, 14 Mill Lane, Leeds.",
        record(
            name=TEXT, email=formatted("email"), phone=or_null(TEXT), address=record(street=TEXT, city=TEXT)
        ),
    ),
    "entities": (
        "List the entities: Marie Curie moved from Warsaw to Paris and worked at the Sorbonne.",
        record(entities=listed(record(text=TEXT, kind=among("person", "place", "organisation")), 1, 6)),
    ),
    "countries": (
        "Name three countries of South America with their capitals.",
        listed(record(country=TEXT, capital=TEXT, landlocked=FLAG), 3, 3),
    ),
    "tree": (
        "Draw up a small company's organisation chart.",
        {
            "$defs": {"unit": record(name=TEXT, children=listed({"$ref": "#/$defs/unit"}, 0, 2))},
            **record(root={"$ref": "#/$defs/unit"}),
        },
    ),
    "action": (
        "Choose the next action for this user: Please email Sam that I will be late.",
        record(
            action={
                "anyOf": [
                    record(type={"const": "search"}, query=TEXT),
                    record(type={"const": "email"}, recipient=TEXT, body=TEXT),
                ]
            }
        ),
    ),
    "quiz": (
        "Write a quiz question about the planets.",
        record(question=TEXT, options=listed(TEXT, 4, 4), correct_index=between(0, 3)),
    ),
    "ticket": (
        "File a ticket: the login page gives an error 500 on Safari since Monday.",
        record(
            title={"type": "string", "maxLength": 60},
            priority=among("low", "medium", "high"),
            labels=listed(TEXT, 0, 3),
            assignee={"type": ["string", "null"]},
            optional=["labels", "assignee"],
        ),
    ),
    "place": (
        "Where is the Eiffel Tower? Give its latitude and longitude.",
        record(
            name=TEXT,
            coordinates={
                "type": "array",
                "prefixItems": [between(-90, 90, "number"), between(-180, 180, "number")],
                "items": False,
                "minItems": 2,
            },
        ),
    ),
    "counts": (
        "Count the fruit: two apples, five pears and one melon.",
        {"type": "object", "additionalProperties": WHOLE, "minProperties": 1},
    ),
    "translation": (
        "Translate 'Good morning, friend' into French, German and Chinese.",
        record(french=TEXT, german=TEXT, chinese=TEXT),
    ),
    "function": (
        "Write a Python function that reverses a string.",
        record(language={"const": "python"}, function_name=matching("^[a-z_]+$"), code=TEXT),
    ),
    "summary": (
        "Summarise why the sky is blue.",
        record(headline=TEXT, summary={"type": "string", "minLength": 40}, keywords=listed(TEXT, 2, 4)),
    ),
    "config": (
        "Configure a web server on port 8080 with TLS off and warnings logged.",
        record(
            server=record(host=formatted("ipv4"), port=between(1, 65535), tls=FLAG),
            logging=record(
                level=among("debug", "info", "warning", "error"), rotate_days=WHOLE | {"multipleOf": 7}
            ),
        ),
    ),
    "any object": ("Describe a bicycle in JSON, in three fields.", {"type": "object"}),
}
