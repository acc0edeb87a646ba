import threading
from contextlib import closing

from onnstream.model.encoding.encoder import Encoder
from onnstream.model.encoding.settings import LimitSettings
from onnstream.stream.history import History
from onnstream.stream.kafka.opening import open_source
from onnstream.stream.kafka.settings import ConversionSettings, JoinSettings, KafkaSettings
from onnstream.stream.period import Period
from tests.stream.kafka.reading import FEATURES, event


def test_ties_that_files_taught_leave_full_batches_with_their_own_labels_and_conversion_ids(kafka_broker):
    events = [event(n, seconds=n // 6) for n in range(14)]
    period, history = Period(FEATURES.fields), History.of(None, FEATURES.fields)
    period.add(Encoder(FEATURES).encode_records([*events[:7], *events[8:11]]).batch)
    impressions, clicks, conversions = (kafka_broker.new_topic() for _ in range(3))
    kafka_broker.send(impressions, events)
    kafka_broker.send(clicks, [event(8, seconds=5), event(11, seconds=5), event(-1, seconds=5000)])
    source = open_source(
        KafkaSettings(bootstrap_servers=kafka_broker.address, topic=impressions, workers=0),
        JoinSettings(clicks_topic=clicks, id="n"),
        FEATURES,
        LimitSettings(),
        conversions=ConversionSettings(topic=conversions, window_seconds=100),
        position=history.after_files(history.marks, period, {}).position(),
        stop_at_end=True,
        stopping=threading.Event(),
    )
    with closing(source):
        reads = [(batch.labels.tolist(), batch.conversion_ids.tolist()) for batch in iter(lambda: source.read(2), None)]
    assert [read for read in reads if read[0]] == [([0, 1], ["7", "11"]), ([0, 0], ["12", "13"])]
