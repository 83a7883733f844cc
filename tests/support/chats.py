"""Chats to store and export: seeded ones, and the one that the committed fixtures hold."""

from dataclasses import replace
from pathlib import Path

from draftlight.chats.records import (
    Attachment,
    ChatPreset,
    ChatRecord,
    RoundRecord,
    Setup,
    Turn,
    Unsent,
    UnsentFile,
)
from draftlight_backend.events import Stats, Token
from draftlight_backend.requests import RULES
from draftlight_backend.traces import Alternative, Candidate, Guess, Trace
from draftlight_models.images import read_image

TINY_GIF = "47494638396101000100800000ff00000000002c00000000010001000002024401003b"
FIXTURES = Path(__file__).parents[1] / "app" / "chats" / "fixtures"
PIECES = ("", " the", "Zoë", "猫", "🦊", "\n", "\r\n", "\0", "'", '"', "\\", "<b>", "\u2028", "\ufeff", "12")
ORIGINS = ("accepted", "resampled", "bonus", "plain", "chosen")
ENDINGS = ("stop", "length", "cancelled", "failed", "interrupted")


def contents(chat):
    """Records compare by identity, so tests compare these."""
    return vars(chat) | {"turns": [(turn_id, vars(turn)) for turn_id, turn in chat.turns.items()]}


def without_traces(chat):
    turns = {
        turn.id: replace(turn, tokens=[replace(token, trace=None) for token in turn.tokens])
        for turn in chat.turns.values()
    }
    return replace(chat, turns=turns)


def add_turn(chat, message, answer="", **fields):
    tokens = [Token(1, answer, "plain")] if answer else []
    turn = Turn(message, **{"parent": chat.leaf, "tokens": tokens, "ending": "stop"} | fields)
    chat.turns[turn.id], chat.leaf = turn, turn.id
    return turn


def random_text(rng):
    return "".join(rng.choices(PIECES, k=rng.randrange(4)))


def random_share(rng):
    return rng.choice([rng.random(), rng.random() ** 40, 0.0, 1.0, 5e-324])


def random_trace(rng):
    def maybe(value):
        return rng.choice([value, None])

    def top():
        count = rng.choice([0, 1, 8])
        return tuple(Candidate(random_text(rng), random_share(rng), token_id()) for _ in range(count))

    def token_id():
        return maybe(rng.randrange(2**18))

    guess = Guess(random_text(rng), rng.random(), random_share(rng), rng.random(), maybe(rng.gauss(0, 3)))
    guess = guess._replace(id=token_id())
    return Trace(
        *(rng.randrange(99), rng.choice(["model", "lookup", None]), rng.choice(RULES), rng.random()),
        *(rng.random() < 0.5, random_text(rng), random_share(rng), maybe(rng.random())),
        *(maybe(rng.gauss(0, 3)), maybe(guess), maybe(rng.random()), top(), top(), top(), random_text(rng)),
        tuple(
            Alternative(random_text(rng), rng.choice(["model", "mtp"]), rng.random() < 0.3, token_id())
            for _ in range(rng.choice([0, 0, 1, 3]))
        ),
    )


def random_tokens(rng, count, traced=0.9):
    def trace():
        return random_trace(rng) if rng.random() < traced else None

    return [
        Token(rng.randrange(2**18), random_text(rng), rng.choice(ORIGINS), (), trace(), rng.random() < 0.3)
        for _ in range(count)
    ]


def random_chat(rng):
    chat = ChatRecord(random_text(rng), rng.choice([None, random_text(rng)]), updated=rng.uniform(0, 2e9))
    for _ in range(rng.randrange(6)):
        add_turn(
            chat,
            random_text(rng),
            parent=rng.choice([None, *chat.turns]),
            attachments=tuple(
                Attachment(random_text(rng), random_text(rng)) for _ in range(rng.randrange(3))
            ),
            model=random_text(rng),
            draft_model=rng.choice([None, random_text(rng)]),
            settings={"seed": rng.randrange(2**64), "stop": [random_text(rng)], "more": {"p": rng.random()}},
            tokens=random_tokens(rng, rng.choice([0, 1, 5, 32, 70]), rng.choice([0, 0.5, 1])),
            rounds=[
                RoundRecord(
                    "model", 4, n, rng.random(), rng.random(), n == 1, 2 * n, n // 2, n, "bonus", n, 0.5
                )
                for n in range(rng.randrange(4))
            ],
            notices=[random_text(rng) for _ in range(rng.randrange(3))],
            stats=Stats(rng.randrange(99), rng.random(), speedup=rng.choice([None, rng.random()])),
            prompt_tokens=rng.randrange(999),
            context=rng.randrange(999),
            left_out=rng.randrange(9),
            ending=rng.choice(ENDINGS),
            error=random_text(rng),
        )
    chat.leaf = rng.choice([None, *chat.turns])
    return chat


def fixture_chat():
    """No two fields are alike, so that a swap in a format shows."""
    tops = (
        (Candidate(" Paris", 0.625), Candidate(" 巴", 0.1)),
        (Candidate(" Lyon", 0.7),),
        (Candidate("P", 1.0),),
    )
    guess = Guess(" Lyon", 0.75, 0.03, 0.04, 0.9)
    trace = Trace(
        1, "model", "exact", 0.15, False, " Par\\xe9", 1 / 3, 0.2, 0.55, guess, 0.8, *tops, " Lyon is"
    )
    chat = ChatRecord("Capitals", "Be brief.", id="c0", updated=1700000009.5)
    add_turn(
        chat,
        "The capital of France?",
        attachments=(Attachment("atlas.txt", "France: Paris\n"),),
        model="target",
        draft_model="draft",
        settings={"temperature": 0.7, "seed": None},
        tokens=[Token(7, "Easy.", "plain", reasoning=True), Token(8, " Paris", "resampled", trace=trace)],
        rounds=[RoundRecord(None, 0, 0, 0.0, 0.25), RoundRecord("model", 3, 1, 0.01, 0.02)],
        notices=["A notice."],
        stats=Stats(2, 30.5, 0.4, 1, 5, 3, 1.5, 20.25, 1.6, True, "threshold"),
        prompt_tokens=21,
        context=4096,
        left_out=6,
        id="a1",
        created=1700000001.25,
    )
    add_turn(chat, "And Peru?", ending="failed", error="Out of memory.", id="a2", created=1700000002.0)
    add_turn(chat, "And Japan?", "東京", parent="a1", ending="interrupted", id="a3", created=1700000003.0)
    return chat


def with_steering(chat):
    """Adds what came with version 3 of the database and version 2 of the export."""
    chat.preset = ChatPreset("Brief", {"temperature": 0.25})
    file = Attachment("asia.pdf", "[Page 2]\nKyoto", "", "Seoul\fKyoto", "2-", "It was given page 2.")
    trace = (
        chat.turns["a1"]
        .tokens[1]
        .trace._replace(
            guess=Guess(" Lyon", 0.75, 0.03, 0.04, 0.9, 11),
            target_top=(Candidate("京都", 0.5, 9),),
            alternatives=(Alternative("奈良", "mtp", False, 12),),
        )
    )
    turn = Turn("And once?", "a1", (file,), tokens=[Token(9, "京都", "chosen", trace=trace)], ending="stop")
    chat.turns["a4"] = replace(turn, id="a4", created=1700000004.0)
    return chat


def with_kept_files(chat):
    """Adds what came with version 4 of the database and version 3 of the export."""
    own = Attachment("map.txt", "Oslo", "utf-8", notes=("A picture was left out.",), stretches=((0, 4),))
    kept = Attachment("asia.pdf", "[Page 1]\nSeoul", parts="Page 1.", stretches=((0, 5),), file="ab12")
    chat.turns["a5"] = Turn("And here?", "a4", (own, kept), ending="stop", id="a5", created=1700000005.0)
    chat.turns["a5"].rounds = [RoundRecord("model", 3, 1, 0.01, 0.02, False, 0, 0, 3, "resampled", 2, 0.04)]
    chat.turns["a5"].stats = Stats(plain_is_rough=True)
    chat.turns["a5"].ending = "edited"
    chat.removed = frozenset(["cd34"])
    return chat


def with_images(chat):
    """Adds what came with version 5 of the database and version 4 of the export."""
    dot = read_image(bytes.fromhex(TINY_GIF), "dot.gif")
    scan = Attachment("scan.pdf", "", source="[No text]", images=(dot,), pages=(1,), pdf=b"%PDF-")
    chat.turns["a5"].attachments += (scan, Attachment("dot.gif", "", images=(dot,)))
    return chat


def exported_fixture(version):
    chat = with_steering(fixture_chat()) if version >= 2 else fixture_chat()
    chat = with_kept_files(chat) if version >= 3 else chat
    return with_images(chat) if version >= 4 else chat


def stored_fixture(version):
    """Gives the fixture chat with all that this version of the database can hold."""
    chat = fixture_chat()
    if version >= 2:
        chat.turns["a2"].attachments = (Attachment("lima.txt", "Perú", "cp1252"),)
        chat.chosen = frozenset(["a2"])
        files = (
            UnsentFile("f2", "read.txt", b"\xe9", "é", "cp1252"),
            UnsentFile("f1", "unread.pdf", b"%PDF-"),
            UnsentFile("f3", "empty.txt", problem="It is empty."),
        )
        chat.unsent = {"": Unsent("And Mali?", files), "a1": Unsent("An edit")}
    if version >= 3:
        with_steering(chat).unsent["a4"] = Unsent("", (UnsentFile("f4", "a.pdf", text="A\fB", span="2"),))
    if version >= 4:
        with_kept_files(chat).unsent["a5"] = Unsent(
            "", (UnsentFile("f5", "b.pdf", text="B", notes=("Blank.",)),)
        )
        chat.set_aside = {"": Setup("Be kind."), "Poet": Setup(None, ChatPreset("Poet", {"top_k": 5}))}
        chat.has_default = True
    if version >= 5:
        with_images(chat).unsent["a2"] = Unsent(
            "", (UnsentFile("f6", "c.pdf", text="[No text]", pdf=b"%PDF-"),)
        )
    return chat
