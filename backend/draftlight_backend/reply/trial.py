"""llguidance has no limit on the memory or time that compiling takes, and a short schema can need gigabytes.

So a doubtful grammar is first compiled in another process, which runs this file and stops at a limit.
"""

import os
import random
import re
import subprocess
import sys
import threading
import time
from functools import lru_cache
from typing import TYPE_CHECKING

import psutil

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

MOST_MEGABYTES = 40
MOST_SECONDS = 5  # of the processor's time
TOO_COMPLEX = f"it is too ambiguous, or takes over {MOST_MEGABYTES} MB or {MOST_SECONDS} seconds to compile."
STACK_BYTES = 128 << 20  # of addresses; only what is used takes memory
TRIED_BYTES = 32
GAVE_UP = 3  # an exit status; 1 is Python's own, for an exception
SHORT_GRAMMAR = 8000  # characters
MULTIPLYING = re.compile(r'%json .*"(allOf|anyOf|oneOf|\$ref|enum|(min|max|pattern)(Items|Properties))": ')


def new_matcher(tokenizer: "LLTokenizer", grammar: str) -> "LLMatcher":
    """It recurses for each rule within a rule, so it needs a stack of `STACK_BYTES`."""
    from llguidance import LLMatcher, LLParserLimits

    # The library's own limits stop at 500 keys that may come next. Patterns are probed under its own fuel.
    limits = LLParserLimits(
        max_items_in_row=12_000, step_max_items=200_000, step_lexer_fuel=400_000, verbose_errors=False
    )
    return LLMatcher(tokenizer, grammar, log_level=0, limits=limits)


@lru_cache(maxsize=8)  # a request is compiled when it is checked and when it runs, and agents repeat theirs
def is_within_limits(grammar: str) -> bool:
    if len(grammar) < SHORT_GRAMMAR and not MULTIPLYING.search(grammar):
        return True
    command = [sys.executable, "-P", __file__]
    no_window = getattr(subprocess, "CREATE_NO_WINDOW", 0)
    trial = subprocess.run(command, input=grammar.encode(), capture_output=True, creationflags=no_window)
    if trial.returncode == 1:
        raise RuntimeError(f"A grammar could not be tried: {trial.stderr.decode(errors='replace')}")
    return trial.returncode == 0


def _write_a_little(tokenizer: "LLTokenizer", grammar: str) -> None:
    """An ambiguous grammar compiles, but then overwhelms the parser."""
    matcher = new_matcher(tokenizer, grammar)
    if matcher.is_error():
        return  # the app will find the cause for itself
    chance = random.Random(0)
    for _ in range(TRIED_BYTES):
        allowed = [token for token, bias in enumerate(matcher.compute_logit_bias()) if bias]
        if not matcher.is_stopped():
            matcher.consume_token(chance.choice(allowed))
    if matcher.is_error():
        os._exit(GAVE_UP)


def _try(grammar: str) -> None:
    from llguidance import LLTokenizer

    tokenizer, process = LLTokenizer("byte"), psutil.Process()
    most_bytes = process.memory_info().rss + MOST_MEGABYTES * 10**6
    threading.stack_size(STACK_BYTES)
    work = threading.Thread(target=_write_a_little, args=(tokenizer, grammar))
    work.start()
    while work.is_alive():
        if process.memory_info().rss > most_bytes or time.process_time() > MOST_SECONDS:
            os._exit(GAVE_UP)
        work.join(0.001)


if __name__ == "__main__":
    _try(sys.stdin.buffer.read().decode())
