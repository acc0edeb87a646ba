"""From a request's bytes to its rows."""

import json
import math
import random

import msgspec
import numpy as np
import pytest

from onnstream.model.encoding.encoder import Encoder
from onnstream.model.encoding.json import syntax
from onnstream.model.encoding.json.outline import outline
from onnstream.model.encoding.json.tokens import nesting_depth
from onnstream.model.encoding.request import encode_request
from onnstream.model.encoding.settings import FeatureSettings, LimitSettings
from onnstream.model.encoding.values import BadValue
from onnstream.model.serving.envelopes import BadQuery, open_batch
from onnstream.model.serving.query import parse_query, read_query
from tests.model.encoding.twins import JsonWriter, nested_features

W, H, TAG = "imp[0].banner.w", "imp[0].banner.h", "imp[0].tagid"
ENCODER = Encoder(
    FeatureSettings(
        label="y",
        categorical=[W, H, TAG, "user.os", "user.geo.city", "ad", "ad.size", "cat[0]", "cat.main"],
        numeric=["imp[0].floor"],
        multi_valued=["imp[*].id", "cat"],
        defaults={"user.os": "other"},
    ),
    scoring=True,
)
BANNER = {"id": 1, "tagid": "top", "floor": 2, "banner": {"w": 300, "h": 250}}
VIDEO = {"id": 2, "video": {"w": 640}}
USER = {"os": "ios", "geo": {"city": "Oslo"}}


def rows_of(batch, shared=None, cuts=()):
    """Each row's keys, scales and lists, with those that it takes from its context filled in."""

    def lists(keys, sizes):
        pieces = iter(np.split(keys, sizes.cumsum()))
        return [[next(pieces).tolist() for _ in row] for row in sizes]

    bags = lists(batch.bag_keys, batch.bag_sizes)
    if shared:
        contexts = lists(shared.keys, shared.sizes)
        bags = [
            [own or inherited for own, inherited in zip(row, contexts[context], strict=True)]
            for row, context in zip(bags, shared.context_of, strict=True)
        ]
    return list(zip(batch.keys.tolist(), map(str, (batch.scales + 0).tolist()), bags, strict=True))


def read(body, encoder=ENCODER, is_batch=False):
    text, limits = (body if isinstance(body, str) else json.dumps(body)).encode(), LimitSettings()
    if is_batch:
        query = read_query(*open_batch(text, limits), encoder.reader, limits)
    else:
        query = parse_query(text, encoder.reader, limits)
    return rows_of(*query.candidates(encoder, math.nan))


@pytest.mark.parametrize(
    ("context", "candidate", "whole"),
    [
        ({"imp": [BANNER, VIDEO], "ad": 1}, {"imp": [VIDEO]}, {"imp": [VIDEO], "ad": 1}),
        ({"user": USER, "ad": 1}, {"user": {"geo": {}}}, {"ad": 1}),
        *(({"imp": [BANNER], "ad": 1}, {"imp": nothing}, {"ad": 1}) for nothing in (None, [], [{}], [None], {}, "", 7)),
        ({W: 300, "user.os": "ios"}, {"imp": [VIDEO]}, {"imp": [VIDEO], "user.os": "ios"}),
        ({"imp": [BANNER]}, {W: 728}, {"imp": [BANNER], W: 728}),
        ({"imp": [BANNER]}, {W: None}, {"imp": [BANNER | {"banner": {"h": 250}}]}),
        ({"imp": [BANNER]}, {"imp[0].banner": {"w": 728}}, {"imp": [BANNER | {"banner": {"w": 728}}]}),
        ({"imp": [BANNER]}, {"imp[0]": VIDEO}, {"imp[*].id": 1}),
        ({"user": USER}, {"user.geo": None}, {"user.os": "ios"}),
        ({"user": USER}, {"use": {}, "users": {}, "user.ge": {}, "x": {"user": {}}}, {"user": USER}),
        ({"user": USER}, {"user": {"geo": {"city": "Rome"}}, "user.geo.city": "Bern"}, {"user.geo.city": "Bern"}),
        ({"cat": ["a", "b"], "cat.main": "a"}, {"cat": []}, {"cat.main": "a"}),
        ({"ad": 1, "ad.size": "large"}, {"ad": 2}, {"ad": 2, "ad.size": "large"}),
        ({"ad": 1, "ad.size": "large"}, {"ad": None}, {"ad.size": "large"}),
    ],
    ids=json.dumps,
)
def test_a_candidates_key_replaces_all_that_lies_under_it(context, candidate, whole):
    expected = rows_of(ENCODER.encode_records([context, whole, context]).batch)
    request = {"features": context, "candidates": [{}, candidate, {}]}
    assert read(request) == expected
    assert read({"requests": [request, {"features": context}, request]}, is_batch=True) == [
        *expected,
        expected[0],
        *expected,
    ]
    assert rows_of(encode_request(ENCODER, context, request["candidates"])) == expected


def test_awkward_requests_are_read_as_the_plain_twin_reads_them():
    encoder, writer, compared = Encoder(nested_features(2), scoring=True), JsonWriter(0), 0
    for _ in range(600):
        context, *candidates = (writer.event() for _ in range(3))
        body = f'{{"features": {context}, "candidates": {writer.spaced("[]", candidates)}}}'
        if "NaN" in body or "Infinity" in body:
            continue
        request = syntax.decode(body.encode())
        try:
            expected = rows_of(encode_request(encoder, request["features"], request["candidates"]))
        except BadValue as bad:
            with pytest.raises(BadQuery) as refused:
                read(body, encoder)
            assert str(refused.value).partition(":")[0] == bad.detail.partition(":")[0], body
        else:
            assert read(body, encoder) == expected, body
            compared += 1
    assert compared > 100


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ({"features": None, "candidates": [{"ad": 1}]}, {"candidates": [{"ad": 1}]}),
        ({"features": {"ad": 1}, "candidates": None}, {"features": {"ad": 1}}),
        ({"features": None, "candidates": None}, {}),
        (
            {"features": {"ad": 1}, "candidates": [None, {"ad": 2}, None]},
            {"candidates": [{"ad": ad} for ad in (1, 2, 1)]},
        ),
        ({"features": {"imp": None, "user": {"geo": None}, "cat": None}}, {}),
        (
            {"features": {"imp": [None, {"id": None}, VIDEO], "cat": ["a", None]}},
            {"features": {"imp[*].id": 2, "cat": ["a"]}},
        ),
    ],
    ids=json.dumps,
)
def test_null_is_read_as_absent(written, meant):
    assert read(written) == read(json.dumps(written, indent=1)) == read(meant)
    assert read({"requests": [written] * 2, "partial": None}, is_batch=True) == read(meant) * 2


def test_the_outline_of_a_batch_is_what_a_parser_finds():
    writer, members = JsonWriter(1), np.empty((3, 4), np.int64)
    for _ in range(300):
        requests = [writer.event().encode() for _ in members]
        body = b'{"\\"[": ",:", "requests": [%s], "later": [1, 2]}' % b",".join(requests)
        assert outline(body, members) == (nesting_depth(body), 3, 3)
        assert [(body[start:end], levels, keys) for start, end, levels, keys in members.tolist()] == [
            (each, nesting_depth(each), len(json.loads(each, object_pairs_hook=list, parse_int=str)))
            for each in requests
        ]


def test_a_damaged_batch_is_scored_whole_only_if_it_is_still_json():
    request = {"features": {"ad": 'a"\\[', "imp": [BANNER]}, "candidates": [None, {"ad": 2}]}
    whole, draw, scored = json.dumps({"requests": [request, {}, request]}), random.Random(0), 0
    for _ in range(2000):
        at = draw.randrange(len(whole))
        body = whole[:at] + draw.choice(["", *'"\\[]{},: n']) + whole[at + draw.choice([0, 1, 1, 2, 1000]) :]
        try:
            rows = read(body, is_batch=True)
        except BadQuery:
            continue
        assert rows == [row for each in msgspec.json.decode(body)["requests"] for row in read(each)], body
        scored += 1
    assert scored > 100
