import sys
import tracemalloc
import uuid
import zlib

import pytest

from onnstream.model.encoding.encoder import Encoder
from onnstream.model.errors import ConfigError, Failure
from onnstream.stream.formats.registries.interface import RegistryDown
from onnstream.stream.formats.registries.opening import open_registry
from onnstream.stream.formats.settings import FormatSettings
from tests.model.encoding.twins import assert_same_batch
from tests.stream.formats.decoding import assert_walk_equals_library, encode, mutations, opened, reasons
from tests.support.bids import SMALL_EVENT, SMALL_FEATURES, small_event_as
from tests.support.brokers import require_java
from tests.support.registries import StandInGlue, frame, from_java

GLUE = "glue://eu-west-1"
VERSION = uuid.UUID(int=7)


@pytest.fixture
def glue(monkeypatch, tmp_path):
    with StandInGlue() as stand_in:
        stand_in.schemas[str(VERSION)] = {"DataFormat": "JSON", "SchemaDefinition": "{}"}
        variables = {"ENDPOINT_URL": stand_in.url, "ENDPOINT_URL_GLUE": stand_in.url, "EC2_METADATA_DISABLED": "true"}
        variables |= dict.fromkeys(("ACCESS_KEY_ID", "SECRET_ACCESS_KEY"), "testing")
        variables |= dict.fromkeys(("CONFIG_FILE", "SHARED_CREDENTIALS_FILE"), str(tmp_path / "absent"))
        for name, value in variables.items():
            monkeypatch.setenv(f"AWS_{name}", value)
        yield stand_in


@pytest.mark.slow
def test_messages_from_glues_own_serializer_are_read_in_every_format(glue):
    require_java()
    written = {kind: small_event_as(kind) for kind in ("AVRO", "PROTOBUF", "JSON")}
    orders = [(kind, compression, *written[kind]) for kind in written for compression in ("NONE", "ZLIB")]
    messages = [value for value, _ in from_java("Glue", glue.url, orders)]
    framed = opened(schema_registry=GLUE)
    encoded, left = assert_walk_equals_library(framed, messages, SMALL_FEATURES)
    assert (encoded.rejections, left) == ([], 0)
    assert_same_batch(encoded.batch, Encoder(SMALL_FEATURES).encode_records([SMALL_EVENT] * 6).batch)
    encoded, _ = assert_walk_equals_library(framed, mutations(messages, 600, keep=18), SMALL_FEATURES)
    assert {"not_avro", "not_protobuf", "not_json"} <= set(reasons(encoded))


def test_compressed_message_is_inflated_only_up_to_the_limit(glue):
    framed, head, good = opened(schema_registry=GLUE), b"\3\5" + VERSION.bytes, zlib.compress(b'{"click": 1}')
    messages = [head + each for each in (good, zlib.compress(bytes(30 << 20)), good[:-2], good + b"more")]
    encode(framed, messages[:1], SMALL_FEATURES)
    tracemalloc.start()
    encoded = encode(framed, messages, SMALL_FEATURES)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (len(encoded.batch), reasons(encoded)) == (1, ["too_large", "not_json", "not_json"])
    assert peak < 8 << 20


def test_each_refusal_of_glue_is_an_outage_a_missing_schema_or_fatal(glue):
    framed = opened(schema_registry=GLUE)

    def detail_for(number):
        return encode(framed, [b"\3\0" + number.to_bytes(16) + b"{}"], SMALL_FEATURES).rejections[0].detail

    assert open_registry(FormatSettings(schema_registry=GLUE)).reach() == f"{GLUE} answers"
    assert detail_for(8) == f"schema version {uuid.UUID(int=8)}: the registry has no such schema"
    assert "not AWS Glue's" in encode(framed, [frame(1) + b"{}"], SMALL_FEATURES).rejections[0].detail
    glue.refusal = "AccessDeniedException"
    assert "glue:GetSchemaVersion" in detail_for(9)
    glue.refusal = "UnrecognizedClientException"
    with pytest.raises(Failure, match="refused our AWS credentials") as caught:
        detail_for(10)
    assert not isinstance(caught.value, RegistryDown)
    glue.refusal = "ThrottlingException"
    with pytest.raises(RegistryDown, match="ThrottlingException"):
        detail_for(10)
    glue.stop()
    with pytest.raises(RegistryDown, match=GLUE):
        detail_for(10)


def test_missing_botocore_is_named_in_one_line(monkeypatch):
    monkeypatch.delitem(sys.modules, "onnstream.stream.formats.registries.glue", raising=False)
    monkeypatch.setitem(sys.modules, "botocore.session", None)
    with pytest.raises(ConfigError, match=r'Glue.*pip install "\.\[s3\]"$'):
        opened(schema_registry=GLUE)
