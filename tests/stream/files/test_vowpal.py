import gzip

import pytest
import vowpalwabbit

from onnstream.model.encoding.settings import FeatureSettings, LimitSettings
from onnstream.stream.files.reading import Files
from onnstream.stream.files.selection import Selection
from onnstream.stream.files.settings import FileSettings
from tests.stream.files.reading import assert_reads_as, read_events

LINES = {
    "1 |ad id=7 price:1.5 |q red shoes": {
        "label": "1",
        "ad.id": "7",
        "ad.price": "1.5",
        "ad:names": ["price"],
        "q": ["red", "shoes"],
    },
    "-1 0.5 'r1|ad:2 id=a=b:1 off=1:0": {"label": "-1", "weight": "0.5", "tag": "r1", "ad.id": "a=b"},
    "-1 r2| site=a label=x news": {"label": "-1", "tag": "r2", "site": "a", "features.label": "x", "words": ["news"]},
    "1 2 |u seg=a seg=b |tag x |u y": {
        "label": "1",
        "weight": "2",
        "u.seg": ["a", "b"],
        "tag.words": ["x"],
        "u": ["y"],
    },
    "'r3 |ad id=8": {"label": None, "tag": "r3", "ad.id": "8"},
    "6004|ad id=8": {"label": None, "tag": "6004", "ad.id": "8"},
    "-1|u city:paris page:a=b": {"label": "-1", "u.city": "paris", "u.page": "a=b"},
    "1 | 13:1 24:0.5 7:0": {"label": "1", "13": "1", "24": "0.5", "7": "0", ":names": ["13", "24"]},
}


def records(path):
    blocks = Files([path], FileSettings(), LimitSettings(), Selection(with_others=True)).blocks()
    return [record for block in blocks for record in block.records()]


def test_each_name_with_a_value_is_a_field_and_other_words_are_a_list(saved):
    expected = [{"weight": "1"} | record for record in LINES.values()]
    assert records(saved("\r\n".join(LINES))) == records(saved(gzip.compress("\n\n".join(LINES).encode()))) == expected


def test_labels_weights_and_tags_are_those_that_vowpal_wabbit_reads(saved):
    lines = list(LINES)[:4]
    with vowpalwabbit.Workspace(quiet=True) as peer:
        examples = [peer.parse(line) for line in lines]
        theirs = [(each.get_simplelabel_label(), each.get_simplelabel_weight(), each.get_tag()) for each in examples]
        for example in examples:
            peer.finish_example(example)
    ours = records(saved("\n".join(lines)))
    assert [(float(each["label"]), float(each["weight"]), each.get("tag", "")) for each in ours] == theirs


def test_log_gives_the_keys_that_a_request_does_and_a_bad_line_costs_only_itself(saved):
    features = FeatureSettings(label="label", categorical=["ad.id"], scaled=["ad.price"], multi_valued=["q"])
    good = "1 |ad id=7 price:1.5 |q red shoes\n"
    assert_reads_as(saved(good), [{"label": 1, "ad": {"id": 7, "price": 1.5}, "q": ["red", "shoes"]}], features)
    _, lines, faults = read_events(saved(f"{good * 2}1 id=7\n1:2:0.5 |ad id=7\n{good}"), features)
    assert (lines, [fault[:2] for fault in faults]) == ([1, 2, 5], [(3, "bad_row"), (4, "bad_label")])


@pytest.mark.parametrize(
    "text", ["click|site name\n1|New York\n", "click | site name\n1 | New York\n", "|click|site name\n0|1|New York\n"]
)
def test_table_with_bars_is_still_a_table(saved, text):
    assert records(saved(text)) == [{"click": "1", "site name": "New York"}]


@pytest.mark.parametrize("text", ["1 | a=x | b=y\n", "# of March\n1 | a=x b=y\n", "1\t|\ta=x\tb=y\n"])
def test_log_is_known_with_unnamed_namespaces_a_comment_or_tabs(saved, text):
    assert records(saved(text)) == [{"label": "1", "weight": "1", "a": "x", "b": "y"}]


def test_log_is_known_though_most_of_its_namespaces_are_empty(saved):
    assert records(saved("1 |a |b x |c |d \n")) == [{"label": "1", "weight": "1", "b": ["x"]}]
