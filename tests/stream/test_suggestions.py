import numpy as np
import pytest

from onnstream.model.encoding.columns import field_columns
from onnstream.model.encoding.encoder import Encoder
from onnstream.model.encoding.naming import number_in_bucket
from onnstream.model.encoding.settings import FeatureSettings
from onnstream.model.state import Erasure
from onnstream.model.table.forgotten import ForgottenValues, keys_of_texts
from onnstream.stream.store.store import Store
from onnstream.stream.suggestions import Suggestions
from tests.support.streams import new_loop, run_loop, simulated

FEATURES = FeatureSettings(
    label="click",
    categorical=("device", "user"),
    numeric=("price",),
    scaled=("quality",),
    multi_valued=("tags", "seen"),
)


def suggestions_for(events, size=100):
    suggestions, batch = (
        Suggestions(FEATURES),
        Encoder(FEATURES).encode_records([{"click": 0} | each for each in events]).batch,
    )
    for start in range(0, len(batch), size):
        suggestions.add(batch[start : start + size])
    return suggestions


def traffic(count):
    return [
        {"device": ["phone", "phone", "tv", ""][n % 4], "user": f"u{n}", "price": 3.3 if n % 3 else 0.021}
        | {"quality": n % 100 / 100, "tags": ["news", f"t{n % 300}"] + ["sport"] * (n % 2), "seen": ["x"]}
        for n in range(count)
    ]


@pytest.mark.parametrize(("count", "size"), [(400, 1), (3000, 100), (30_000, 8192)])
def test_each_kind_of_field_gets_its_commonest_values_first(count, size):
    found = suggestions_for(traffic(count), size).by_field()
    assert [*map(float, found.pop("quality"))] == pytest.approx([0.5, 0.9, 0.1], abs=0.03)
    assert found == {
        "device": ("phone", "tv"),
        "price": ("3", "0.02"),
        "tags": ("news", "sport"),
        "seen": ("x",),
    }


@pytest.mark.parametrize(
    "user",
    [
        lambda n: "keen" if n % 10 == 0 else f"u{n}",
        lambda n: "keen" if n % 1000 < 100 else f"u{n // 20}",  # a visit has many events
        lambda n: "keen" if n % 50 == 0 else f"u{n if n % 5 == 1 else n % 499}",
        lambda n: "burst" if 1000 <= n < 1900 else f"u{n % 150}",
        lambda n: f"u{n % 150}",
        lambda n: "x" * 65,
        lambda n: "two\nlines",
    ],
)
def test_no_value_is_offered_that_may_be_a_persons_or_would_not_fit_a_box(user):
    assert suggestions_for([{"user": user(n)} for n in range(4000)]).by_field() == {}


def test_a_few_events_offer_nothing_and_many_values_are_cut_to_six():
    assert suggestions_for(traffic(19)).by_field() == {}
    assert len(suggestions_for([{"device": n % 20} for n in range(4000)]).by_field()["device"]) == 6


def test_the_values_follow_the_traffic_and_then_replace_inherited_ones():
    suggestions = suggestions_for([])
    suggestions.inherit({"device": ("old", "older"), "retired": ("a",)})
    assert suggestions.by_field() == {"device": ("old", "older")}
    for device in ("first", "second"):
        batch = Encoder(FEATURES).encode_records([{"click": 0, "device": device}] * 1000).batch
        for _ in range(40):
            suggestions.add(batch)
        assert suggestions.by_field() == {"device": (device,)}


def test_forgotten_values_go_from_the_sample_and_from_what_was_inherited():
    suggestions = suggestions_for(traffic(1000))
    suggestions.inherit({"user": ("gone", "stays")})
    assert "phone" in suggestions.by_field()["device"]
    gone = {"device": "phone", "tags": "news", "user": "gone"}
    erasures = [Erasure(field, 0.0, keys_of_texts(FEATURES, field, [text])) for field, text in gone.items()]
    suggestions.forget(ForgottenValues(FEATURES, erasures))
    assert [suggestions.by_field()[field] for field in gone] == [("tv",), ("sport",), ("stays",)]


@pytest.mark.parametrize("edges", [{}, {"price": (0.5, 10)}, {"price": (-3, 0)}])
def test_a_buckets_number_falls_in_that_bucket(edges):
    (column,) = field_columns(FeatureSettings(label="click", numeric=("price",), edges=edges))
    sizes = np.geomspace(1e-9, 1e12, 150).tolist()
    for key in {column.read(number)[0] for number in (0, *sizes, *(-each for each in sizes))}:
        assert column.read(number_in_bucket(column, key))[0] == key


def test_a_restart_does_not_bring_a_forgotten_value_back_from_an_older_status(tmp_path):
    store, events = Store(str(tmp_path)), simulated(1000)
    features = run_loop(new_loop(), events, store.url).trainer.learner.features
    older = store.read_status()
    store.erasures.add(Erasure("device", 0.0, keys_of_texts(features, "device", [older.suggested["device"][0]])))
    for _ in range(2):  # the first start forgets, and the second finds that done
        store.write_status(older)
        run_loop(new_loop(), events, store.url)
        assert store.read_status().suggested == older.suggested | {"device": older.suggested["device"][1:]}
