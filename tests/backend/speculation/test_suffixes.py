import random

import pytest

from draftlight_backend.speculation.drafters.suffixes import LONGEST_MATCH, SuffixIndex


def latest_longest_match(tokens):
    for length in range(min(LONGEST_MATCH, len(tokens) - 1), 0, -1):
        for end in range(len(tokens) - 1, length - 1, -1):
            if tokens[end - length : end] == tokens[-length:]:
                return length, end
    return 0, 0


@pytest.mark.parametrize("seed", range(20))
def test_it_finds_what_a_search_finds_through_quotes_and_edits(seed):
    chance, index, tokens = random.Random(seed), SuffixIndex(), []
    for _ in range(12):
        if chance.random() < 0.3:
            tokens = tokens[: chance.randint(0, len(tokens))]
            index.rewind_to([*tokens, -1])
        start = chance.randint(0, len(tokens))
        for token in tokens[start : start + chance.randrange(45)] + chance.choices(range(1 + seed % 5), k=9):
            tokens.append(token)
            index.add(token)
            assert index.match == latest_longest_match(tokens)


def test_a_token_takes_no_more_work_in_a_long_chat(monkeypatch):
    entries, enter = [], SuffixIndex._enter
    monkeypatch.setattr(SuffixIndex, "_enter", lambda *arguments: entries.append(1) or enter(*arguments))
    index, work = SuffixIndex(), []
    for token in random.Random(0).choices(range(50), k=500) * 12:
        index.add(token)
        work.append(len(entries))
        entries.clear()
    assert max(work[-500:]) <= max(work[:1000]) <= 2 * LONGEST_MATCH
