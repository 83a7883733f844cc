"""What the model is given of a long file, and what the message says of that."""

import random
import re
from dataclasses import replace

import pytest

from draftlight.chats.documents.files import read_file
from draftlight.chats.documents.fitting import as_asked, fitted, most_that_fits, too_long
from draftlight.chats.documents.parts import Stretch, without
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
    file = UnsentFile("a", name, text=read_file(name, write(report(50))).text)
    (attachment,) = given(QUESTION, file)
    assert FACT in attachment.text.partition("[Page 37]\n")[2].partition("[Page")[0]
    assert (
        "match the message" in attachment.parts and "37" in attachment.parts and "of 50" in attachment.parts
    )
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


def roomy(attachments):
    return measure(attachments) / 100


@pytest.mark.parametrize(
    ("question", "pages"),
    [
        ("Summarise pages 9 and 38", [9, 38]),
        ("What is on the last page?", [50]),
        ("p. 4-6", [4, 5, 6]),
        ("Explain pp.4–5, 9 & 11 to 12.", [4, 5, 9, 11, 12]),
        ("from Page 48 to the end", [48, 49, 50]),
        ("between pages 7 and 9", [7, 8, 9]),
        ("page 2 through page 3, and page nine", [2, 3, 9]),
        ("the first and last pages", [1, 50]),
        ("the last two pages of a.pdf", [49, 50]),
        ("the third page, the 21st page and the second-to-last page", [3, 21, 49]),
        ("Which depot is on pages 10,20?", [10, 20]),
        ("ｐａｇｅ １２", [12]),
        ("pages 49-999999999", [49, 50]),
    ],
)
def test_the_pages_that_are_named_are_given_whole_and_alone(question, pages):
    texts = REPORT.text.split("\f")
    (attachment,) = fitted([REPORT], {"a"}, question, roomy)
    assert attachment.text == "\n\n".join(f"[Page {page}]\n{texts[page - 1]}" for page in pages)


@pytest.mark.parametrize(
    ("question", "labels"),
    [
        ("lines 10 to 12 and 1,500", ["Lines 10–12", "Line 1500"]),
        ("the last line", ["Line 2000"]),
        ("the first 3 lines", ["Lines 1–3"]),
        ("the last page", ["Lines 1667–2000"]),
    ],
)
def test_lines_are_named_as_pages_are(question, labels):
    file = UnsentFile("a", "a.log", text="\n".join(f"row {n:04}" for n in range(1, 2001)), encoding="utf-8")
    assert re.findall(r"\[(.*)\]", fitted([file], {"a"}, question, roomy)[0].text) == labels


def test_a_files_name_is_not_searched_for_but_only_as_a_whole_word():
    assert FACT in fitted([replace(REPORT, name="r")], {"a"}, "In r, what is 5821 of Harrow?", roomy)[0].text
    (start,) = given("What is in key-ledger.pdf?", replace(REPORT, name="Key-Ledger.pdf"))
    assert start.parts.startswith("No passage matches")


def test_a_page_that_cannot_be_given_is_said_to_be_missing():
    assert given("page 99", REPORT)[0].parts.endswith("The file ends at page 50.")
    (cut,) = given("pages 1-40", REPORT)
    assert cut.parts == "Named in the message: pages 1–3 of 50. The context has no room for more."


def test_a_rare_words_passage_is_given_however_well_the_common_words_match_elsewhere():
    pages = ["Nothing of note happened. " * 80] * 50
    pages[:8] = ["The annual fuel budget review covers the annual fuel budget. " * 30] * 8
    pages[40] += "A quokka got in."
    (attachment,) = fitted([paged(pages)], {"a"}, "Did the annual fuel budget review cover a quokka?", roomy)
    assert "A quokka got in." in attachment.text and len(attachment.text) < 5000


@pytest.mark.parametrize(
    ("question", "is_whole"),
    [
        (QUESTION, False),
        ("When was the review of locker 5821?", False),
        ("Give me the main points.", True),
        ("Please translate the part on the Harrow depot.", True),
        ("Fasse das Dokument zusammen", True),
        ("Any zebras?", True),
    ],
)
def test_a_long_file_that_would_fit_goes_whole_only_where_passages_would_not_serve(question, is_whole):
    (attachment,) = fitted([REPORT], {"a"}, question, roomy)
    assert FACT in attachment.text
    assert attachment == as_asked(REPORT) if is_whole else len(attachment.text) < 4000


def test_taking_stretches_from_stretches_agrees_with_sets():
    rng = random.Random(0)

    def offsets(stretches):
        return {at for start, end in stretches for at in range(start, end)}

    for _ in range(200):
        # Ends are even, so that no two stretches are a single separator apart.
        some, others = (
            [Stretch(*sorted(rng.sample(range(0, 60, 2), 2))) for _ in range(rng.randrange(4))] for _ in "ab"
        )
        assert offsets(without(some, others)) == offsets(some) - offsets(others)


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
    assert third[:6] == ("c.txt", "Short.", "utf-8", "", "", "")


@pytest.mark.parametrize(
    "span", ["2-4,6", "pages 2 to 4 and 6", "６; 2 – 3, 3..4", "pp. 2-4 6-", "2-4, 6-99"]
)
def test_a_range_is_read_as_people_type_it(span):
    attachment = as_asked(paged(["a", "b", "", "d", "e", "f"], span))
    assert attachment.text == "[Page 2]\nb\n\n[Page 4]\nd\n\n[Page 6]\nf"
    assert attachment.parts == "You chose pages 2–4 and 6 of 6."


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
    assert attachment.parts.endswith("What you chose of the file leaves out page 37.")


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
