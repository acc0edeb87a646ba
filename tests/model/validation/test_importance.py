from itertools import combinations

import numpy as np
import pytest

from onnstream.model.encoding.encoder import Encoder
from onnstream.model.encoding.settings import FeatureSettings
from onnstream.model.validation.importance import FieldSurvey
from tests.model.events import MIXED, batch_of, learn_all, tiny_learner
from tests.support.logs import GUARD_LOGS
from tests.support.streams import new_loop, real

DAILY = FeatureSettings(label="click", categorical=("user", "coin", "site", "hour"))


def encoded(features, **columns):
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    return Encoder(features).encode_records([dict(zip(columns, row, strict=True)) for row in rows]).batch


def survey_along(learner, survey, events):
    start = 0
    while len(batch := events[start : start + learner.next_batch_size()]):
        survey.try_out(batch)
        learner.learn(batch)
        start += len(batch)
    return survey.fields()


def overlap(one, other):
    return one.interval.low <= other.interval.high and other.interval.low <= one.interval.high


@pytest.mark.slow
@pytest.mark.parametrize(("count", "scale"), [(40_000, 1), (400_000, 0.012)], ids=["dense", "1 in 500"])
def test_the_time_of_day_comes_first_and_noise_last_however_many_values_it_has(count, scale):
    random, hour = np.random.default_rng(0), np.arange(count) * 4 * 24 // count % 24
    user, coin, site = (random.integers(values, size=count) for values in (count // 8, 2, 2))
    click = random.random(count) < scale * np.where(hour < 12, 0.05, 0.3) * np.where(site, 1.3, 0.7)
    events = encoded(DAILY, click=click, user=user, coin=coin, site=site, hour=hour)
    learner = new_loop(DAILY).trainer.learner
    fields = survey_along(learner, FieldSurvey(DAILY.inputs, learner.score), events)
    assert [*fields][:2] == ["hour", "site"]
    assert fields["site"].interval.low > 0
    assert all(abs(fields[noise].rise) < fields["hour"].rise / 10 for noise in ("user", "coin"))


def test_without_trials_the_final_model_ranks_a_bounded_sample_of_the_whole_stream():
    learner, events, scored = tiny_learner(MIXED), batch_of(MIXED, 20_000), []
    survey = FieldSurvey(MIXED.inputs, lambda batch: scored.append(len(batch)) or learner.score(batch))
    learn_all(learner, events[:5000])
    survey.keep(events)
    survey.keep(events[np.zeros(3000, int)])  # at the end, nothing varies
    assert not scored
    fields = survey.fields()
    assert next(iter(fields)) == "a" and fields["a"].interval.low > 0
    assert sum(scored) <= 4096 * (1 + len(fields))
    assert len(survey.pairs([*fields])) == 15


def test_two_fields_that_matter_only_together_are_the_first_pair():
    features, random = FeatureSettings(label="y", categorical=("a", "b", "c")), np.random.default_rng(0)
    a, b, c = random.integers(2, size=(3, 2000))
    events = encoded(features, y=a * 0, a=a, b=b, c=c)

    def score(batch):
        a, b, c = (batch.keys == events.keys[0]).T
        return 1 / (1 + np.exp(1.0 * (a ^ b) + 3.0 * c))

    survey = FieldSurvey(features.inputs, score)
    survey.keep(events)
    assert survey.pairs(["c", "a", "b"]) == pytest.approx({("a", "b"): 1, ("a", "c"): 0, ("b", "c"): 0}, abs=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("name", GUARD_LOGS)
def test_the_top_three_fields_of_a_public_log_stay_without_its_last_tenth(name):
    events, learner = real(name), new_loop(GUARD_LOGS[name].features).trainer.learner
    survey, cut = FieldSurvey(learner.features.inputs, learner.score), len(events) * 9 // 10
    shorter, whole = survey_along(learner, survey, events[:cut]), survey_along(learner, survey, events[cut:])
    for one, other in combinations({*[*shorter][:3], *[*whole][:3]}, 2):
        if (shorter[one].rise > shorter[other].rise) != (whole[one].rise > whole[other].rise):
            assert overlap(shorter[one], shorter[other]) and overlap(whole[one], whole[other])
    top = [*whole.values()][:3]
    if name == "obd":  # where no model beats a constant
        assert all(each.interval.low < 0 and each.interval.high < 0.01 for each in top)
    else:  # the intervals are narrow enough to say something
        surely = max(each.interval.low for each in top)
        assert surely > 0 and sum(each.interval.high < surely for each in whole.values()) >= len(whole) / 5
