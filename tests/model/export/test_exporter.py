import math
from dataclasses import replace
from functools import cache

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnstream.model.encoding.settings import FeatureSettings
from onnstream.model.errors import Failure
from onnstream.model.export.exporter import export_model
from onnstream.model.scorer import ModelScorer
from onnstream.model.settings import ModelSettings
from tests.support.exports import (
    EVERY_KIND,
    OF_CANDIDATES,
    Bidder,
    auctions_of,
    new_learner,
    raw_events,
    scores_of,
    teach,
)

EVENTS = raw_events(3000)
LATER = raw_events(100, seed=1) + raw_events(100, seed=2, reach=3) + [{}] * 5


def bidder_of(scorer, candidate_fields=OF_CANDIDATES, most_ids=None):
    return Bidder(export_model(scorer, candidate_fields, most_ids, {}, "unused").files.model)


def assert_same(bidder, scorer, auctions):
    for auction in auctions:
        found, wanted = bidder.score(auction), scores_of(scorer, auction)
        assert found.keys() == wanted.keys()
        for name, own in wanted.items():
            np.testing.assert_allclose(found[name], own, rtol=2e-5, err_msg=f"{name} of {auction}")


@cache
def snapshot():
    return teach(new_learner(), EVENTS).export("full")


@cache
def pair():
    return bidder_of(scorer := ModelScorer(snapshot())), scorer


@pytest.mark.parametrize(
    "fields", [OF_CANDIDATES, EVERY_KIND.fields, ("ad",), ("age",), ("visits",), ("tags",), EVERY_KIND.fields[1:]]
)
def test_every_output_is_the_servers_whichever_fields_are_the_candidates(fields):
    scorer = ModelScorer(snapshot())
    scores = scores_of(scorer, auctions_of(LATER, fields, len(LATER))[0])
    assert scores.keys() == {"ctr", "cvr", "spread", "cvr_spread"}
    assert min(np.ptp(own) for own in scores.values()) > 1e-3
    assert_same(bidder_of(scorer, fields), scorer, auctions_of(LATER, fields))


@pytest.mark.parametrize(
    "model",
    [
        ModelSettings(preset="small"),
        ModelSettings(preset="paper", hidden=(16, 8, 4)),
        ModelSettings(hidden=(5,), embedding_dim=3, linear_term=False),
    ],
    ids=["small", "paper", "bare"],
)
@pytest.mark.slow
def test_other_shapes_of_onn(model):
    scorer = ModelScorer(teach(new_learner(conversions=False, model=model), EVENTS[:1000]).export("full"))
    assert_same(bidder_of(scorer), scorer, auctions_of(LATER))


@pytest.mark.parametrize(
    ("features", "options", "events"),
    [
        (EVERY_KIND, {}, []),
        (EVERY_KIND, {}, raw_events(3000, click_rate=0.001)),
        (EVERY_KIND, {"served_rows": "float32"}, EVENTS[:600]),
        (EVERY_KIND.model_copy(update={"spelling": 1}), {}, EVENTS[:600]),
        (EVERY_KIND.model_copy(update={"spelling": 2}), {}, EVENTS[:600]),
        (EVERY_KIND.model_copy(update={"label": None, "history": ()}), {}, EVENTS[:600]),
        (FeatureSettings(label="click", categorical=("ad",)), {"conversions": False}, EVENTS[:600]),
    ],
    ids=["untaught", "rare clicks", "float32", "spelling 1", "spelling 2", "cvr alone", "one field"],
)
def test_other_models(features, options, events):
    scorer = ModelScorer(teach(new_learner(features, **options), events).export("full"))
    assert_same(bidder_of(scorer), scorer, auctions_of(LATER))


def test_a_delta_that_has_evicted_ids():
    learner = new_learner(memory_mb=1, admit_after=1)
    base = ModelScorer(teach(learner, EVENTS).export("full"))
    delta = teach(learner, raw_events(3000, seed=3, reach=20)).export("delta")
    assert len(delta.parts["rows"]["removed"]) > 100
    scorer = base.with_delta(delta)
    assert_same(bidder_of(scorer), scorer, auctions_of(LATER))


def test_a_number_on_the_edge_of_a_bucket_falls_on_the_servers_side():
    edges = [sign * math.exp(half / 2) for half in (*range(-8, 9), -130, 170) for sign in (1, -1)]
    steps = [
        float(np.nextafter(kind(edge), kind(to))) for edge in edges for kind in (float, np.float32) for to in (0, 1e38)
    ]
    numbers = [*edges, *steps, 0.0, -0.0, 5e-324, -5e-324, 1e-40, 1e38, 18, 30, 50, 17.999]
    rows = [dict.fromkeys(("age", "price", "quality"), each) for each in numbers] + [{"price": 1.7976931348623157e308}]
    events = [row | {"click": int(at % 3 == 0), "time": 1e9} for at, row in enumerate(rows)] * 20
    scorer = ModelScorer(teach(new_learner(admit_after=1), events).export("full"))
    assert_same(bidder_of(scorer, EVERY_KIND.fields), scorer, [{"features": {}, "candidates": rows}])


_CATEGORY = st.none() | st.booleans() | st.integers(-3, 30) | st.text(max_size=4) | st.sampled_from(["i1", "3.0", " 4"])
_NUMBER = st.none() | st.floats(-1e38, 1e38) | st.integers(-5, 60)
_ROW = st.fixed_dictionaries(
    {},
    optional=dict.fromkeys(EVERY_KIND.categorical, _CATEGORY)
    | dict.fromkeys(EVERY_KIND.numeric + EVERY_KIND.scaled, _NUMBER)
    | dict.fromkeys(EVERY_KIND.multi_valued, st.lists(_CATEGORY, max_size=14)),
)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(_ROW, min_size=1, max_size=4))
def test_any_values_score_as_on_a_server(rows):
    assert_same(*pair(), auctions_of(rows))


def test_a_number_that_is_not_finite_is_missing():
    rows = [{"price": each, "quality": each} for each in (None, math.inf, -math.inf)]
    for scores in pair()[0].score({"features": {"floor": math.inf, "visits": -math.inf}, "candidates": rows}).values():
        assert np.isfinite(scores[0]) and scores == pytest.approx(scores[[0, 0, 0]], rel=1e-6)


def test_an_auction_may_have_no_candidates():
    assert [own.shape for own in pair()[0].score({"features": {}, "candidates": []}).values()] == [(0,)] * 4


def test_a_cvr_that_is_not_fit_to_bid_on_is_nan():
    scorer = ModelScorer(replace(snapshot(), unfit={"cvr": "too few conversions"}))
    bidder, auction = bidder_of(scorer), auctions_of(LATER)[0]
    scores = bidder.score(auction)
    assert np.isnan([scores["cvr"], scores["cvr_spread"]]).sum() == 10
    assert scores["ctr"] == pytest.approx(scores_of(scorer, auction)["ctr"], rel=2e-5)
    assert bidder.facts["unfit"] == {"cvr": "too few conversions"}


def test_the_graph_is_valid_and_has_the_fixed_interface_in_standard_operators():
    model = onnx.load_from_string(export_model(pair()[1], OF_CANDIDATES, None, {}, "unused").files.model)
    onnx.checker.check_model(model, full_check=True)
    assert {node.domain for node in model.graph.node} == {""}
    assert {each.name: (each.type, each.shape) for each in pair()[0].session.get_inputs()} == {
        "context": ("tensor(int64)", [3]),
        "context_numbers": ("tensor(double)", [3]),
        "context_lists": ("tensor(int64)", [1, "context_lists_length"]),
        "candidates": ("tensor(int64)", ["candidates", 2]),
        "candidate_numbers": ("tensor(double)", ["candidates", 2]),
        "candidate_lists": ("tensor(int64)", ["candidates", 1, "candidate_lists_length"]),
    }
    facts = pair()[0].facts
    assert (facts["context_fields"], facts["candidate_fields"]) == (["site", "user", "device.os"], ["ad", "campaign"])


def test_the_vectors_hold_for_a_port_and_catch_one_that_leaves_out_a_rule():
    bidder = bidder_of(pair()[1])
    vectors = bidder.facts["vectors"]
    assert [bidder.key(each["field"], each["value"]) for each in vectors["values"]] == [
        e["key"] for e in vectors["values"]
    ]

    def has_right_inputs(auction):
        inputs = bidder.inputs(auction["features"], auction["candidates"])
        wanted = {name: np.array(auction["inputs"][name], own.dtype) for name, own in inputs.items()}
        return all(np.array_equal(inputs[name], wanted[name], equal_nan=True) for name in auction["inputs"])

    for auction in vectors["auctions"]:
        assert has_right_inputs(auction)
        for name, scores in bidder.score({key: auction[key] for key in ("features", "candidates")}).items():
            assert scores == pytest.approx(auction["outputs"][name], rel=vectors["relative_tolerance"])
    bidder.facts["spelling"] = 2
    assert not all(map(has_right_inputs, vectors["auctions"]))


def test_with_a_limit_the_ids_seen_last_keep_their_scores_and_the_others_are_unknown():
    def users(*numbers):
        return [
            each | {"user": f"u{number}"} for number in numbers for each in ({"click": 1}, {"click": 0, "price": 2})
        ]

    features = FeatureSettings(label="click", categorical=("user",), numeric=("price",), history=("user",), time="time")
    learner = new_learner(features, admit_after=1)
    for at, events in enumerate((users(*range(50)) + [{"price": 99, "click": 1}] * 9, users(50, 51, 0))):
        teach(learner, [each | {"time": 1e9 + at} for each in events * 5])
    scorer = ModelScorer(learner.export("full"))
    bidder = bidder_of(scorer, features.fields, most_ids=3)

    def auction(*names):
        return {"features": {"price": 99}, "candidates": [{"user": name} for name in names]}

    assert_same(bidder, scorer, [auction("u0", "u50", "u51", None)])
    for name, scores in bidder.score(auction("u1")).items():
        assert scores == pytest.approx(scores_of(scorer, auction("new"))[name], rel=2e-5)
        assert scores != pytest.approx(scores_of(scorer, auction("u1"))[name], rel=2e-5)


@pytest.mark.parametrize(
    ("model", "named"),
    [
        ({"architecture": "deepfm"}, 'architecture = "deepfm"'),
        ({"operations": ("inner", "outer")}, r'operations = \["inner", "outer"\]'),
        ({"field_dims": {"ad": 8}}, "field_dims"),
        ({"pair_dims": (("ad", "site", 2),)}, "pair_dims"),
    ],
)
def test_what_cannot_be_exported_is_refused_by_name(model, named):
    with pytest.raises(Failure, match=named):
        bidder_of(ModelScorer(new_learner(model=ModelSettings(**model)).export("full")))


@pytest.mark.parametrize("served_rows", ["float16", "float32"])
def test_the_table_is_as_narrow_as_the_snapshots(served_rows):
    scorer = ModelScorer(teach(new_learner(served_rows=served_rows), EVENTS[:600]).export("full"))
    model = onnx.load_from_string(export_model(scorer, OF_CANDIDATES, None, {}, "unused").files.model)
    tables = (onnx.numpy_helper.to_array(each) for each in model.graph.initializer)
    width = scorer.models["ctr"].layout.width
    assert max((table for table in tables if table.shape[1:] == (width,)), key=len).dtype == served_rows
