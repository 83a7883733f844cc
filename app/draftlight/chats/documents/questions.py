"""This reads what a message asks of a file: certain pages or lines, or all of it. It knows mostly English."""

import re
import unicodedata
from collections.abc import Iterator

MOST_RANGES = 64
CARDINALS = "one two three four five six seven eight nine ten eleven twelve".split()  # noqa: SIM905
ORDINALS = "first second third fourth fifth sixth seventh eighth ninth tenth".split()  # noqa: SIM905

_UNITS = {"page": r"(?:pages?|pgs?\b\.?|pp?\.|pp?(?=\s))", "line": r"(?:lines?|ll?\.)"}
_NUMBER = rf"(?:\d{{1,3}}(?:,\d{{3}})+(?![\d,])|\d{{1,9}}|(?:{'|'.join(CARDINALS)})\b)"
_ORDINAL = (
    r"(?:(?:second|next)[- ](?:to[- ])?last|penultimate|last|final|opening"
    rf"|{'|'.join(ORDINALS)}|\d{{1,9}}(?:st|nd|rd|th))"
)
_TO = r"(?:[-‐‑–—−]|\.\.|to|through|until)"
_AND = r"(?:,? ?(?:and|or|&)|[,;])"

# A verb such as "review" counts only as an order, since a question may as well be about a review.
_ABOUT_ALL = re.compile(
    r"(?:\b(?:summar\w+|sum up|overview|tl;?dr|gist|(?:main|key) (?:points|ideas|findings|takeaways)"
    r"|(?:whole|entire) (?:text|file|document|pdf|thing|report|paper)|(?:list|find|extract) (?:all|every))"
    r"|(?:^|[.!?,:] |please |you |and )"
    r"(?:translate|proofread|review|critique|rewrite|outline|refactor|correct|fix|resum[ea]))"
    r"\b(?! (?:that|your|the above)\b)"
    r"|zusammenfass|\bfasse? .{0,60}zusammen|übersetz|résum|resum(?:en|o|ir)\b|riass[ua]|\btradu[iczs]"
    r"|总结|總結|概括|翻译|翻譯|要約|翻訳|요약|번역"
)


def plain(message: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", message).lower().split())


def mentions_of(name: str) -> re.Pattern[str]:
    return re.compile(rf"(?<!\w){re.escape(name)}(?!\w)", re.IGNORECASE)


def is_about_all(message: str) -> bool:
    return bool(_ABOUT_ALL.search(plain(message)))


def topic_of(message: str) -> str:
    """Leaves out the words that ask for all of a file, which say nothing about where to look."""
    return _ABOUT_ALL.sub(" ", plain(message))


def named_ranges(message: str, unit: str, count: int) -> tuple[list[tuple[int, int]], str]:
    """Gives the first and last number of each range that is named, and the rest of the message.

    The file has `count` pages or lines, and a range may lie outside them.
    """
    word = _UNITS[unit]
    span = rf"({_NUMBER})(?: ?{_TO} ?(?:{word} ?)?({_NUMBER}|(?:the )?(?:end|last)\b))?"
    ranges: list[tuple[int, int]] = []

    def by_number(found: re.Match[str]) -> str:
        text = found[0].replace(" and ", " to ", 1) if found[0].startswith("between") else found[0]
        for first, last in re.findall(span, text):
            ends = (_value(first, count), _value(last or first, count))
            ranges.append((min(ends), max(ends)))
        return " "

    def by_order(found: re.Match[str]) -> str:
        ranges.extend(_by_order(found[0], count))
        return " "

    rest = re.sub(
        rf"\b(?:between )?{word} ?(?:(?:numbers?|no\.|#) ?)?{span}(?: ?{_AND} ?{span}){{,{MOST_RANGES}}}",
        by_number,
        plain(message.replace(",", ", ") if unit == "page" else message),  # only lines run to thousands
    )
    place = rf"{_ORDINAL}(?: (?:{_NUMBER}|few))?"
    rest = re.sub(rf"\b{place}(?:{_AND} (?:the )?{place}){{,8}} {unit}s?\b", by_order, rest)
    return ranges[:MOST_RANGES], rest


def _by_order(text: str, count: int) -> Iterator[tuple[int, int]]:
    """Reads words such as "first and last page" or "last 3 pages"."""
    for ordinal, amount in re.findall(rf"\b({_ORDINAL})(?: ({_NUMBER}|few)(?= ))?", text):
        more = 2 if amount == "few" else _value(amount, count) - 1 if amount else 0
        if ordinal in ("last", "final"):
            yield max(count - more, 1), count
        elif ordinal.endswith(("last", "ultimate")):
            yield count - 1, count - 1
        else:
            first = ORDINALS.index(ordinal) + 1 if ordinal in ORDINALS else _value(ordinal, 1)
            yield first, max(first, min(first + more, count))


def _value(number: str, otherwise: int) -> int:
    if number in CARDINALS:
        return CARDINALS.index(number) + 1
    digits = re.sub(r"\D", "", number)[:9]
    return int(digits) if digits else otherwise
