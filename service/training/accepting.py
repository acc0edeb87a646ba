"""Carries out `accept` for a model that was trained from files, and so has no learner to do it."""

import threading

from onnstream.model.state import State
from onnstream.service.config import Config
from onnstream.service.training.assembly import config_to_resume, publisher_for, trainer_for
from onnstream.service.training.launching import ranks_for
from onnstream.stream.loop import Loop
from onnstream.stream.source import StillSource
from onnstream.stream.status import Status
from onnstream.stream.store.manifest import Manifest


def take_up_orders(config: Config, name: str) -> tuple[Manifest, Status]:
    """Runs the loop over no events, and gives its checkpoint and its last status."""
    config = config_to_resume(config, name)
    with ranks_for(config.learn) as team:
        loop = Loop(trainer_for(config, team=team))
        with publisher_for(config, name, loop.trainer, periodic=False) as publisher:
            loop.run(StillSource(publisher.position or State({"kind": "files"})), threading.Event(), publisher)
    assert publisher.last
    return publisher.last, loop.status()
