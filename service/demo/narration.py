"""What the demo tells its user."""

import json
import shlex
import sys
import time

from onnstream.service.demo.scenes import Scene

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 2, 60


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def invite(address: str, scene: Scene) -> None:
    example = scene.example()
    body = shlex.quote(json.dumps(example.request))
    print(f"\nThe status page is at {address}/\n")
    print(f"To {example.purpose}, run this in another terminal:\n")
    print(f"curl -s {address}{example.route} -H 'Content-Type: application/json' -d {body}\n", flush=True)
    say(scene.introduction)


class Commentary:
    """Lines come ever more slowly, as the news does, so that the invitation stays on the screen."""

    def __init__(self) -> None:
        self._started = self._due = time.monotonic()

    def follow(self, comment: str | None) -> None:
        if comment and (now := time.monotonic()) >= self._due:
            self._due = now + min(_FIRST_PAUSE_SECONDS + (now - self._started) / 5, _LONGEST_PAUSE_SECONDS)
            say(comment)
