"""This program reads a PDF or a Word file on standard input, and prints JSON with its "pages" or "problem".

It runs as a process of its own because that can be stopped, whatever the file makes the parser do.
"""

import json
import sys

from .limits import Unreadable

MAX_MEMORY_BYTES = 2 << 30


def _limit_memory() -> None:
    if sys.platform == "linux":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_AS)
        if not 0 <= soft < MAX_MEMORY_BYTES:
            resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY_BYTES, hard))


def _pages(kind: str, data: bytes) -> list[str]:
    if kind == "PDF":
        from .pdf_text import pdf_pages

        return pdf_pages(data)
    from .word_text import word_pages

    return word_pages(data)


def _answer(kind: str, data: bytes) -> dict[str, object]:
    try:
        return {"pages": _pages(kind, data)}
    except Unreadable as error:
        return {"problem": str(error)}
    except MemoryError:
        return {"problem": "is damaged, or takes more memory to read than is allowed. Attach a part of it."}
    except Exception:  # a damaged file can raise nearly anything in a parser
        return {"problem": f"is a damaged {kind}. Save or download it again."}


if __name__ == "__main__":
    _limit_memory()
    json.dump(_answer(sys.argv[1], sys.stdin.buffer.read()), sys.stdout)
