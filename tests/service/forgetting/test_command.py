"""`forget` on models that have no learner."""

import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from onnstream.service.config import load_config
from onnstream.service.forgetting.following import see_through
from onnstream.service.forgetting.orders import give_order, models_with
from onnstream.stream.store.lease import take_lease
from onnstream.stream.store.orders import Rewind
from onnstream.stream.store.parts import StoredParts
from onnstream.stream.store.store import Store
from tests.fixtures import make_store
from tests.support.commands import call, call_json
from tests.support.forgetting import (
    FEATURES,
    GONE,
    SECTIONS,
    START,
    STRANGER,
    TAG,
    newest_checkpoint,
    served_for,
    traces,
    traffic,
)
from tests.support.processes import write_config, write_events
from tests.system.test_stored_conversions import unpack

CONVERSIONS = {"column": "converted_at", "window_seconds": 300, "table_mb": 1}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    write_events(folder / "log.jsonl", traffic(6300))
    write_config(folder, **SECTIONS, conversions=CONVERSIONS)
    call(folder, "train", "log.jsonl", "--save")
    return folder


@pytest.fixture
def site(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "site")


def arrays_of(store, manifest):
    parts = StoredParts(str(store), manifest)
    return {f"{part}/{name}": array.tobytes() for part in parts for name, array in parts[part].items()}


@pytest.mark.parametrize(("field", "value", "own"), [("user", GONE, {"history_learner"}), ("tags", TAG, set())])
def test_the_value_scores_as_an_unknown_one_and_is_in_no_file_of_the_checkpoint(site, field, value, own):
    store = site / "snapshots"
    others, stranger = served_for(store), served_for(store, **{field: STRANGER})
    assert len(others[0]) == 2 and served_for(store, **{field: value})[0] != stranger[0]
    assert traces(store, newest_checkpoint(store), field, value) == {
        "rows",
        "learner",
        "cvr",
        "stream",
        "manifest",
        "status",
        *own,
    }

    done = call(site, "forget", field, f" {value}")

    after = newest_checkpoint(store)
    assert f"main: Servers take snapshot {after.version}" in done.stdout and value not in done.stdout + done.stderr
    assert traces(store, after, field, value) == set()
    assert served_for(store, **{field: value}) == served_for(store, **{field: STRANGER})
    assert served_for(store)[0] == others[0] and served_for(store)[1]["ctr"] == others[1]["ctr"]
    assert not any(value.encode() in path.read_bytes() for path in (store / "forget").iterdir())


def test_nothing_else_changes_whatever_the_configuration_at_hand(site):
    store, before = site / "snapshots", newest_checkpoint(site / "snapshots")
    status = (store / "status.json").read_text()
    write_config(site, features={"label": "y", "categorical": ["other"]}, table={"memory_mb": 1})
    call(site, "forget", "user", STRANGER, "-42")
    after = newest_checkpoint(store)
    assert after.version == before.version + 1
    assert (after.state, after.definition, after.traffic) == (before.state, before.definition, before.traffic)
    assert arrays_of(store, after) == arrays_of(store, before)
    unchanged = {"snapshots": None}
    assert json.loads((store / "status.json").read_text()) | unchanged == json.loads(status) | unchanged


def test_older_rows_are_learned_without_the_value_and_later_ones_anew_and_for_good(site):
    store = site / "snapshots"
    call(site, "forget", "user", GONE)
    write_events(site / "backlog.jsonl", traffic(600, START + 6300, seed=1))
    call(site, "train", "backlog.jsonl", "--resume", "--save")
    assert traces(store, newest_checkpoint(store), "user", GONE) == set()
    assert Store(str(store)).read_status().totals.missing_values["user"] == 0

    write_events(site / "later.jsonl", traffic(600, int(time.time()) + 5, seed=2))
    for _ in range(2):
        call(site, "train", "later.jsonl", "--resume", "--save")
        assert served_for(store, user=GONE)[0][0] != served_for(store, user=STRANGER)[0][0]


def test_a_waiting_rewind_stays_and_neither_it_nor_a_damaged_checkpoint_brings_the_value_back(site):
    store, first = site / "snapshots", newest_checkpoint(site / "snapshots").version
    call(site, "rewind", first)
    call(site, "forget", "user", GONE)
    assert Store(str(store)).read_order(Rewind) == Rewind(first)
    later = [{"ts": time.time() + 5, "user": user, "ad": "a1", "click": 0} for user in (GONE, STRANGER, "u20")]
    write_events(site / "later.jsonl", later)
    call(site, "train", "later.jsonl", "--resume", "--predictions", "unsaved.csv")
    gone, stranger, other = (site / "unsaved.csv").read_text().splitlines()[1:]
    assert gone == stranger != other

    call(site, "train", "log.jsonl", "--resume", "--save")
    assert traces(store, newest_checkpoint(store), "user", GONE) == set()
    for manifest in Store(str(store)).catalog().checkpoints():
        if manifest.version > first:
            (store / "data" / manifest.folder / "learner.safetensors").unlink()
    assert f"Resuming from checkpoint {first}," in call(site, "train", "log.jsonl", "--resume", "--save").stderr
    assert traces(store, newest_checkpoint(store), "user", GONE) == set()


def test_each_model_that_has_the_field_forgets_by_its_own_spelling(site):
    events = [event | {"user": "TRUE" if event["user"] == GONE else event["user"]} for event in traffic(300)]
    write_events(site / "few.jsonl", events)
    plain = {"label": "click", "categorical": ["user", "ad"]}
    for name, features in {
        "old": plain | {"spelling": 1},
        "new": plain,
        "ads": plain | {"categorical": ["ad"]},
    }.items():
        write_config(site, features=features, table={"memory_mb": 1})
        call(site, "train", "few.jsonl", "--save", "--name", name)
    old, new = (site / "snapshots" / "models" / name for name in ("old", "new"))

    assert "old:" not in call(site, "forget", "user", "TRUE", "--name", "new").stdout
    assert served_for(new, user="TRUE") == served_for(new, user=STRANGER)
    assert served_for(old, user="TRUE") != served_for(old, user=STRANGER)
    (site / "values.csv").write_text("user\nTRUE\n")
    told = call(site, "forget", "user", "--file", "values.csv").stdout
    assert served_for(old, user="TRUE") == served_for(old, user=STRANGER)
    assert "main:" in told and "ads:" not in told
    call(site, "models", "remove", "old")
    assert not (old / "forget").exists()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (
            ["price", "3"],
            "is learned as an amount, so many values share each of its rows. Values can be forgotten in: ad,",
        ),
        (["history(user)", GONE], "is an entry of history"),
        (["users", GONE], 'Did you mean "user"?'),
        ([GONE], "no model has a field of that name. Values can be forgotten in: ad, tags, user"),
        (["user"], "there is no value to forget"),
        (["user", GONE, " "], "value 2 is empty"),
        (["user", GONE, "--nmae", "wide"], "value 2 looks like an option"),
    ],
    ids=range(7),
)
def test_a_mistake_is_refused_with_no_order_and_no_value_shown(site, arguments, words):
    refusal = call(site, "forget", *arguments, status=2).stderr
    assert words in refusal and GONE not in refusal and not (site / "snapshots" / "forget").exists()


def test_a_pin_and_a_hold_that_keep_the_value_in_service_are_named(site):
    first = newest_checkpoint(site / "snapshots").version
    call(site, "snapshots", "pin", first)
    assert "WARNING: a pin keeps the servers" in call(site, "forget", "user", GONE).stdout
    assert "knows those values" in call(site, "snapshots", "pin", first).stderr
    assert [each["before_forget"] for each in call_json(site, "snapshots", "list")][-2:] == [True, False]
    call(site, "snapshots", "unpin")

    write_events(site / "lost.jsonl", traffic(2500, START + 6300, rate=0))
    call(site, "train", "lost.jsonl", "--resume", "--save", status=1)
    served = Store(str(site / "snapshots")).catalog().served().version
    told = call(site, "forget", "user", "u20").stdout
    assert f"WARNING: servers stay on snapshot {served}, which still knows" in told and "`onnstream accept`" in told
    assert Store(str(site / "snapshots")).catalog().served().version == served
    assert traces(site / "snapshots", newest_checkpoint(site / "snapshots"), "user", "u20") == set()


def test_an_order_waits_for_another_writer_and_is_carried_out_with_the_next(site):
    with take_lease(str(store := site / "snapshots")):
        assert "not carried out yet" in call(site, "forget", "user", GONE, "--wait", 0).stdout
    call(site, "forget", "user", "u20")
    assert served_for(store, user=GONE) == served_for(store, user="u20") == served_for(store, user=STRANGER)


def test_a_damaged_order_is_named_and_kept_and_no_learner_goes_back_past_it(site):
    first = newest_checkpoint(site / "snapshots").version
    call(site, "forget", "user", GONE)
    (order,) = (site / "snapshots" / "forget").iterdir()
    order.write_bytes(order.read_bytes()[:-1])
    words = f"forget/{order.name} in {site / 'snapshots'} is damaged".replace(f"{site}/", "")
    assert words in call(site, "snapshots", "list").stderr.replace(f"{site}/", "")
    assert "is damaged" in call(site, "check", "log.jsonl", status=1).stdout
    assert "is damaged" in call(site, "train", "log.jsonl", "--resume", "--save").stderr
    call(site, "rewind", first)
    assert "knows forgotten values" in call(site, "train", "log.jsonl", "--resume", "--save", status=1).stderr
    assert order.exists()


@pytest.mark.parametrize("place", ["folder", pytest.param("s3", marks=pytest.mark.slow)])
def test_two_commands_at_once_lose_nothing(tmp_path, request, place):
    url = request.getfixturevalue("s3_url") if place == "s3" else str(tmp_path / "snapshots")
    write_events(tmp_path / "log.jsonl", traffic(300))
    config = load_config(write_config(tmp_path, **SECTIONS, store={"url": url}))
    call(tmp_path, "train", "log.jsonl", "--save")
    assert served_for(url, user=STRANGER) not in (served_for(url, user=GONE), served_for(url, user="u20"))

    def forget(value):
        (model,), _ = models_with(config, "user", None)
        see_through(model.store, give_order(config, model, "user", [value]), 1, time.monotonic() + 120)

    with ThreadPoolExecutor() as pool:
        list(pool.map(forget, [GONE, "u20"]))
    assert served_for(url, user=GONE) == served_for(url, user="u20") == served_for(url, user=STRANGER)


def test_a_stream_whose_clock_is_ahead_is_covered_up_to_its_own_present(tmp_path):
    ahead = int(time.time()) + 9 * 3600
    write_events(tmp_path / "log.jsonl", traffic(300, ahead - 300))
    write_config(tmp_path, features=FEATURES, table=SECTIONS["table"])
    call(tmp_path, "train", "log.jsonl", "--save")
    call(tmp_path, "forget", "user", GONE)
    (erasure,) = Store(str(tmp_path / "snapshots")).erasures.read().whole.values()
    assert ahead - 1 <= erasure.until < ahead + 3600


@pytest.mark.parametrize("number", [1, 2])
def test_a_store_of_an_earlier_format_forgets(tmp_path, number):
    store = shutil.copytree(Path(make_store.__file__).with_name(f"store_format_{number}"), tmp_path / "snapshots")
    assert "rows" in traces(store, newest_checkpoint(store), "device", "phone")
    assert "killed learner had not put in a checkpoint" in call(tmp_path, "forget", "device", "phone").stdout
    assert traces(store, newest_checkpoint(store), "device", "phone") == set()
    assert served_for(store, device="phone") == served_for(store, device=STRANGER)


@pytest.mark.slow
def test_two_ranks_of_format_2_with_conversions_forget_and_stay_two(tmp_path):
    unpack("two_ranks", tmp_path)
    store, sites = tmp_path / "snapshots", ["s0", "s1", "s2", "s3"]
    before, others = newest_checkpoint(store), served_for(store, campaign="high")
    found = [traces(store, before, "site", site, with_text=False) for site in sites]
    assert {"rows", "rows-1", "stream"} <= set.union(*found)
    call(tmp_path, "forget", "site", *sites)
    after = newest_checkpoint(store)
    assert "rows-1" in after.files and after.position["topics"] == before.position["topics"]
    assert served_for(store, campaign="high")[0] == others[0]
    for site in sites:
        assert traces(store, after, "site", site, with_text=False) == set()
        assert served_for(store, site=site) == served_for(store, site=STRANGER)
