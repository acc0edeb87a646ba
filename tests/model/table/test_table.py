from dataclasses import replace

import numpy as np
import pytest
import torch

from onnstream.model.encoding.encoder import Encoder
from onnstream.model.encoding.settings import FeatureSettings
from onnstream.model.errors import ConfigError
from onnstream.model.scorer import ModelScorer
from onnstream.model.table import rows
from tests.model.events import EXACT_ROWS, learn_all, tiny_learner

FEATURES = FeatureSettings(label="y", categorical=["id"])


def events(ids, labels=0):
    records = [{"id": int(id), "y": int(y)} for id, y in zip(ids, np.broadcast_to(labels, len(ids)), strict=True)]
    return Encoder(FEATURES).encode_records(records).batch


def small_table():
    return tiny_learner(FEATURES, {"memory_mb": 1, "admit_after": 1} | EXACT_ROWS, embedding_dim=130)


def flood(lap):
    """New IDs without end, among which ID 1 always clicks and ID 2 never does."""
    ids = np.arange(1000) + 1000 * lap + 10
    ids[::20], ids[1::20] = 1, 2
    return events(ids, (ids == 1) | ((ids != 2) & (ids % 3 == 0)))


def test_an_id_shares_its_fields_row_until_it_is_admitted():
    learner = tiny_learner(FEATURES, {"admit_after": 3})
    for sightings in (1, 2, 3):
        learner.learn(events([7], 1))
        seen, never_seen = learner.score(events([7, 8]))
        assert (seen != never_seen) == (sightings == 3) == (learner.table_stats().ids == 1)


def test_ids_that_would_share_a_hash_bucket_have_separate_rows():
    learner, batch = tiny_learner(FEATURES), events([0, 1] * 1000, [0, 1] * 1000)
    colliding = replace(batch, keys=np.uint64(12345) + (batch.labels.astype(np.uint64)[:, None] << np.uint64(63)))
    learn_all(learner, colliding, 16)
    never, always = learner.score(colliding[:2])
    assert never < 0.1 < 0.9 < always


def test_new_ids_without_end_evict_stale_ones_and_spare_frequent_ones():
    learner = small_table()
    for lap in range(30):
        learn_all(learner, flood(lap), 100)
    stats = learner.table_stats()
    assert 0.9 * stats.capacity < stats.ids <= stats.capacity < stats.evicted / 5
    always, never, evicted, unknown = learner.score(events([1, 2, 15, -1]))
    assert never < 0.1 < 0.9 < always
    assert evicted == unknown


def test_reused_rows_start_fresh_in_the_learner_and_in_a_server():
    """A resumed learner has its IDs in other rows, so anything left in a reused row would set the two apart."""
    learner, resumed = small_table(), small_table()
    scorer = ModelScorer(learner.export("full"))
    everyone = events(range(0, 12_000, 7))
    for lap in range(12):
        ctr = learn_all(learner, flood(lap % 7), 100)
        scorer = scorer.with_delta(learner.export("delta"))
        np.testing.assert_allclose(scorer.score(everyone).ctr, learner.score(everyone), atol=1e-6)
        assert scorer.ids == learner.table_stats().ids
        if lap == 5:
            resumed.restore(learner.export("checkpoint"))
        elif lap > 5:
            np.testing.assert_array_equal(learn_all(resumed, flood(lap % 7), 100), ctr)


def test_a_batch_with_more_new_ids_than_the_table_holds_is_learned():
    learner = small_table()
    for lap in range(3):
        learner.learn(events(np.arange(10_000) + 10_000 * lap))
    assert 0 < learner.table_stats().ids <= learner.table_stats().capacity


def test_a_delta_holds_only_the_rows_that_changed():
    learner = small_table()
    learner.learn(events(range(100)))
    learner.export("full")
    learner.learn(batch := events([3, 500]))
    assert sorted(learner.export("delta").parts["rows"]["keys"]) == sorted(batch.keys[:, 0])


def test_a_checkpoint_that_no_longer_fits_is_refused():
    learner = tiny_learner(FEATURES, {"admit_after": 1}, embedding_dim=130)
    learner.learn(events(range(5000)))
    with pytest.raises(ConfigError, match=r"memory_mb = 1 cannot hold the checkpoint's 5,000 IDs: give it 3 "):
        small_table().restore(learner.export("checkpoint"))


@pytest.mark.parametrize("count", [0, 1, 8, 29])
def test_rows_leave_a_device_in_pieces(monkeypatch, count):
    monkeypatch.setattr(rows, "COPY_BYTES", 4 * 3 * 4)
    table, picked, target = torch.rand(40, 3), torch.randperm(40)[:count], torch.empty(count, 3)
    rows.copy_in_pieces(table, picked, target)
    assert target.equal(table[picked])


def test_a_delta_holds_what_was_learned_after_its_rows_were_checked():
    checked, unchecked = small_table(), small_table()
    for learner in (checked, unchecked):
        learner.learn(events(range(100)))
        assert learner is unchecked or learner.is_finite()
        learner.learn(events(range(100), 1))
    np.testing.assert_array_equal(*(each.export("delta").parts["rows"]["weights"] for each in (checked, unchecked)))
