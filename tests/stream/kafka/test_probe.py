import json

from onnstream.stream.kafka.probe import find_topic, sample_messages
from onnstream.stream.kafka.settings import KafkaSettings


def test_a_sample_holds_the_latest_messages_of_the_partitions_that_have_any(kafka_broker):
    kafka, topic = KafkaSettings(bootstrap_servers=kafka_broker.address), kafka_broker.new_topic(3)
    assert sample_messages(kafka, topic, 4) == []

    kafka_broker.send(topic, [{"n": n} for n in range(10)], partition=0)
    kafka_broker.send(topic, [{"n": n} for n in range(10, 20)], partition=2)

    assert [json.loads(message)["n"] for message in sample_messages(kafka, topic, 4)] == [8, 9, 18, 19]
    assert "partitions: 3; messages: 20" in find_topic(kafka, topic)
