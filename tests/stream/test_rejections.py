from onnstream.stream.rejections import Rejections


def test_every_rejection_is_counted_and_a_flood_is_not_logged(caplog):
    rejections = Rejections({"not_json": 5})
    for line in range(1000):
        rejections.add("not_json", f"line {line}", "cut off")
    rejections.add("no_label", "line 1000", "click is absent")

    assert rejections.counts == {"not_json": 1005, "no_label": 1}
    assert len(caplog.messages) == 21
    assert caplog.messages[-1] == "line 1000: rejected (no_label): click is absent"
