"""How each topic's messages are decoded: by the learner, and by whatever reads them again."""

from collections.abc import Collection

from onnstream.model.encoding.encoder import Encoder
from onnstream.model.encoding.settings import FeatureSettings, LimitSettings
from onnstream.model.errors import ConfigError
from onnstream.stream.formats.opening import open_format
from onnstream.stream.kafka.chunks import ChunkEncoder
from onnstream.stream.kafka.settings import ConversionSettings, JoinSettings, KafkaSettings


def open_encoders(
    kafka: KafkaSettings,
    join: JoinSettings | None,
    conversions: ConversionSettings | None,
    features: FeatureSettings,
    limits: LimitSettings,
    carried: tuple[str, ...],
) -> dict[str, ChunkEncoder]:
    """By topic: events, or impressions and clicks; and then any conversions."""
    join_id, conversion_id = join.id if join else None, conversions.id_beside(join) if conversions else None
    events = Encoder(features, limits, labelled=not join, carried=carried, join_id=join_id, conversion_id=conversion_id)
    encoders = {kafka.topic: ChunkEncoder(events, open_format(kafka, limits, kafka.topic, events.reader))}
    if join:
        _require_own_topic("[join] clicks_topic", join.clicks_topic, kafka, encoders)
        clicks = Encoder.for_clicks(features, limits, join.id)
        message_format = open_format(join.format_beside(kafka), limits, join.clicks_topic, clicks.reader)
        encoders[join.clicks_topic] = ChunkEncoder(clicks, message_format)
    if conversions:
        _require_own_topic("[conversions] topic", conversions.topic, kafka, encoders)
        named = Encoder.for_clicks(features, limits, conversions.id_beside(join), conversions.time)
        message_format = open_format(conversions.format_beside(kafka), limits, conversions.topic, named.reader)
        encoders[conversions.topic] = ChunkEncoder(named, message_format, "conversions")
    return encoders


def _require_own_topic(key: str, topic: str, kafka: KafkaSettings, taken: Collection[str]) -> None:
    if topic in (*taken, kafka.dead_letter_topic):
        others = " and from [join] clicks_topic" * (len(taken) > 1)
        raise ConfigError(f"{key} must differ from [kafka] topic and dead_letter_topic{others}")
