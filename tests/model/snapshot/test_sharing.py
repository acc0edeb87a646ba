import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnstream.model.snapshot.sharing import owners_of_keys, share_of
from onnstream.model.state import ModelSnapshot, part_of_rank
from tests.model.events import PLAIN, batch_of, learn_all, tiny_learner


@pytest.fixture(scope="module")
def checkpoint():
    learn_all(learner := tiny_learner(), batch_of(PLAIN, 3000))
    checkpoint = learner.export("checkpoint")
    checkpoint.parts["learner"]["admitted"] += 7  # as if so many had been evicted
    return checkpoint


def written_by(ranks, checkpoint):
    parts = {"dense": checkpoint.parts["dense"]}
    for rank in range(ranks):
        share = share_of(checkpoint, rank, ranks).parts
        assert (owners_of_keys(share["rows"]["keys"], ranks) == rank).all()
        parts |= {part_of_rank(name, rank): share[name] for name in ("rows", "learner")}
    return ModelSnapshot(checkpoint.definition, parts)


@settings(max_examples=25)
@given(st.lists(st.integers(1, 9), min_size=1, max_size=4))
def test_any_way_through_other_numbers_of_ranks_keeps_every_row_and_its_state(checkpoint, counts):
    moved = checkpoint
    for ranks in (*counts, 1):
        moved = written_by(ranks, moved)
    restored = tiny_learner()
    restored.restore(moved)
    np.testing.assert_equal(restored.export("checkpoint").parts, checkpoint.parts)


def test_a_rank_opens_no_file_that_holds_none_of_its_keys(checkpoint):
    parts = dict(written_by(4, checkpoint).parts)
    share = share_of(ModelSnapshot({}, parts | dict.fromkeys(("rows", "learner", "rows-1", "learner-1"))), 1, 2)
    assert len(share.parts["rows"]["keys"]) == len(parts["rows-2"]["keys"]) + len(parts["rows-3"]["keys"])
