"""With `[features] history`, bidders get the scores that the progressive metrics promise: a broker, learners, a server.

Event time is the test's. Every ten seconds of it, the server is given the time to take up all that the learners can
have learned, as it would with a snapshot every ten seconds.
"""

from contextlib import ExitStack

import numpy as np
import pytest
from sklearn.metrics import log_loss

from onnstream.stream.store.settings import MAIN, url_of_model
from onnstream.stream.store.store import Store
from tests.support.fatigue import FEATURES, PLAIN, sessions
from tests.support.forks import forked
from tests.support.processes import wait_for, write_config
from tests.support.servers import serving

BOUND = 0.002
PER_SECOND, TURN_SECONDS, TURNS, BACKLOG = 100, 10, 12, 24_000
EVERY_SECONDS = 0.25  # of the wall clock. `label_delay_seconds` makes up the rest of a turn
UNDELAYED, WITHOUT = "undelayed", "without"


class Site:
    """`main` is told how stale a server is. `undelayed` gets the same labels at the same moments, and is not.

    `without` is as `main`, with no history.
    """

    def __init__(self, folder, broker, window):
        self.folder, self._broker, self._window = folder, broker, window
        self._labelled, self._impressions, self._clicks = (broker.new_topic() for _ in range(3))
        self.events = sessions(BACKLOG + TURNS * TURN_SECONDS * PER_SECOND, PER_SECOND)
        self._times = np.array([event["time"] for event in self.events])
        self._shown = self.learnable = 0

    def sections(self, name):
        is_joined = name != UNDELAYED and self._window
        delay = {"label_delay_seconds": TURN_SECONDS - EVERY_SECONDS} if name != UNDELAYED else {}
        topic = self._impressions if is_joined else self._labelled
        return {
            "features": (PLAIN if name == WITHOUT else FEATURES).model_dump(exclude_defaults=True) | delay,
            "table": {"memory_mb": 16, "history_mb": 16},
            "learn": {"metrics_port": 0, "batch_size": 200},
            "store": {"url": str(self.folder / "snapshots"), "every_seconds": EVERY_SECONDS},
            "kafka": {"bootstrap_servers": self._broker.address, "topic": topic},
        } | ({"join": {"clicks_topic": self._clicks, "window_seconds": self._window}} if is_joined else {})

    def show_until(self, end):
        """Each click comes at once. The join can close the windows that the last one has passed."""
        shown, self._shown, learnable = self.events[self._shown : end], end, end
        if self._window:
            clicks = [{key: event[key] for key in ("impression_id", "time")} for event in shown if event["click"]]
            self._send(self._impressions, [event | {"click": None} for event in shown])
            self._send(self._clicks, clicks)
            learnable = int(np.searchsorted(self._times + self._window, clicks[-1]["time"]))
        self._send(self._labelled, self.events[self.learnable : learnable])
        self.learnable = learnable

    def scored(self, name):
        """The progressive sums, once all that can be is learned."""
        store = Store(url_of_model(str(self.folder / "snapshots"), name))
        return wait_for(lambda: (own := store.read_status()) and own.events == self.learnable and own).totals.scored

    def _send(self, topic, events):
        self._broker.send(topic, [events[first : first + 1000] for first in range(0, len(events), 1000)])


@pytest.mark.parametrize("window", [0, 10], ids=["labelled", "joined"])
def test_served_logloss_is_the_progressive_one_unless_the_learner_sees_fresher_counts(tmp_path, kafka_broker, window):
    site, names, turn = Site(tmp_path, kafka_broker, window), [MAIN, WITHOUT], TURN_SECONDS * PER_SECOND
    names += [UNDELAYED] * bool(window)
    served, marks = {name: np.full(len(site.events), np.nan) for name in names}, []
    site.show_until(BACKLOG)
    with ExitStack() as stack:
        for name in names:
            (folder := tmp_path / name).mkdir()
            write_config(folder, **site.sections(name))
            stack.enter_context(forked(folder, "learn", "--name", name))
        settings = {"workers": 1, "models": names, "poll_seconds": 0.1}
        server = stack.enter_context(serving(tmp_path, settings, **site.sections(MAIN)))

        def has_caught_up():
            return all(server.get(f"/model?name={name}").json().get("events") == site.learnable for name in names)

        for first in range(BACKLOG, len(site.events), turn):
            wait_for(has_caught_up)
            asked = [{field: event[field] for field in FEATURES.fields} for event in site.events[first : first + turn]]
            for name in names:
                served[name][first : first + turn] = server.predict(candidates=asked, name=name)["ctr"]
            site.show_until(first + turn)
            if site.learnable >= BACKLOG:
                marks.append((site.learnable, {name: site.scored(name) for name in names}))

    (start, before), (end, after) = marks[0], marks[-1]
    labels = [event["click"] for event in site.events[start:end]]
    progressive = {name: (after[name].loss - before[name].loss) / (end - start) for name in names}
    logloss = {name: log_loss(labels, served[name][start:end]) for name in names}

    assert logloss[MAIN] == pytest.approx(progressive[MAIN], abs=BOUND)
    assert logloss[MAIN] < logloss[WITHOUT] - 5 * BOUND
    assert served[MAIN][start:end].sum() == pytest.approx(sum(labels), rel=0.1)
    if window:
        assert logloss[UNDELAYED] > progressive[UNDELAYED] + BOUND
