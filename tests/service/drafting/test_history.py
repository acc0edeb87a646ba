"""The entries of `[features] history` that `init` proposes, and what `check` says of them."""

import re
import shlex
import time
from datetime import UTC, datetime

import numpy as np
import pytest

from onnstream.service.drafting import history
from onnstream.service.drafting.stamps import upstream_wait
from onnstream.service.training.variants import parse_variants
from tests.service.drafting.logs import init, write_events, write_log
from tests.support.commands import call
from tests.support.fatigue import START, tiring_events
from tests.support.processes import write_config
from tests.support.proposals import proposed_history

PAIR = (("user", "ad"),)


def drafted(folder, events):
    """The configuration, and its comments as one line."""
    write_log(folder, **{name: [event[name] for event in events] for name in events[0]})
    config, _ = init(folder, "log.csv")
    return config, (folder / "onnstream.toml").read_text().replace("\n# ", " ")


def tiring(count=8000, seconds=86_400):
    return tiring_events(count, seconds, users=200)[0]


def steady(count=12_000, seconds=86_400, click_rate=0.2, storms=0.0):
    """Users, ads and sites have lasting rates, and so has an ad on a site. With `storms`, a site's changes hourly."""
    random = np.random.default_rng(0)
    times = np.sort(random.uniform(0, seconds, count // 4)).repeat(4)
    user, ad, site = (random.integers(size, size=count) for size in (300, 12, 60))
    effects = random.normal(0, 0.5, 300)[user] + random.normal(0, 0.5, (12, 60))[ad, site] + np.cos(ad) / 2
    effects += storms * random.normal(size=(60, 1 + seconds // 14_400))[site, (times // 14_400).astype(int)]
    clicks = random.random(count) < 1 / (1 + (1 / click_rate - 1) * np.exp(-effects))
    return [
        {"time": round(START + t, 3), "request_id": f"r{n // 4}", "click": int(c)}
        | {"user": f"u{u}", "ad": f"a{a}", "site": f"s{s}"}
        for n, (t, u, a, s, c) in enumerate(zip(times, user, ad, site, clicks, strict=True))
    ]


def test_users_who_tire_of_an_ad_get_their_pair_with_a_reason_and_the_draft_trains(tmp_path):
    config, text = drafted(tmp_path, tiring())
    assert config.features.history == PAIR
    assert re.search(r'\["user", "ad"\],  # in the sample, .* move the odds by \d+%', text)
    assert "saw history 10 seconds late" in call(tmp_path, "train", "log.csv").stdout


def test_the_pair_is_found_under_opaque_names(tmp_path):
    names = {"user": "c1", "ad": "c2", "site": "c3"}
    events = [{names.get(name, name): value for name, value in event.items()} for event in tiring()]
    assert drafted(tmp_path, events)[0].features.history == (("c1", "c2"),)


def test_a_field_whose_rate_swings_gets_an_entry_of_its_own(tmp_path):
    assert drafted(tmp_path, steady(storms=1))[0].features.history == ("site",)


@pytest.mark.parametrize("events", [steady(), steady(2000, click_rate=0.02), steady(seconds=100)])
def test_lasting_rates_get_no_entry_whatever_the_names_and_the_comment_has_a_command_to_try(tmp_path, events):
    config, text = drafted(tmp_path, events)
    assert not config.features.history
    varied = shlex.split(re.search(r"No history .*: onnstream compare (.*)", text)[1])[-1]
    assert [each.config.features.history for each in parse_variants(config, [], None, [varied])] == [(), PAIR]


def test_lasting_rates_that_are_far_apart_and_slow_to_learn_get_no_entry(tmp_path):
    random, count = np.random.default_rng(3), 60_000
    ad, site = ((size * random.random(count) ** 3).astype(int) for size in (300, 100))
    odds = 0.004 * np.exp(random.normal(0, 1.5, 300)[ad] + random.normal(0, 1.2, 100)[site])
    clicks = (random.random(count) < odds / (1 + odds)).astype(int)
    write_log(
        tmp_path, click=clicks, ts=START + np.arange(count), ad=[f"a{n}" for n in ad], site=[f"s{n}" for n in site]
    )
    assert not init(tmp_path, "log.csv")[0].features.history


def test_the_rows_of_a_request_are_no_history_to_each_other(tmp_path):
    events = steady()
    events = [event | {"click": events[n // 4 * 4]["click"] * (n % 4 > 0)} for n, event in enumerate(events)]
    config, _ = drafted(tmp_path, events)
    assert "request_id" in config.features.categorical
    assert not config.features.history


def test_names_decide_where_a_longer_logs_sample_is_too_brief(tmp_path, monkeypatch):
    monkeypatch.setattr("onnstream.service.drafting.draft.MOST_EVENTS", 2000)
    config, text = drafted(tmp_path, steady(4000, seconds=20))
    assert config.features.history == PAIR
    assert "named like a user and an ad, and users tire of ads. The sample covers too little time" in text


def test_with_few_clicks_the_names_and_a_falling_rate_are_enough(tmp_path):
    config, text = drafted(tmp_path, tiring_events(20_000, 86_400, 0.012, users=400, seed=2)[0])
    assert config.features.history == PAIR
    assert "click an ad less when they have seen it" in text


@pytest.mark.parametrize(
    ("names", "pair"),
    [
        (["site", "campaign_id", "adId", "device.ip", "user.id"], ("user.id", "adId")),
        (["device_id", "ad_type", "creative_id"], ("device_id", "creative_id")),
        (["user_age", "device_model", "ad_id"], ()),
        (["user_id", "ad_position", "item_category"], ()),
    ],
)
def test_only_an_id_is_taken_for_the_user_or_the_ad(names, pair):
    assert history._named_pair(dict.fromkeys(names, 100)) == pair


@pytest.mark.parametrize(
    ("change", "why"),
    [
        (lambda events: events[::-1], "not in order of time"),
        (lambda events: sorted(events, key=lambda event: event["ad"]), "not in order of time"),
        (lambda events: [event | {"time": START} for event in events], "all have one time"),
        (lambda events: [event | {"time": written(event, "%Y-%m-%d")} for event in events], "time of day"),
        (lambda events: [{k: v for k, v in event.items() if k != "time"} for event in events], "time of day"),
    ],
)
def test_times_that_cannot_serve_get_no_entry_and_the_reason(tmp_path, change, why):
    config, text = drafted(tmp_path, change(tiring(4000)))
    assert not config.features.history
    assert why in text


def written(event, form):
    return datetime.fromtimestamp(event["time"], UTC).strftime(form)


@pytest.mark.parametrize("form", ["%Y%m%d%H", "%d.%m.%Y %H:%M", "%Y-%m-%dT%H:%M:%SZ"])
def test_times_are_read_however_they_are_written(tmp_path, form):
    events = [event | {"time": written(event, form)} for event in tiring(seconds=3 * 86_400)]
    assert drafted(tmp_path, events)[0].features.history == PAIR


def test_stray_times_and_missing_cells_hide_nothing(tmp_path):
    events = tiring()
    for n, change in enumerate([{"time": START + 1e7}, {"time": START - 1e7}, {"time": None}, {"user": None}] * 10):
        events[1 + 150 * n] |= change
    write_events(tmp_path, [*events, events[-1] | {"click": "maybe"}])
    assert init(tmp_path, "log.jsonl")[0].features.history == PAIR


def test_a_user_who_is_no_field_is_in_no_entry_and_the_comment_says_so(tmp_path):
    config, text = drafted(tmp_path, [event | {"user": f"u{n}"} for n, event in enumerate(steady(2000))])
    assert not config.features.history
    assert '"user" hardly recurs in the sample' in text


@pytest.mark.slow
def test_a_public_log_with_rare_clicks_gets_the_entry_that_helps_it_most_and_no_third():
    entries = proposed_history("talkingdata")
    assert entries[0] == "ip" and len(entries) <= 2


@pytest.mark.parametrize(
    ("lags", "allowed_for", "wait"),
    [
        (np.linspace(898, 900, 100), 0, 900),
        (np.r_[np.zeros(15), np.full(85, 900)], 0, 900),  # clicks are sent at once
        (np.full(100, 900), 600, 900),
        (np.full(100, 900), 880, None),
        (np.full(100, 5), 0, None),
        (np.full(100, -900), 0, None),
        (np.full(100, 30 * 86_400), 0, None),  # an old log
        (np.linspace(40_000, 0, 100), 0, None),  # today's, sent at once
        (np.full(5, 900), 0, None),
    ],
)
def test_only_a_steady_wait_is_taken_for_a_join_upstream(lags, allowed_for, wait):
    times = START + np.arange(len(lags))
    assert upstream_wait(times, times + lags, allowed_for, 10 + allowed_for) == wait


def test_from_a_topic_init_measures_the_wait_and_check_asks_for_it(tmp_path, kafka_broker):
    topic, shift = kafka_broker.new_topic(2), time.time() - START - 90_000
    events = [event | {"time": round(event["time"] + shift)} for event in tiring(5000)]
    kafka_broker.send(topic, events, timestamp_ms=lambda event: 1000 * (event["time"] + 900))
    features = init(tmp_path, "--topic", topic, "--broker", kafka_broker.address)[0].features
    assert (features.history, features.label_delay_seconds) == (PAIR, 900)
    assert re.search(r"ok +history .* 15.2 minutes late(.|\n)*ok +label delay", call(tmp_path, "check").stdout)
    path = tmp_path / "onnstream.toml"
    path.write_text(path.read_text().replace("label_delay_seconds", "# "))
    assert re.search("warning +label delay .* label_delay_seconds = 900,", call(tmp_path, "check").stdout)


def test_kafkas_timestamps_serve_where_events_have_no_time(tmp_path, kafka_broker):
    topic, events, shift = kafka_broker.new_topic(2), tiring(5000), time.time() - START - 90_000
    stamps = iter([int(1000 * (event.pop("time") + shift)) for event in events])
    kafka_broker.send(topic, events, timestamp_ms=lambda _: next(stamps))
    features = init(tmp_path, "--topic", topic, "--broker", kafka_broker.address)[0].features
    assert (features.history, features.time, features.label_delay_seconds) == (PAIR, None, 0)
    assert "label delay" not in call(tmp_path, "check").stdout


def test_check_states_historys_room_and_delay_and_fails_on_files_with_no_time(tmp_path):
    write_events(tmp_path, tiring(100))
    features = {"label": "click", "categorical": ["user", "ad"], "history": ["ad", ["user", "ad"]]}
    write_config(tmp_path, features=features | {"time": "time", "label_delay_seconds": 50})
    said = call(tmp_path, "check", "log.jsonl").stdout
    assert re.search(r"ok +history .*seen 60 seconds late.* 1,024 MB for about 3,87\d,\d+ values.* 13,42", said)
    write_config(tmp_path, features=features)
    assert re.search("FAILED +history .*needs each row's time", call(tmp_path, "check", "log.jsonl", status=1).stdout)


def test_names_decide_where_a_join_supplies_the_labels(tmp_path, kafka_broker):
    events = [event | {"impression_id": f"i{n}"} for n, event in enumerate(steady(3000))]
    clicks = [{"impression_id": each["impression_id"], "time": each["time"]} for each in events if each.pop("click")]
    topic, clicks_topic = kafka_broker.new_topic(1), kafka_broker.new_topic(1)
    kafka_broker.send(topic, events)
    kafka_broker.send(clicks_topic, clicks)
    config, _ = init(tmp_path, "--topic", topic, "--clicks-topic", clicks_topic, "--broker", kafka_broker.address)
    assert (config.features.history, config.features.label_delay_seconds) == (PAIR, 0)
    assert "The sample has no labels to test it" in (tmp_path / "onnstream.toml").read_text()
