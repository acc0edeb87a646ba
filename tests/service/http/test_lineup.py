"""Several models on one server, as in an A/B test. The test makes each look at the store."""

import shutil
from contextlib import suppress
from pathlib import Path

import pytest

from onnstream.model.encoding.settings import LimitSettings
from onnstream.model.errors import ConfigError, Failure
from onnstream.service.config import build_config
from onnstream.service.http import lineup
from onnstream.service.http.settings import ServeSettings
from onnstream.stream.following.cache import Cache
from onnstream.stream.following.mirror import ListedMirror, SnapshotMirror
from onnstream.stream.status import SnapshotStatus, Status
from onnstream.stream.store.orders import Pin
from onnstream.stream.store.roster import Roster
from onnstream.stream.store.storage import open_storage
from onnstream.stream.store.watch import Watch
from tests.support.servers import PROBE, Author, named_author, serving_here

MODELS = ["main", "wide"]


@pytest.fixture(params=["folder", pytest.param("s3", marks=pytest.mark.slow)])
def url(request, tmp_path):
    return request.getfixturevalue("s3_url") if request.param == "s3" else str(tmp_path / "store")


def two_models(url):
    """`main` at version 1, and `wide`, which has one more field, at version 2."""
    main, wide = Author(url), named_author(url, "wide")
    wide.add_field("extra")
    main.publish(), wide.publish(), wide.publish("delta")
    return main, wide


@pytest.fixture(scope="module")
def authors(tmp_path_factory):
    url = str(tmp_path_factory.mktemp("store"))
    named_author(url, "unlisted").publish()
    return dict(zip(MODELS, two_models(url), strict=True))


@pytest.fixture(scope="module")
def server(authors):
    with serving_here(authors["main"].store.url, LimitSettings(candidates=100), models=[*MODELS, "later"]) as server:
        yield server


def answer_of(name, author, version):
    return {"ctr": [pytest.approx(author.expected[version], abs=1e-5)], "version": version, "name": name}


def ask(server, name):
    """The answer, or the words of a 503, after enough looks to see any change."""
    for _ in range(4):
        server.follow()
    response = server.post("/predict", json={"features": PROBE, "name": name})
    assert response.status_code in (200, 503)
    return response.json().get("detail", response.json())


def test_every_route_asks_the_model_that_a_request_names(server, authors):
    for name, model, version in ((None, "main", 1), ("main", "main", 1), ("wide", "wide", 2)):
        expected, request = answer_of(model, authors[model], version), {"candidates": [PROBE], "name": name}
        assert server.predict(**request) == expected
        assert {key: server.choose(**request)[key] for key in expected} == expected
        explained = server.post("/explain", json=request).json()
        assert ([explained["explanations"][0]["ctr"]], explained["version"], explained["name"]) == (*expected.values(),)
        info = server.get("/model", params={"name": name} if name else {}).json()
        assert (info["name"], info["version"]) == (model, version)
        assert ("extra" in info["features"]["categorical"]) == (model == "wide")


@pytest.mark.parametrize("route", ["predict", "choose"])
def test_a_batch_may_mix_names_and_its_errors_keep_their_places(server, route):
    def request(name, ads, **more):
        seed = {"seed": "a"} if route == "choose" else {"spread": name == "wide"}
        return {"features": PROBE | more, "candidates": [{"ad": ad} for ad in ads], "name": name} | seed

    good = [request("wide", [1, 2]), request(None, [2]), request("main", [1, 3, 2]), request("wide", [123])]
    bad = [request("later", [1]), request("wide", [1], price="dear"), request("unlisted", [1]), request("main", [[]])]
    mixed = [each for pair in zip(good, bad, strict=True) for each in pair]
    responses = server.post(f"/{route}/batch", json={"requests": mixed, "partial": True}).json()["responses"]
    alone = [getattr(server, route)(**each) for each in good]
    assert responses[::2] == [{key: pytest.approx(value, abs=1e-5) for key, value in each.items()} for each in alone]
    assert [(each["error"]["status"], each["error"]["detail"].split(":")[0]) for each in responses[1::2]] == [
        (503, "requests[1]"),
        (422, "requests[3].features.price"),
        (422, "requests[5]"),
        (422, "requests[7].candidates[0].ad"),
    ]
    for each, error in zip(bad, responses[1::2], strict=True):
        whole = server.post(f"/{route}/batch", json={"requests": [*good, each]})
        assert whole.status_code == error["error"]["status"] and whole.json()["detail"].startswith("requests[4]")


def test_the_limit_on_candidates_counts_over_all_the_models_of_a_batch(server):
    def status(*counts):
        requests = [{"candidates": [{}] * n, "name": name} for n, name in zip(counts, [None, *MODELS], strict=True)]
        return server.post("/predict/batch", json={"requests": requests, "partial": True}).status_code

    assert [status(40, 40, 20), status(40, 40, 21), status(0, 99, 1)] == [200, 422, 422]


@pytest.mark.parametrize("name", ["unlisted", "", "Wide", "wide ", "../wide", "models/wide", "é\n", "x" * 10_000])
def test_any_other_name_is_refused_with_those_on_offer_and_leaves_no_trace(server, name):
    before = sorted(server.cache.root.rglob("*"))
    answers = [
        server.post(path, json={"candidates": [{}], "name": name}) for path in ("/predict", "/choose", "/explain")
    ]
    for answer in [*answers, server.get("/model", params={"name": name})]:
        assert answer.status_code == 422 and answer.json()["detail"].endswith("[serve] models lists main, wide, later")
    assert sorted(server.cache.root.rglob("*")) == before


@pytest.mark.parametrize("query", ["name=wide&name=main", "name=wide&version=1", "model=wide"])
def test_model_takes_one_name_and_nothing_else(server, query):
    assert server.get(f"/model?{query}").status_code == 422


def test_metrics_and_the_page_tell_the_listed_models_apart(server):
    assert [server.metric("listed_model_loaded", name=name) for name in (*MODELS, "later")] == [1, 1, 0]
    assert [server.metric("listed_model_version", name=name) for name in (*MODELS, "later")] == [1, 2, None]
    assert server.get("/metrics").text.count("\nonnstream_model_version") == server.metric("model_version") == 1
    summary = server.get("/status/summary").json()
    assert summary["listed"] == {"main": 1, "wide": 2, "later": None}
    assert [text.partition(":")[0] for text in summary["warnings"]] == ["Requests that name `later` get a 503"]


def test_a_model_that_is_in_service_and_listed_has_its_files_once(server):
    [own], [listed] = ((server.cache.root / home / "snapshots").iterdir() for home in ("", "listed/main"))
    parts = [path.name for path in own.iterdir() if path.name != "manifest"]
    assert parts and all((own / part).samefile(listed / part) for part in parts)


def test_each_model_follows_its_own_snapshots_and_pins_across_a_promotion(tmp_path):
    main, wide = two_models(url := str(tmp_path))
    with serving_here(url, models=MODELS) as server:
        main.publish("delta"), wide.publish("delta"), wide.publish("delta", held_by="gate")
        assert (ask(server, "main"), ask(server, "wide")) == (answer_of("main", main, 2), answer_of("wide", wide, 3))
        wide.store.write_order(Pin(1))
        assert (ask(server, "main"), ask(server, "wide")) == (answer_of("main", main, 2), answer_of("wide", wide, 1))
        assert [server.get("/model", params={"name": name}).json()["pinned"] for name in MODELS] == [False, True]
        Roster(url).put_in_service("wide")
        main.publish("delta")
        assert ask(server, None) == ask(server, "wide") == answer_of("wide", wide, 1)
        assert ask(server, "main") == answer_of("main", main, 3)
        Roster(url).remove("main")
        assert "removed" in ask(server, "main") and ask(server, None) == answer_of("wide", wide, 1)


def test_a_listed_model_fails_alone_and_is_taken_up_when_it_appears(url):
    (main := Author(url)).publish()
    with serving_here(url, models=MODELS) as server:

        def others_are_served():
            return server.get("/readyz").is_success and server.predict()["version"] == ask(server, "main")["version"]

        assert 'the model "wide" is not loaded: the store has no published' in ask(server, "wide")
        assert server.get("/model?name=wide").status_code == 503 and others_are_served()
        assert "name" not in server.predict() and ask(server, "main") == answer_of("main", main, 1)

        wide = named_author(url, "wide")
        open_storage(wide.store.url).write(f"data/{wide.publish().folder}/dense.safetensors", [b"damaged"])
        assert "damaged" in ask(server, "wide") and others_are_served()
        wide.publish()
        assert ask(server, "wide") == answer_of("wide", wide, 2)

        Roster(url).remove("wide")
        assert "removed" in ask(server, "wide") and others_are_served()
        assert not list((server.cache.root / "listed/wide/snapshots").iterdir())
        (wide := named_author(url, "wide")).publish()
        assert ask(server, "wide") == answer_of("wide", wide, 1)


def test_listed_models_stay_while_the_whole_store_is_gone(tmp_path):
    main, wide = two_models(url := str(tmp_path / "store"))
    with serving_here(url, models=MODELS) as server:
        shutil.rmtree(url)
        assert (ask(server, "main"), ask(server, "wide")) == (answer_of("main", main, 1), answer_of("wide", wide, 2))


def test_a_listed_model_answers_while_the_one_in_service_has_no_snapshot(tmp_path):
    (wide := named_author(str(tmp_path), "wide")).publish()
    with serving_here(tmp_path, models=["wide"]) as server:
        assert ask(server, "wide") == answer_of("wide", wide, 1)
        assert "no model is loaded" in ask(server, None) and server.get("/readyz").status_code == 503


def test_on_s3_a_listed_model_is_followed_past_a_gap_in_its_versions(s3_url):
    (wide := named_author(s3_url, "wide")).publish()
    with serving_here(s3_url, models=["wide"]) as server:
        wide.publish(), wide.publish()
        open_storage(wide.store.url).remove(f"manifests/{2:012}.json")
        wide.store.write_status(Status(time=0, snapshots=SnapshotStatus(version=3)))
        assert ask(server, "wide") == answer_of("wide", wide, 3)


@pytest.mark.parametrize("outcome", ["loaded", "absent", "failed", "overdue"])
def test_a_worker_is_ready_once_it_has_tried_its_listed_models(tmp_path, monkeypatch, outcome):
    main, _ = two_models(url := str(tmp_path / "store"))
    cache = Cache(tmp_path)
    listed = cache.for_listed("later" if outcome == "absent" else "wide")
    models = lineup.Lineup(ServeSettings(), LimitSettings(), [cache, listed], [False], 0)
    SnapshotMirror(Watch(main.store), cache).refresh(), models.refresh()
    assert models.served is None
    if outcome == "overdue":
        monkeypatch.setattr(lineup, "_PATIENCE_SECONDS", -1)
    else:
        ListedMirror(url, listed).refresh()
        if outcome == "failed":
            shutil.rmtree(tmp_path / "listed/wide/snapshots")
        with suppress(Failure):
            models.listed[listed.listed].refresh()
    models.refresh()
    assert models.served and bool(models.listed[listed.listed].served) == (outcome == "loaded")


@pytest.mark.parametrize(
    ("names", "words"), [(["../x"], "no model's name"), (["Wide"], "'Wide'"), (["a", "a"], "twice")]
)
def test_a_list_of_models_is_checked_at_the_start(names, words):
    with pytest.raises(ConfigError, match=rf"\[serve\] models.*{words}"):
        build_config({"serve": {"models": names}}, Path("onnstream.toml"))
