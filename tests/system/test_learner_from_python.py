import numpy as np
import pandas as pd

import onnstream
from onnstream.stream.simulator import Simulator
from onnstream.stream.store.store import Store
from tests.support.commands import call
from tests.support.processes import write_config
from tests.support.servers import serving_here


def test_a_store_from_python_is_served_and_each_event_is_learned_once_between_it_and_learn(tmp_path, kafka_broker):
    events = [event | {"ts": 1_700_000_000 + n} for n, event in enumerate(Simulator(seed=3).draw(3000)[0])]
    frame, topic, store = pd.DataFrame(events), kafka_broker.new_topic(), tmp_path / "snapshots"
    path = write_config(
        tmp_path,
        features=Simulator.features.model_dump(exclude_defaults=True) | {"time": "ts"},
        table={"memory_mb": 16},
        learn={"metrics_port": 0, "batch_size": 100},
        kafka={"bootstrap_servers": kafka_broker.address, "topic": topic},
    )
    learner = onnstream.Learner(path)
    learner.learn(frame[:1000])
    learner.save(store)
    with serving_here(store) as server:
        np.testing.assert_allclose(server.predict(candidates=events[:9])["ctr"], learner.predict(frame[:9]), rtol=1e-5)

    kafka_broker.send(topic, events[:2000])  # which still holds the frame's events
    call(tmp_path, "learn", "--stop-at-end")
    learner.learn(frame[1000:2000])
    np.testing.assert_allclose(onnstream.Scorer(store).predict(frame), learner.predict(frame), atol=1e-5)

    loaded = onnstream.Learner.load(store, path)
    assert np.isnan(loaded.learn(frame[1500:2500])).tolist() == [True] * 500 + [False] * 500
    assert loaded.metrics["already_learned"] == 500
    loaded.save(store)
    kafka_broker.send(topic, events[2000:])
    call(tmp_path, "learn", "--stop-at-end")
    assert Store(str(store)).catalog().checkpoints()[0].events == 3000
