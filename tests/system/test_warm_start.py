import json
import time

import numpy as np

from onnstream.stream.simulator import Simulator
from onnstream.stream.store.store import Store
from tests.support.commands import call
from tests.support.processes import write_config


def test_history_from_a_file_and_the_rest_from_the_topic_give_the_model_of_the_whole_file(tmp_path, kafka_broker):
    simulator, topic = Simulator(seed=3), kafka_broker.new_topic()
    events, later = simulator.draw(8000)[0], simulator.draw(2000)[0]
    start = int(time.time()) - 3600
    with kafka_broker.producer() as producer:
        for number, event in enumerate(events):  # the topic still holds the history too
            event["ts"] = start * 1000 + number
            producer.send(topic, json.dumps(event).encode(), timestamp_ms=event["ts"])
    for name, rows in (("history", events[:4000]), ("whole", events), ("later", later)):
        (tmp_path / name).write_text("\n".join(map(json.dumps, rows)))

    def configure(store):
        write_config(
            tmp_path,
            features=Simulator.features.model_dump(exclude_defaults=True) | {"time": "ts"},
            learn={"metrics_port": 0, "batch_size": 100},
            kafka={"bootstrap_servers": kafka_broker.address, "topic": topic},
            store={"url": store},
        )

    def scores():
        return np.array(call(tmp_path, "predict", "later").stdout.split()[1:], float)

    configure("warm")
    call(tmp_path, "train", "history", "--save")
    call(tmp_path, "learn", "--stop-at-end")
    warm = scores()
    configure("cold")
    call(tmp_path, "train", "whole", "--save")
    np.testing.assert_allclose(warm, scores(), atol=1e-6)

    # A file learned later leaves the learner's place on the topic alone.
    configure("warm")
    call(tmp_path, "train", "later", "--save", "--resume")
    call(tmp_path, "learn", "--stop-at-end")
    assert Store(str(tmp_path / "warm")).catalog().checkpoints()[0].events == 10_000
