"""Made-up OpenRTB bid requests of about 2 kB with their outcomes, and the same in Avro and Protobuf."""

import io
import json
import math
import random
from datetime import UTC, datetime
from functools import cache
from pathlib import Path

import fastavro
from google.protobuf import json_format, message_factory

from onnstream.model.encoding.settings import FeatureSettings
from onnstream.stream.formats.protobuf.descriptors import link_local
from onnstream.stream.formats.schema import ProtobufRules

PROTO = Path(__file__).with_name("schemas") / "bid.proto"
FEATURES = FeatureSettings(
    label="click",
    time="ts",
    categorical=(
        *("creative_id", "imp[0].tagid", "imp[0].banner.w", "imp[0].banner.h", "imp[0].banner.pos", "imp[1].tagid"),
        *("site.domain", "site.publisher.id", "device.devicetype", "device.make", "device.os"),
        *("device.connectiontype", "device.geo.country", "device.geo.city", "user.id", "ext.exchange"),
        *("hour(ts)", "weekday(ts)"),
    ),
    numeric=("imp[0].bidfloor", "device.geo.lat"),
    multi_valued=("site.cat", "user.data[*].segment[*].id"),
    defaults={"imp[0].banner.pos": 1},
)

_SIZES = [(300, 250), (728, 90), (320, 50), (160, 600)]
_DEVICES = [(4, "Apple", "iOS"), (4, "Samsung", "Android"), (5, "Apple", "iOS"), (2, "", "Windows")]
_PLACES = [
    ("DEU", "BY", "München", 48.14, 11.58),
    ("USA", "OH", "Dayton", 39.76, -84.19),
    ("JPN", "13", "東京", 35.68, 139.7),
]


def draw_bids(count, seed=0, seconds_apart=97.125):
    """Clicks depend on the first banner's size, the site, and one of the user's segments."""
    rng = random.Random(seed)
    return [_bid(rng, 1740787200 + seconds_apart * number) for number in range(count)]


def _bid(rng, time):
    def token(digits):
        return f"{rng.getrandbits(4 * digits):0{digits}x}"

    def imp(place):
        width, height = rng.choice(_SIZES)
        banner = {"w": width, "h": height, "format": [{"w": w, "h": h} for w, h in rng.sample(_SIZES, 2)]}
        banner |= {"battr": [1, 3, 8, 9], "mimes": ["image/png", "image/jpeg"]}
        banner |= {"pos": rng.choice([0, 1, 3])} if rng.random() < 0.8 else {}
        prices = {"bidfloor": round(rng.expovariate(1), 2), "bidfloorcur": "USD"}
        return {"id": str(place), "tagid": f"slot-{rng.randrange(12)}", "banner": banner, **prices, "secure": 1}

    def data(provider):
        segments = [{"id": f"{provider}-{n}", "value": "1"} for n in rng.sample(range(20), rng.randrange(9))]
        return {"id": provider, "name": f"{provider}.example", "segment": segments}

    site, (device_type, make, system) = rng.randrange(8), rng.choice(_DEVICES)
    country, region, city, lat, lon = rng.choice(_PLACES)
    bid = {
        "id": token(32),
        "imp": [imp(place + 1) for place in range(rng.choice([1, 1, 2]))],
        "site": {
            "id": str(100 + site),
            "domain": f"news{site}.example",
            "cat": [f"IAB{n}" for n in rng.sample(range(1, 9), rng.randrange(4))],
            "page": f"https://news{site}.example/2025/03/story-{token(12)}?utm_source=feed&utm_medium=social",
            "ref": f"https://search.example/results?q={token(16)}",
            "keywords": "weather,travel,football,recipes,markets",
            "publisher": {"id": f"pub-{site // 2}", "name": f"Publisher {site // 2}"},
        },
        "device": {
            "ua": f"Mozilla/5.0 ({system}; {make}) AppleWebKit/605.1.15 (KHTML, like Gecko) Mobile/15E148 Safari/604.1",
            "ip": f"192.0.2.{rng.randrange(256)}",
            "geo": {
                "lat": lat,
                "lon": lon,
                "country": country,
                "region": region,
                "city": city,
                "zip": "10001",
                "type": 2,
            },
            "devicetype": device_type,
            "make": make,
            "model": f"model {rng.randrange(30)}",
            "os": system,
            "osv": f"{rng.randrange(12, 18)}.{rng.randrange(6)}",
            "language": "en",
            "connectiontype": rng.choice([0, 2, 6]),
            "ifa": token(32),
        },
        "user": {
            "id": f"user-{rng.randrange(300)}",
            "buyeruid": token(32),
            "consent": token(240),
            "data": [data("interests"), data("intent")],
        },
        "at": 1,
        "tmax": 120,
        "cur": ["USD", "EUR"],
        "bcat": ["IAB7-39", "IAB8-18", "IAB25", "IAB26"],
        "badv": ["rival.example", "casino.example"],
        "ext": {"exchange": rng.choice(["north", "south"]), "region": "eu-1"},
        "ts": datetime.fromtimestamp(time, UTC).isoformat(timespec="milliseconds")[:-6] + "Z",
        "creative_id": 9_007_199_254_740_993 + rng.randrange(10),
    }
    is_keen = any(segment["id"] == "intent-3" for segment in bid["user"]["data"][1]["segment"])
    logit = -2.5 + 1.5 * (bid["imp"][0]["banner"]["w"] == 300) + 0.15 * site + is_keen
    return bid | {"click": int(rng.random() < 1 / (1 + math.exp(-logit)))}


def record(name, /, **fields):
    return {"type": "record", "name": name, "fields": [{"name": key, "type": kind} for key, kind in fields.items()]}


def array(items):
    return {"type": "array", "items": items}


def _strings(*names):
    return dict.fromkeys(names, "string")


_GEO = record("Geo", lat="float", lon="float", **_strings("country", "region", "city", "zip"), type="int")
AVRO_DEVICE = record(
    "ads.Device",
    **_strings("ua", "ip", "make", "model", "os", "osv", "language", "ifa"),
    geo=["null", _GEO],
    devicetype="int",
    connectiontype="int",
)
_BANNER = record(
    "Banner",
    w="int",
    h="int",
    pos=["null", "int"],
    format=array(record("Size", w="int", h="int")),
    battr=array("int"),
    mimes=array("string"),
)
_DATA = record("Data", id="string", name="string", segment=array(record("Segment", id="string", value="string")))


def avro_schema(device=AVRO_DEVICE):
    """With the name "ads.Device", the schema refers to that one."""
    imp = record(
        "Imp", **_strings("id", "tagid", "bidfloorcur"), banner=["null", _BANNER], bidfloor="double", secure="int"
    )
    site = _strings("id", "domain", "page", "ref", "keywords")
    return record(
        "ads.Bid",
        id="string",
        imp=array(imp),
        site=[
            "null",
            record("Site", **site, cat=array("string"), publisher=record("Publisher", **_strings("id", "name"))),
        ],
        device=device,
        user=record("User", **_strings("id", "buyeruid", "consent"), data=array(_DATA)),
        at="int",
        tmax="int",
        **dict.fromkeys(("cur", "bcat", "badv"), array("string")),
        ext={"type": "map", "values": "string"},
        ts={"type": "long", "logicalType": "timestamp-millis"},
        creative_id="long",
        click="int",
    )


def for_avro(bid):
    return bid | {"ts": datetime.fromisoformat(bid["ts"])}


@cache
def bid_class():
    return message_factory.GetMessageClass(link_local(PROTO, ProtobufRules()).root.message_types_by_name["Bid"])


def for_protobuf(bid):
    return json_format.ParseDict(bid, bid_class()())


def framed_bids(bids, kind, registry_url, topic):
    return [value for value, _ in serialized_bids(bids, kind, registry_url, topic)]


def serialized_bids(bids, kind, registry_url, topic, write_id=None):
    """Values and headers by Confluent's serializers, which register the schemas and those that they refer to."""
    from confluent_kafka.schema_registry import Schema, SchemaReference, SchemaRegistryClient
    from confluent_kafka.serialization import SerializationContext

    conf = {"schema.id.serializer": write_id} if write_id else None
    with SchemaRegistryClient({"url": registry_url}) as client:
        if kind == "avro":
            from confluent_kafka.schema_registry.avro import AvroSerializer

            client.register_schema("device", Schema(json.dumps(AVRO_DEVICE), "AVRO"))
            schema = Schema(json.dumps(avro_schema("ads.Device")), "AVRO", [SchemaReference("ads.Device", "device", 1)])
            serialize, values = AvroSerializer(client, schema, conf=conf), map(for_avro, bids)
        elif kind == "protobuf":
            from confluent_kafka.schema_registry.protobuf import ProtobufSerializer

            serialize, values = ProtobufSerializer(bid_class(), client, conf), map(for_protobuf, bids)
        else:
            from confluent_kafka.schema_registry.json_schema import JSONSerializer

            schema = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "Bid", "type": "object"}
            serialize, values = JSONSerializer(json.dumps(schema), client, conf=conf), bids
        contexts = [SerializationContext(topic, "value", []) for _ in bids]
        return [(serialize(value, context), context.headers) for value, context in zip(values, contexts, strict=True)]


SMALL_EVENT = {"ext": {"exchange": "north"}, "site": "news", "slot": {"width": 300}, "click": 1}
SMALL_FEATURES = FeatureSettings(label="click", categorical=("ext.exchange", "position", "site", "slot.width"))


def small_event_as(kind):
    """Its schema and its payload, for a serializer that takes no imports."""
    if kind == "JSON":
        return b'{"type": "object"}', json.dumps(SMALL_EVENT).encode()
    if kind == "PROTOBUF":
        file = link_local(PROTO.with_name("event.proto"), ProtobufRules()).root
        event = message_factory.GetMessageClass(file.message_types_by_name["Event"])(**SMALL_EVENT)
        return file.serialized_pb, event.SerializeToString()
    ext, slot = {"type": "map", "values": "string"}, record("Slot", width="int")
    schema = record("Event", ext=ext, site="string", slot=slot, click="int")
    fastavro.schemaless_writer(payload := io.BytesIO(), schema, SMALL_EVENT)
    return json.dumps(schema).encode(), payload.getvalue()
