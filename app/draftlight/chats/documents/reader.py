"""This program reads a PDF or a Word file on standard input, and prints JSON with its "pages" or "problem".

Given the numbers of a PDF's pages, it prints those as JPEG files in base64.
It runs as a process of its own because that can be stopped, whatever the file makes the parser do.
"""

import base64
import io
import json
import sys
from collections.abc import Iterator

from .limits import Unreadable

MAX_MEMORY_BYTES = 2 << 30
DRAWN_SIDE = 1600  # pixels; about 140 to the inch for a letter


def _limit_memory() -> None:
    if sys.platform == "linux":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_AS)
        if not 0 <= soft < MAX_MEMORY_BYTES:
            resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY_BYTES, hard))


def _drawn(data: bytes, numbers: list[str]) -> Iterator[str]:
    import pypdfium2

    document = pypdfium2.PdfDocument(data)
    document.init_forms()
    for page in (document[int(number) - 1] for number in numbers):
        pixels = page.render(scale=DRAWN_SIDE / max(page.get_size())).to_pil()
        pixels.convert("RGB").save(file := io.BytesIO(), "JPEG", quality=90)
        yield base64.b64encode(file.getvalue()).decode()


def _pages(kind: str, data: bytes, numbers: list[str]) -> list[str]:
    if numbers:
        return list(_drawn(data, numbers))
    if kind == "PDF":
        from .pdf_text import pdf_pages

        return pdf_pages(data)
    from .word_text import word_pages

    return word_pages(data)


def _answer(kind: str, data: bytes, numbers: list[str]) -> dict[str, object]:
    try:
        return {"pages": _pages(kind, data, numbers)}
    except Unreadable as error:
        return {"problem": str(error)}
    except MemoryError:
        return {"problem": "is damaged, or takes more memory to read than is allowed. Attach a part of it."}
    except Exception:  # a damaged file can raise nearly anything in a parser
        return {"problem": f"is a damaged {kind}. Save or download it again."}


if __name__ == "__main__":
    _limit_memory()
    json.dump(_answer(sys.argv[1], sys.stdin.buffer.read(), sys.argv[2:]), sys.stdout)
