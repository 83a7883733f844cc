"""What the model is given of a long file, and what the message says of that."""

import random

import pytest

from draftlight.chats.attachments import read_attachment
from draftlight.chats.documents.fitting import as_asked, fitted, most_that_fits, too_long
from draftlight.chats.documents.parts import Stretch
from draftlight.chats.documents.passages import BLOCK_LENGTH, blocks
from draftlight.chats.records import UnsentFile
from draftlight_models.errors import DraftlightError
from tests.support.documents import FACT, QUESTION, as_docx, as_pdf, report

ROOM = 6000  # characters


def measure(attachments):
    return sum(len(each.text) for each in attachments) / ROOM


def given(question, *files):
    return fitted(files, too_long(files, measure), question, measure)


def paged(pages, span=""):
    return UnsentFile("a", "a.pdf", text="\f".join(pages), span=span)


REPORT = paged(map("\n".join, report(50)))


@pytest.mark.parametrize(("name", "write"), [("a.pdf", as_pdf), ("a.docx", as_docx)])
def test_a_question_gets_the_passage_on_page_37(name, write):
    file = UnsentFile("a", name, text=read_attachment(name, write(report(50))).text)
    (attachment,) = given(QUESTION, file)
    assert FACT in attachment.text.partition("[Page 37]\n")[2].partition("[Page")[0]
    assert "best match" in attachment.parts and "37" in attachment.parts and "of 50" in attachment.parts
    assert attachment.source == file.text and measure([attachment]) <= 0.6


@pytest.mark.parametrize(
    ("fact", "question"),
    [
        ("Zoë’s café was reno-\nvated in May.", "when did they renovate"),
        ("Zoë’s café opened in May.", 'ZOE "cafe* NOT (x'),
        ("倉庫の鍵は東京にあります。", "鍵はどこですか"),
    ],
)
def test_a_match_needs_neither_the_same_spelling_nor_spaces(fact, question):
    file = UnsentFile("a", "a.txt", text=REPORT.text.replace(FACT, fact), encoding="utf-8")
    assert fact in given(question, file)[0].text


def test_a_page_that_is_named_is_given_and_with_no_match_the_start_is():
    pages = REPORT.text.split("\f")
    assert given("Summarise page 12.", REPORT)[0].text == f"[Page 12]\n{pages[11]}"
    (start,) = given("Summarise this document.", REPORT)
    assert start.text.startswith(f"[Page 1]\n{pages[0]}") and start.parts.startswith("No passage matches")


def test_rows_of_a_table_come_with_the_names_of_its_columns():
    rows = "\n".join(f"| item{number} | {number} |" for number in range(2000))
    word = UnsentFile("a", "a.docx", text=f"Prices\n\n| Name | Cost |\n| --- | --- |\n{rows}")
    sheet = UnsentFile("b", "b.CSV", text=f"Prices,\n\nname,cost\n{rows}", encoding="utf-8")
    note = UnsentFile("c", "c.txt", text="Short.", encoding="utf-8")
    first, second, third = given("item1500", word, sheet, note)
    assert first.text.startswith("[Line 3]\n| Name | Cost |\n\n[Lines 14") and "| item1500 |" in first.text
    assert (
        second.text.startswith("[Lines 1–3]\nPrices,\n\nname,cost\n\n[Lines 14")
        and "| item1500 |" in second.text
    )
    assert third == ("c.txt", "Short.", "utf-8", "", "", "")


@pytest.mark.parametrize(
    "span", ["2-4,6", "pages 2 to 4 and 6", "６; 2 – 3, 3..4", "pp. 2-4 6-", "2-4, 6-99"]
)
def test_a_range_is_read_as_people_type_it(span):
    attachment = as_asked(paged(["a", "b", "", "d", "e", "f"], span))
    assert attachment.text == "[Page 2]\nb\n\n[Page 4]\nd\n\n[Page 6]\nf"
    assert attachment.parts == "The model was given pages 2–4 and 6 of 6. No text could be read on page 3."


@pytest.mark.parametrize(
    ("span", "cause"),
    [
        ("0", "not within"),
        ("4", "not within"),
        ("3-1", "order"),
        ("x", "as numbers"),
        ("2", "no text on page 2"),
    ],
)
def test_a_bad_range_is_refused(span, cause):
    with pytest.raises(DraftlightError, match=cause):
        as_asked(paged(["a", "", "c"], span))


def test_passages_keep_to_a_range_that_is_still_too_long():
    (attachment,) = given(QUESTION + " See page 37.", paged(REPORT.text.split("\f"), "1-30"))
    assert FACT not in attachment.text and measure([attachment]) <= 1


def test_the_pages_that_are_said_to_fit_do_and_one_more_does_not():
    count = most_that_fits(REPORT, measure)
    shares = [measure([as_asked(paged([REPORT.text], f"1-{last}"))]) for last in (count, count + 1)]
    assert shares[0] <= 1 < shares[1]


def test_blocks_cover_any_text_once():
    rng = random.Random(0)
    for _ in range(50):
        text = "".join(rng.choices(["word", " ", ". ", "\n", "\f", "。", "x" * 500], k=rng.randrange(300)))
        pieces = [text[start:end] for start, end in blocks(text, [Stretch(0, len(text))])]
        assert "".join(pieces) == text and all(0 < len(piece) <= BLOCK_LENGTH for piece in pieces)
