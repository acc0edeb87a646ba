"""A bid request in OpenRTB's Protobuf has the keys that it has in OpenRTB's JSON."""

import json

import pytest
from google.protobuf import message_factory, text_format

from onnstream.model.encoding.encoder import Encoder
from onnstream.model.encoding.settings import FeatureSettings, LimitSettings
from onnstream.model.errors import ConfigError
from onnstream.stream.formats.protobuf.descriptors import link_local
from onnstream.stream.formats.schema import ProtobufRules
from onnstream.stream.kafka.encoders import open_encoders
from onnstream.stream.kafka.settings import KafkaSettings
from tests.model.encoding.twins import assert_same_batch
from tests.stream.formats.decoding import assert_walk_equals_library, mutations, opened
from tests.support import bids
from tests.support.registries import StandInRegistry

FOLDER = bids.PROTO.with_name("rtb")
LOG = """
request {
  imp {
    secure: true api: [VPAID, MRAID] native { request_native { placements: 2 } }
    [partner.imp] { billing_id: [9007199254740993, 5] ampad: ALLOWED rewarded: false }
    [partner.gpid]: "top" [partner.pricing] { tier: "gold" } [partner.late_ext] { billing_id: 6 }
  }
  site { cat: [IAB1_1, IAB11] context: GAME [partner.ext] { tier: "plain" } }
  user { gender: FEMALE [partner.segments]: ["a", "b"] }
  devicetype: PHONE
}
strategy: EXPLOIT retargeted: true click: true
"""
EXT = {"billing_id": [9007199254740993, 5], "ampad": 3, "rewarded": 0}
EXT |= {"gpid": "top", "pricing": {"tier": "gold"}, "late_ext": {"billing_id": [6]}}
REQUEST = {
    "imp": [{"secure": 1, "api": [1, 3], "native": {}, "ext": EXT}],
    "site": {"cat": ["IAB1-1", "IAB11"], "context": 2, "ext": {"tier": "plain"}},
    "user": {"gender": "F", "ext": {"segments": ["a", "b"]}},
    "devicetype": 4,
}
EVENT = {"request": REQUEST, "strategy": "EXPLOIT", "retargeted": True, "click": True}
SINGLE = "secure ext.ampad ext.rewarded ext.gpid ext.pricing.tier native.request_native.placements imp.ampad gpid"
FEATURES = FeatureSettings(
    label="click",
    categorical=(
        *(f"request.imp[0].{name}" for name in SINGLE.split()),
        *(f"request.{name}" for name in ("devicetype", "site.context", "site.ext.tier", "user.gender")),
        *("strategy", "retargeted"),
    ),
    multi_valued=tuple(
        f"request.{name}" for name in ("imp[0].api", "imp[0].ext.billing_id", "site.cat", "user.ext.segments")
    ),
)


@pytest.fixture(scope="module")
def write():
    log = link_local(FOLDER / "log.proto", ProtobufRules()).root.message_types_by_name["Log"]

    def written(text):
        message = message_factory.GetMessageClass(log)()
        return text_format.Parse(text, message, descriptor_pool=log.file.pool).SerializeToString()

    return written


@pytest.fixture(scope="module")
def bare():
    return opened(schema_file=FOLDER / "log.proto")


def test_request_reads_as_openrtbs_json_and_the_record_around_it_as_ordinary_json(bare, write):
    assert json.dumps(bare.parse(write(LOG)), sort_keys=True) == json.dumps(EVENT, sort_keys=True)  # 1 is not true
    encoded, left = assert_walk_equals_library(bare, [write(LOG)], FEATURES)
    assert_same_batch(encoded.batch, Encoder(FEATURES).encode_records([EVENT]).batch)
    assert left == 0


def test_walk_equals_the_library_where_fields_share_a_key(bare, write):
    older = 'request { site { context_22: "2" } }', 'request { site { context: GAME context_22: "7" } }'
    assert bare.parse(write(older[0]))["request"] == {"site": {"context": "2"}}
    messages = [write(text) for text in (LOG, *older, 'request { imp { [partner.gpid]: "a" } }')]
    whole = FeatureSettings(label="click", categorical=("request.imp[0].ext",))
    for features in (FEATURES, whole):
        assert len(assert_walk_equals_library(bare, messages + mutations(messages, 1500), features)[0].batch) > 50


def test_request_from_a_registry_reads_the_same(write):
    with StandInRegistry() as registry:
        references = []
        for name in ("request.proto", "extensions.proto", "log.proto"):
            head = registry.register((FOLDER / name).read_text(), "PROTOBUF", name, references)
            references.append({"name": name, "subject": name, "version": 1})
        assert opened(schema_registry=registry.url).parse(head + b"\0" + write(LOG)) == EVENT


@pytest.mark.parametrize(
    ("spelling", "numbers", "devicetype", "strategy"),
    [(2, None, "PHONE", "EXPLOIT"), (2, True, 4, 1), (3, False, "PHONE", "EXPLOIT")],
)
def test_stored_model_keeps_its_keys_and_so_does_one_that_asks_to(write, spelling, numbers, devicetype, strategy):
    kafka = KafkaSettings(schema_file=FOLDER / "log.proto", protobuf_numbers=numbers)
    features = FEATURES.model_copy(update={"spelling": spelling})
    event = open_encoders(kafka, None, None, features, LimitSettings(), ())["events"].message_format.parse(write(LOG))
    assert (event["request"]["devicetype"], event["strategy"]) == (devicetype, strategy)
    assert {"imp", "gpid"} <= event["request"]["imp"][0].keys()


def test_file_of_extensions_says_which_message_to_name(write):
    with pytest.raises(ConfigError, match=r'schema_message = "exchange\.BidRequest"$'):
        opened(schema_file=FOLDER / "extensions.proto")
    bare = opened(schema_file=FOLDER / "extensions.proto", schema_message="exchange.BidRequest")
    assert bare.parse(write('request { imp { [partner.gpid]: "a" } }')[2:]) == {"imp": [{"ext": {"gpid": "a"}}]}


@pytest.mark.parametrize("under", ["", "ext."])
def test_bidders_own_extensions_of_the_request_lie_where_the_configuration_names_them(write, under):
    features = FeatureSettings(label=f"{under}click", categorical=(f"{under}creative_id", "devicetype"))
    bare = opened(features=features, schema_file=FOLDER / "extensions.proto", schema_message="BidRequest")
    message = write("request { devicetype: PHONE [partner.click]: true [partner.creative_id]: 17 }")[2:]
    event = {f"{under}click": 1, f"{under}creative_id": 17, "devicetype": 4}
    encoded, _ = assert_walk_equals_library(bare, [message], features)
    assert_same_batch(encoded.batch, Encoder(features).encode_records([event]).batch)


def test_schema_that_declares_its_own_ext_keeps_it(tmp_path):
    (tmp_path / "request.proto").write_text("""edition = "2023"; import "google/protobuf/wrappers.proto";
        message BidRequest {
          message Ext { bool coppa = 1; extensions 500 to max; }
          message Imp { google.protobuf.BoolValue instl = 1; }
          repeated Imp imp = 2;
          Ext ext = 3;
        }
        extend BidRequest.Ext { string query = 500; }""")
    message = b"\x12\x04\x0a\x02\x08\x01" + b"\x1a\x06\x08\x01\xa2\x1f\x01q"
    parsed = opened(schema_file=tmp_path / "request.proto").parse(message)
    assert repr(parsed) == repr({"imp": [{"instl": 1}], "ext": {"coppa": 1, "query": "q"}})
