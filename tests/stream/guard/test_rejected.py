from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnstream.stream.guard.rejected import RejectedWatch
from onnstream.stream.source import Cause
from onnstream.stream.warnings import Moment, Warnings

CAUSES = {"price": Cause("bad_value", "price"), "label": Cause("bad_label", "click")}


class Traffic:
    def __init__(self):
        self.warnings, self.events = Warnings(), 0
        self.watch = RejectedWatch(self.warnings)

    def go(self, batches, good=100, **rejected):
        for _ in range(batches):
            self.events += good
            self.watch.add(
                good, Counter({CAUSES[name]: count for name, count in rejected.items()}), Moment(self.events)
            )
            if self.watch.is_due:
                self.watch.look(Moment(self.events), is_last=False)
        return [(each.warning.kind, each.warning.field) for each in self.warnings.standing]


@settings(max_examples=20)
@given(st.integers(1, 500), st.floats(0, 0.2))
def test_a_small_share_raises_no_warning_however_the_stream_is_cut(good, share):
    assert Traffic().go(20_000 // good, good, price=int(good * share)) == []


def test_it_names_the_commonest_cause_says_when_it_began_and_clears_after_it():
    traffic = Traffic()
    traffic.go(100, label=3)
    assert traffic.go(5, price=800, label=100) == [("rejected", "price")]
    (standing,) = traffic.warnings.standing
    assert 'bad_value in "price"' in standing.warning.message
    assert standing.began == 10_000
    assert traffic.go(50) == []
    assert traffic.warnings.counts == {"rejected": 1}


@pytest.mark.parametrize(("bad", "warns"), [(9, False), (900, True)])
def test_a_short_stream_is_judged_at_its_end_unless_it_has_few_rejections(bad, warns):
    traffic = Traffic()
    traffic.go(1, good=10, price=bad)
    traffic.watch.look(Moment(10), is_last=True)
    assert bool(traffic.warnings.standing) == warns


def test_an_accepted_share_is_the_new_normal_and_hides_no_other():
    traffic = Traffic()
    traffic.go(30, price=100)
    traffic.watch.accept()
    traffic.warnings.accept([each.warning.events for each in traffic.warnings.standing])
    assert traffic.go(100, price=110) == []
    assert traffic.go(30, price=100, label=100) == [("rejected", "click")]
