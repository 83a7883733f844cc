import random

import pytest
import sentencepiece
import tokenizers

from draftlight_backend.events import Token
from draftlight_backend.reply.stop_strings import StopStrings
from draftlight_models.text.tokenizer import TextStream, load_tokenizer
from tests.support.checkpoints import write_byte_tokenizer, write_sentencepiece_tokenizer

WORDS = ["the", " ", "  ", "\n    ", "return", " fox", "😀", "👩‍🚀", "你好", "é", "a  +  b", "\t"]


@pytest.fixture(scope="module", params=["bytes", "sentencepiece"])
def codec(request, tmp_path_factory):
    """Our tokenizer, and the library's own encode and decode."""
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "bytes":
        library = tokenizers.Tokenizer.from_file(str(write_byte_tokenizer(folder) / "tokenizer.json"))
        return load_tokenizer(folder), lambda text: library.encode(text).ids, library.decode
    library = sentencepiece.SentencePieceProcessor(
        str(write_sentencepiece_tokenizer(folder) / "tokenizer.model")
    )
    return load_tokenizer(folder), library.encode, library.decode


def streamed(tokenizer, ids, stop=()):
    stream, stops = TextStream(tokenizer), StopStrings(stop, tokenizer.controls)
    tokens = [each for token in ids for each in stops.push(Token(token, stream.push(token), "plain"))]
    return tokens + stops.finish()


@pytest.mark.parametrize("seed", range(20))
def test_cut_at_every_token_the_pieces_join_to_the_full_decode(codec, seed):
    tokenizer, encode, decode = codec
    ids = encode("".join(random.Random(seed).choices(WORDS, k=15)))
    for end in range(1, len(ids) + 1):
        tokens = streamed(tokenizer, ids[:end])
        assert "".join(token.text for token in tokens) == decode(ids[:end]).rstrip("\ufffd")
        assert [token.id for token in tokens] == ids[:end]


@pytest.mark.parametrize("seed", range(100))
def test_streaming_cuts_where_searching_the_whole_text_does(codec, seed):
    tokenizer, encode, _ = codec
    chance = random.Random(seed)
    text = "".join(chance.choices(WORDS, k=25))
    starts = chance.choices(range(len(text)), k=3)
    stop = [text[start : start + chance.randint(1, 9)] + chance.choice(["", "", "!"]) for start in starts]
    cut = min((text.index(s) for s in stop if s in text), default=len(text))
    assert "".join(token.text for token in streamed(tokenizer, encode(text), stop)) == text[:cut]
