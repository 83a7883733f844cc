"""These steps build the database's tables, in order. A released step never changes."""

APPLICATION_ID = 0x44724C74  # "DrLt"

_VERSION_1 = (
    """CREATE TABLE chats (
        number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, title TEXT NOT NULL, leaf TEXT,
        updated REAL NOT NULL, deleted REAL, system TEXT)""",
    "CREATE INDEX chats_by_age ON chats (deleted, updated)",
    # Apart from replies, which change as they stream: SQLite rewrites a whole row, attachments and all.
    """CREATE TABLE turns (
        number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE,
        chat INTEGER NOT NULL REFERENCES chats ON DELETE CASCADE,
        parent TEXT, created REAL NOT NULL, message TEXT NOT NULL, attachments TEXT NOT NULL)""",
    "CREATE INDEX turns_by_chat ON turns (chat)",
    """CREATE TABLE replies (
        turn INTEGER PRIMARY KEY REFERENCES turns ON DELETE CASCADE,
        model TEXT NOT NULL, draft_model TEXT, settings TEXT NOT NULL, notices TEXT NOT NULL,
        stats TEXT NOT NULL, prompt_tokens INTEGER NOT NULL, context INTEGER NOT NULL,
        left_out INTEGER NOT NULL, ending TEXT, error TEXT NOT NULL,
        token_count INTEGER NOT NULL, round_count INTEGER NOT NULL, last_passage INTEGER)""",
    """CREATE TABLE tokens (
        turn INTEGER NOT NULL REFERENCES turns ON DELETE CASCADE, start INTEGER NOT NULL,
        data TEXT NOT NULL, outline TEXT NOT NULL, PRIMARY KEY (turn, start))""",
    """CREATE TABLE traces (
        turn INTEGER NOT NULL REFERENCES turns ON DELETE CASCADE, start INTEGER NOT NULL,
        data BLOB NOT NULL, PRIMARY KEY (turn, start))""",
    """CREATE TABLE rounds (
        turn INTEGER NOT NULL REFERENCES turns ON DELETE CASCADE, start INTEGER NOT NULL,
        data TEXT NOT NULL, PRIMARY KEY (turn, start))""",
    "CREATE TABLE passages (id INTEGER PRIMARY KEY, text TEXT NOT NULL, terms TEXT NOT NULL)",
    """CREATE VIRTUAL TABLE search USING fts5 (
        terms, content=passages, content_rowid=id, tokenize=ascii, columnsize=0)""",
    """CREATE TRIGGER passage_added AFTER INSERT ON passages BEGIN
        INSERT INTO search (rowid, terms) VALUES (new.id, new.terms); END""",
    """CREATE TRIGGER passage_removed AFTER DELETE ON passages BEGIN
        INSERT INTO search (search, rowid, terms) VALUES ('delete', old.id, old.terms); END""",
    "CREATE TABLE purged (id TEXT PRIMARY KEY)",
    "CREATE TABLE settings (name TEXT PRIMARY KEY, value TEXT NOT NULL)",
)

_VERSION_2 = (
    "ALTER TABLE chats ADD chosen TEXT NOT NULL DEFAULT '[]'",
    """CREATE TABLE unsent (
        chat INTEGER NOT NULL REFERENCES chats ON DELETE CASCADE, place TEXT NOT NULL, text TEXT NOT NULL,
        PRIMARY KEY (chat, place))""",
    """CREATE TABLE unsent_files (
        chat INTEGER NOT NULL REFERENCES chats ON DELETE CASCADE, place TEXT NOT NULL, id TEXT NOT NULL,
        name TEXT NOT NULL, encoding TEXT NOT NULL, problem TEXT NOT NULL, is_being_read INTEGER NOT NULL,
        text TEXT NOT NULL, data BLOB NOT NULL, PRIMARY KEY (chat, place, id))""",
    # Search terms lose their accents. As bytes, a damaged passage cannot stop the step.
    "UPDATE passages SET terms = search_terms(CAST(text AS BLOB))",
    "INSERT INTO search (search) VALUES ('rebuild')",
)

# Traces gain token ids, outlines a doubt, and attachments their parts. Rows without them stay as they are.
_VERSION_3 = (
    "ALTER TABLE chats ADD preset TEXT NOT NULL DEFAULT 'null'",
    "ALTER TABLE unsent_files ADD span TEXT NOT NULL DEFAULT ''",
)

# Attachments gain their notes and stretches, and may name a file that an earlier turn holds.
_VERSION_4 = (
    "ALTER TABLE chats ADD removed TEXT NOT NULL DEFAULT '[]'",
    "ALTER TABLE chats ADD set_aside TEXT NOT NULL DEFAULT '{}'",
    "ALTER TABLE chats ADD has_default INTEGER NOT NULL DEFAULT 0",
    "ALTER TABLE unsent_files ADD notes TEXT NOT NULL DEFAULT '[]'",
)

# Attachments may name images and scanned PDFs by their digests.
_VERSION_5 = (
    """CREATE TABLE blobs (
        chat INTEGER NOT NULL REFERENCES chats ON DELETE CASCADE, digest TEXT NOT NULL, data BLOB NOT NULL,
        PRIMARY KEY (chat, digest))""",
)

MIGRATIONS: tuple[tuple[str, ...], ...] = (_VERSION_1, _VERSION_2, _VERSION_3, _VERSION_4, _VERSION_5)
