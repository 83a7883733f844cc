"""This keeps the API's latest requests for the page to show. They are held in memory only."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count

from draftlight.chats.records import Turn
from draftlight_backend.events import Event, Finished, Notice, Prefill, Round, Started, Token
from draftlight_backend.requests import Request, Speculation, Steering
from draftlight_models.images import IMAGE_MARK

from .errors import ApiError

MOST_EXCHANGES = 100
MOST_TOKENS = 200_000  # of all their replies together
SHOWN_CHARACTERS = 2000  # of a request's last message
CLIENT_CHARACTERS = 40


@dataclass(eq=False)
class Exchange:
    """Only the server's loop writes it. Of a request's several replies, it has the last."""

    number: int
    route: str
    client: str
    steering: Steering = field(default_factory=lambda: Steering(Speculation()))
    turn: Turn = field(default_factory=lambda: Turn(""))
    cached: int = 0
    prefill: Prefill | None = None
    status: int = 0  # once it has ended
    was_stopped: bool = False  # from the page
    began: float = field(default_factory=time.time)

    def asks(self, request: Request, model: str, speculation: Speculation) -> None:
        prompt = request.raw_prompt if isinstance(request.raw_prompt, str) else ""
        text = IMAGE_MARK.sub("[image] ", request.messages[-1].content) if request.messages else prompt
        self.turn = Turn("…" * (len(text) > SHOWN_CHARACTERS) + text[-SHOWN_CHARACTERS:], model=model)
        self.steering.speculation = speculation

    def note(self, event: Event) -> None:
        turn = self.turn
        match event:
            case Started():
                self.turn = Turn(turn.message, model=turn.model, prompt_tokens=len(event.prompt_token_ids))
                self.cached = event.cached
            case Prefill():
                self.prefill = event
            case Notice(text):
                turn.notices.append(text)
            case Round() | Finished():
                turn.tokens += [Token(t.id, t.text, t.origin, reasoning=t.reasoning) for t in event.tokens]
                turn.stats = event.stats
                turn.ending = event.reason if isinstance(event, Finished) else None

    def stop(self) -> None:
        self.was_stopped = self.steering.cancelled = True

    def outcome(self) -> str:
        if self.status == 200:
            return "cut off" if self.turn.ending == "length" else "done"
        if self.status:
            return "stopped" if self.turn.ending == "cancelled" else f"error {self.status}"
        if self.turn.tokens:
            return "writing"
        return f"reading {self.prefill.done / self.prefill.total:.0%}" if self.prefill else "waiting"

    def figures(self) -> dict[str, str]:
        """They hold none of the request's text, so a terminal may log them."""
        turn, stats = self.turn, self.turn.stats
        return {
            "prompt": f"{turn.prompt_tokens:,} in" if turn.prompt_tokens else "",
            "cached": f"{self.cached / turn.prompt_tokens:.0%} cached" if turn.prompt_tokens else "",
            "reply": f"{stats.tokens:,} out" if turn.prompt_tokens else "",
            "speed": f"{stats.decode_tok_s:.1f} tok/s" if stats.decode_tok_s else "",
            "speedup": f"{stats.speedup:.1f}x plain" if stats.speedup else "",
        }


class Traffic:
    def __init__(self) -> None:
        self.exchanges: list[Exchange] = []  # the oldest first; it is replaced, never changed
        self.log: Callable[[str], None] = lambda line: None
        self._numbers = count(1)

    def begin(self, route: str, user_agent: str) -> Exchange:
        exchange = Exchange(next(self._numbers), route, user_agent.partition(" ")[0][:CLIENT_CHARACTERS])
        self.exchanges = [*self.exchanges, exchange]
        return exchange

    def end(self, exchange: Exchange, error: ApiError | None = None) -> None:
        if exchange.status:
            return
        turn = exchange.turn
        if error and exchange.steering.cancelled:
            turn.ending = "cancelled"
        elif error:
            turn.ending, turn.error = "failed", str(error)[:SHOWN_CHARACTERS]
        exchange.status = error.status if error else 200
        seconds = f"{time.time() - exchange.began:.1f} s"
        figures = ", ".join(filter(None, [*exchange.figures().values(), seconds]))
        self.log(f"{time.strftime('%H:%M:%S')} {exchange.route} {exchange.outcome()}: {figures}")
        self._trim()

    def find(self, number: int | None) -> Exchange | None:
        return next((each for each in self.exchanges if each.number == number), None)

    def clear(self) -> None:
        self.exchanges = [each for each in self.exchanges if not each.status]

    def _trim(self) -> None:
        """One that runs stays, since it may have to be stopped."""
        kept: list[Exchange] = []
        tokens = 0
        for each in reversed(self.exchanges):
            tokens += len(each.turn.tokens)
            if not each.status or (len(kept) < MOST_EXCHANGES and tokens <= MOST_TOKENS):
                kept.append(each)
        self.exchanges = kept[::-1]
