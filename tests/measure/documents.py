"""Times reading a file of 50 pages and one of 500, and picking the passages for a question from each.

python -m tests.measure.documents
"""

import time

from draftlight.chats.documents.files import read_file
from draftlight.chats.documents.fitting import fitted
from draftlight.chats.records import UnsentFile
from tests.support.documents import FACT, QUESTION, as_docx, as_pdf, report

ROOM = 14_000  # characters, or about the default context


def measure(attachments):
    return sum(len(each.text) for each in attachments) / ROOM


def seconds(name, data):
    began = time.perf_counter()
    file = UnsentFile("a", name, text=read_file(name, data).text)
    read = time.perf_counter()
    assert FACT in fitted([file], {"a"}, QUESTION, measure)[0].text
    return read - began, time.perf_counter() - read


if __name__ == "__main__":
    for name, write in (("a.pdf", as_pdf), ("a.docx", as_docx)):
        times = {pages: min(seconds(name, write(report(pages))) for _ in range(3)) for pages in (50, 500)}
        for pages, (reading, picking) in times.items():
            print(f"{name}, {pages} pages: read in {reading:.2f} s, passages picked in {picking:.2f} s")
        print(f"{name}: 500 pages cost {sum(times[500]) / sum(times[50]):.1f} times what 50 do")
