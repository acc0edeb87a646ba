"""`[features] history` as it is typed, and in the commands that read files."""

import re
import tomllib

import numpy as np
import pytest

from onnstream.model.errors import ConfigError
from onnstream.service.config import load_config
from onnstream.service.training.variants import parse_variants
from onnstream.stream.staleness import Staleness
from tests.service.evaluation import logs as choosing
from tests.service.training.test_once import ctrl_c_after
from tests.support.commands import call, call_json
from tests.support.fatigue import PLAIN, tiring_events
from tests.support.processes import write_config, write_events

EVENTS, _ = tiring_events(6000, 86_400, users=150)
BOTH, NAMES = ("ad", ("user", "ad")), ["history(ad)", "history(ad, user)"]


def configure(folder, history=BOTH, table=(), **features):
    declared = PLAIN.model_dump(exclude_defaults=True) | {"history": history} | features
    declared = {key: value for key, value in declared.items() if value is not None}
    return write_config(folder, features=declared, table={"memory_mb": 16, "history_mb": 16, **dict(table)})


@pytest.fixture
def site(tmp_path):
    configure(tmp_path)
    write_events(tmp_path / "log.jsonl", EVENTS)
    return tmp_path


@pytest.mark.parametrize(
    ("history", "advice"),
    [
        *((slip, 'give a list of fields, and of lists of them, as ["ad", ') for slip in ("ad", True, [1], [[["ad"]]])),
        *(([slip], 'history = [["user", "ad"]]') for slip in ("user, ad", "user+ad", "User x Ad", "history(user, ad)")),
        (["site", ["user,ad"]], 'history = [["user", "ad"]]'),
        *(([["user", slip]], 'Did you mean "ad"?') for slip in ("AD", "ads")),
        (["history(site)"], 'Did you mean "site"?'),
        (["campaign"], "List it there, or take it out of history"),
        (["tags"], "needs one value in each event"),
        (["ad", ["ad"]], "has an entry twice"),
        ([[]], "a list of up to 4"),
        ([["user", " ad"]], "has a space around a name"),
    ],
)
def test_a_slip_in_an_entry_gets_its_remedy(tmp_path, history, advice):
    with pytest.raises(ConfigError, match=re.escape(advice)):
        load_config(configure(tmp_path, history, multi_valued=["tags"]))


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ('[history]\nentries = ["ad"]', "there is no section [history]. Write history = ... under [features]"),
        ('[model]\nhistory = ["ad"]', "Move it under [features]"),
        ('[features.history]\nad = "user"', "give a list of fields"),
        ('[features.edges]\nhistory = ["ad"]', "move it under [features]"),
    ],
)
def test_history_in_the_wrong_place_is_sent_to_features(tmp_path, text, advice):
    path = configure(tmp_path, None)
    path.write_text(path.read_text() + text)
    with pytest.raises(ConfigError, match=re.escape(advice)):
        load_config(path)


def test_a_field_with_a_comma_in_its_name_and_a_list_of_one_are_entries(tmp_path):
    for entry in ("size, px", ["size, px"]):
        features = load_config(configure(tmp_path, [entry], categorical=["ad", "size, px"])).features
        assert list(features.history_entries) == ["history(size, px)"]


@pytest.mark.parametrize(
    ("text", "history"),
    [
        *(
            (text, BOTH)
            for text in ('["ad",["user","ad"]]', "[ad, [user, ad]]", "['ad',['user','ad']]", "ad,[user,ad]")
        ),
        ("[user,ad],ad", BOTH[::-1]),
        ("ad,site", ("ad", "site")),
        ("[[user,imp[0].id]]", (("user", "imp[0].id"),)),
        ("[]", ()),
    ],
)
def test_the_variable_takes_entries_with_or_without_their_quotes(tmp_path, monkeypatch, text, history):
    monkeypatch.setenv("ONNSTREAM_FEATURES__HISTORY", text)
    path = configure(tmp_path, ["user"], categorical=["user", "ad", "site", "imp[0].id"])
    assert load_config(path).features.history == history


@pytest.mark.parametrize(
    "text",
    [
        'features.history=[],["ad"],["ad",["user","ad"]]',
        "features.history=[],[ad],[ad,[user,ad]]",
        "history=[], ad, ['ad', ['user', 'ad']]",
    ],
)
def test_vary_takes_entries_and_its_lines_are_toml(tmp_path, text):
    base = load_config(configure(tmp_path, ["site"]))
    variants = parse_variants(base, [], None, [text])
    assert [each.config.features.history for each in variants] == [(), ("ad",), BOTH]
    pasted = [tomllib.loads(each.lines_to_paste(base))["features"] for each in variants]
    assert pasted == [{"history": each} for each in ([], ["ad"], ["ad", ["user", "ad"]])]


@pytest.mark.parametrize(
    ("values", "time", "advice"),
    [
        ("[],[adv]", "time", 'Did you mean "ad"?'),
        ("[],user+ad", "time", '[["user", "ad"]]'),
        ("none,ad", "time", "For none, give []"),
        ("[],[[user,ad]", "time", "brackets do not pair up"),
        ("[],[ad]", None, "needs each row's time"),
    ],
)
def test_compare_refuses_a_bad_entry_before_it_runs_any_model(site, values, time, advice):
    configure(site, None, time=time)
    said = call(site, "compare", "log.jsonl", "--vary", f"features.history={values}", status=2).stderr
    assert advice in said
    assert "logloss" not in said


@pytest.mark.slow
def test_compare_finds_the_entry_that_helps(site):
    configure(site, None)
    result = call_json(site, "compare", "log.jsonl", "--vary", "history=[],[ad],[[user,ad]]", "--last", 0.5)
    assert result["lines_to_paste"] == '[features]\nhistory = [["user", "ad"]]'


def test_the_report_ranks_each_entry_and_says_how_stale_it_was(site):
    call(site, "train", "log.jsonl", "--report", "report.html")
    section = (site / "report.html").read_text().partition('id="history"')[2]
    rows = re.findall(r"<td>(history.*?)</td><td>(-?[\d.]+)%</td><td>(\d) of 5</td>", section)
    assert [name for name, _, _ in rows] == NAMES[::-1]
    assert float(rows[0][1]) > 2 * abs(float(rows[1][1]))
    assert "saw history 10 seconds late" in section


def test_explain_names_the_entries_and_adds_up_also_across_the_version_that_added_them(site):
    write_events(site / "first.jsonl", EVENTS[:2000])
    write_events(site / "rest.jsonl", EVENTS[2000:])
    write_events(site / "rows.jsonl", [EVENTS[-1], EVENTS[-1] | {"user": None}])
    for history, file in ((None, "first.jsonl"), (BOTH, "rest.jsonl")):
        configure(site, history, categorical=["user", "ad", "site", *(f"f{n}" for n in range(12))])
        path = site / "onnstream.toml"
        path.write_text(path.read_text() + "[features.defaults]\n" + "".join(f"f{n} = 1\n" for n in range(12)))
        call(site, "train", file, "--save", "--resume")
    rows, scores = call_json(site, "explain", "rows.jsonl"), call(site, "predict", "rows.jsonl").stdout.split()[1:]
    for row, ctr in zip(rows, map(float, scores), strict=True):
        assert row["baseline"] + sum(row["shares"].values()) == pytest.approx(np.log(ctr / (1 - ctr)), abs=1e-4)
    assert [row["missing"] for row in rows] == [[], ["user", NAMES[1]]]
    for versions, mark in (("1,2", "added"), ("2,1", "removed")):
        change = call_json(site, "explain", "rows.jsonl", "--versions", versions)[0]
        assert change["baseline_change"] + sum(change["shares"].values()) == pytest.approx(change["logit_change"])
        text = call(site, "explain", "rows.jsonl", "--versions", versions).stdout
        assert all(f"{name}  ({mark})" in text for name in NAMES)
        assert "lately been shown and clicked" in text


def test_train_warns_of_events_that_found_no_room_to_wait(site):
    configure(site, table={"history_mb": 1})
    write_events(site / "log.jsonl", [event | {"time": EVENTS[0]["time"]} for event in EVENTS * 4])
    assert "WARNING History left 10,893 events uncounted" in call(site, "train", "log.jsonl", "--save").stdout
    assert call_json(site, "train", "log.jsonl", "--resume")["history"]["uncounted_events"] == 0


@pytest.mark.parametrize("options", [(), ("--epochs", 2), ("--holdout", 0.2)])
def test_train_with_no_time_says_what_to_name(site, options):
    configure(site, time=None)
    assert "Name its column as [features] time" in call(site, "train", "log.jsonl", *options, status=2).stderr


@pytest.mark.slow
def test_a_holdout_gets_the_scores_of_a_server_whose_learner_has_stopped(site):
    options = "--holdout", 0.1, "--epochs", 2, "--save", "--predictions", "out.csv"
    assert "For the holdout the counts stand still" in call(site, "train", "log.jsonl", *options).stdout
    write_events(site / "rows.jsonl", [{name: event[name] for name in PLAIN.categorical} for event in EVENTS[-600:]])
    served = np.array(call(site, "predict", "rows.jsonl").stdout.split()[1:], float)
    assert served == pytest.approx(np.loadtxt(site / "out.csv", delimiter=",", skiprows=1)[-600:, 1], abs=1e-4)


@pytest.fixture
def inputs_shown(monkeypatch):
    """The inputs of history that the learner gets, in order."""
    shown, attach = [], Staleness.attach

    def spy(self, *arguments, **options):
        shown.append((batch := attach(self, *arguments, **options)).history_keys)
        return batch

    monkeypatch.setattr(Staleness, "attach", spy)
    return shown


@pytest.mark.parametrize(("learned_before", "stop"), [(0, 300), (0, 1500), (500, None), (500, 2000)])
def test_each_epoch_starts_from_the_same_counts(site, inputs_shown, learned_before, stop):
    if learned_before:
        write_events(site / "first.jsonl", EVENTS[:learned_before])
        call(site, "train", "first.jsonl", "--save")
    write_events(site / "log.jsonl", EVENTS[learned_before : learned_before + 1000])
    inputs_shown.clear()
    train = "train", "log.jsonl", "--save", "--resume", "--epochs", 3
    if stop:
        with ctrl_c_after(stop):
            call(site, *train)
    call(site, *train)
    first, second, third = np.concatenate(inputs_shown).reshape(3, 1000, -1)
    assert len(np.unique(third)) > 20
    assert np.array_equal(first[:200], second[:200])  # later on, the first epoch's guard has some events wait
    if learned_before and stop:  # the counts from before the run are gone, and it starts from none
        assert np.count_nonzero(third[0]) == len(NAMES) < np.count_nonzero(second[0])
    else:
        assert np.array_equal(second, third)


@pytest.mark.parametrize("is_stored", [False, True])
def test_evaluate_judges_a_model_with_history(tmp_path, is_stored):
    choosing.configure(tmp_path, {"history": ["ad", ["site", "ad"]]})
    if is_stored:
        choosing.train(tmp_path, choosing.choices(1500))
    result, _ = choosing.evaluate(tmp_path, choosing.choices(3000, seed=1))
    assert (result["conclusion"], result["model"]["learns"]) == ("better", not is_stored)
    if is_stored:
        assert choosing.evaluate(tmp_path, choosing.choices(1000, seed=1), "--learn", "--version", 1)[0]["model"][
            "learns"
        ]
