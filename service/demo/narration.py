"""What the demo tells its user."""

import json
import shlex
import sys
import time

from onnstream.model.validation.metrics import Quality

_REQUEST = {
    "features": {"interest": 3, "country": 0, "device": "phone", "site": 1, "position": 0, "user": 3},
    "candidates": [{"advertiser": advertiser, "price": 0.99} for advertiser in (0, 1, 2)],
}
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 2, 60


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def invite(address: str) -> None:
    body = shlex.quote(json.dumps(_REQUEST))
    print(f"\nThe status page is at {address}/\n")
    print("To score three ads for one user, run this in another terminal:\n")
    print(f"curl -s {address}/predict -H 'Content-Type: application/json' -d {body}\n", flush=True)
    say("Each event is scored before it is learned. The floor, the lowest curve on the page, is the logloss of the")
    say("simulator's true probabilities. No model can beat it, except by luck.")


class Commentary:
    """Lines come ever more slowly, as the loss does, so that the invitation stays on the screen."""

    def __init__(self) -> None:
        self._started = self._due = time.monotonic()

    def follow(self, quality: Quality) -> None:
        loss, constant, floor = quality.recent.logloss, quality.recent.constant_logloss, quality.logged_recent.logloss
        now = time.monotonic()
        if now < self._due or loss is None or constant is None or floor is None:
            return
        self._due = now + min(_FIRST_PAUSE_SECONDS + (now - self._started) / 5, _LONGEST_PAUSE_SECONDS)
        way = max(0.0, (constant - loss) / (constant - floor)) if constant > floor else 0.0
        say(
            f"{quality.lifetime.events:>11,.0f} events   logloss {loss:.4f}   "
            f"{way:4.0%} of the way from a constant ({constant:.4f}) to the floor ({floor:.4f})"
        )
