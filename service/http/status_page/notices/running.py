"""What keeps the server, the learner or its feeds from running as they should."""

from collections.abc import Iterator

from onnstream.service.http.status_page.notices.notice import CHECK, NEXT, STALE_SECONDS, NextStep, Notice
from onnstream.service.http.status_page.situation import Situation
from onnstream.stream.status import Status


def server_notices(situation: Situation) -> Iterator[Notice]:
    offer, model = situation.offer, situation.model
    if situation.store_lost:
        text = "This server cannot read its store, so no new model or figure reaches it."
        step = NextStep(NEXT, "On this server's machine, see why. It needs no restart afterwards.", "onnstream check")
        yield Notice("store", "bad", text, [step])
    if offer.fault:
        text = "This server cannot follow its store, for a reason on its own machine."
        yield Notice(
            "local_fault", "bad", text, [NextStep(NEXT, "Mend that, and it catches up by itself.")], offer.fault
        )
    if offer.damaged:
        text = "This server has passed over damaged snapshots in the store. Its log names them."
        step = NextStep(NEXT, "Check the store's disk, and restart the learner, which then writes a whole snapshot.")
        yield Notice("damaged", "bad", text, [step])
    for cause in offer.damaged_orders:
        outcome = "keeps the model that it has" if model else "serves nothing"
        step = NextStep(NEXT, "After that, see whether any order is still damaged.", situation.command("check"))
        yield Notice("damaged_order", "bad", f"This server {outcome}, since {cause}.", [step])
    for name, why in situation.listed.items():
        if isinstance(why, str):
            text = "See whether its learner runs. If its test is over, take it off `[serve] models`."
            steps = [NextStep(NEXT, text, "onnstream models list")]
            yield Notice("listed_model", "caution", f"Requests that name `{name}` get a 503: {why}.", steps)
    if situation.unpromoted:
        yield _of_unpromoted_models(situation)
    if offer.pinned is not None:
        text = f"Version {offer.pinned} is pinned"
        if model and model.version != offer.pinned:
            text += f", but this server still serves version {model.version}"
        unpin = situation.command("snapshots", "unpin")
        step = NextStep(NEXT, "Lift the pin once the learner has caught up and its figures are sound.", unpin)
        yield Notice("pin", "caution", f"{text}.", [step])
    elif model and situation.learner_runs and (status := situation.status):
        yield from _of_a_stale_model(situation, status, model.age_seconds)


def _of_unpromoted_models(situation: Situation) -> Notice:
    steps = [
        NextStep(NEXT, f"Put `{each.name}` in service.", f"onnstream promote {each.name}")
        if each.published_version
        else NextStep(NEXT, f"`{each.name}` can be promoted once it has published a snapshot.")
        for each in situation.unpromoted
    ]
    names = ", ".join(f"`{each.name}`" for each in situation.unpromoted)
    serving = next(each.name for each in situation.standings if each.serving)
    text = f"Servers ask `{serving}`, which has no snapshot and no learner. The store has {names}."
    return Notice("unpromoted", "caution", text, steps)


def _of_a_stale_model(situation: Situation, status: Status, age_seconds: float) -> Iterator[Notice]:
    if age_seconds <= STALE_SECONDS + status.every_seconds:
        return
    if set(status.holds) - {"pin"}:
        step = NextStep(NEXT, "The learner holds it back, and another notice says why.")
    elif situation.learner == "idle":
        step = NextStep(
            NEXT, "No events reach the learner. Look at the producers and the topic.", situation.command("check")
        )
    else:
        text = "See whether newer snapshots are written. If not, read the learner's log, and if so, this server's."
        step = NextStep(NEXT, text, situation.command("snapshots", "list"))
    yield Notice("stale_model", "bad", "The model in service is more than five minutes old.", [step])


def learner_notices(situation: Situation, status: Status) -> Iterator[Notice]:
    learn = situation.command("learn")
    if situation.learner == "stopped":
        text = "The learner has stopped, so the model no longer follows the traffic."
        yield Notice("stopped", "caution", text, [NextStep(NEXT, "Start it again. It goes on where it was.", learn)])
    elif situation.learner == "silent":
        text = "The learner has not reported on time. It may have been killed, be stuck, or have lost the store."
        steps = [
            NextStep(
                CHECK, "Read the last lines of its log. If it cannot write to the store, mend that and let it run."
            ),
            NextStep(NEXT, "If it has exited, start it again. It goes on from its last checkpoint.", learn),
        ]
        yield Notice("silent", "bad" if situation.status_age > STALE_SECONDS else "caution", text, steps)
    elif situation.learner_runs:
        if "catch_up" in status.holds:
            text = "The learner is catching up after a restart. The served model stays until it has."
            yield Notice("catch_up", "caution", text, [NextStep(NEXT, "Wait: it ends by itself.")])
        elif situation.learner == "learning" and (status.source.lag_seconds or 0) > STALE_SECONDS:
            text = "The learner is more than five minutes behind the topic, so the model and the figures are too."
            step = NextStep(
                NEXT, "Wait while the lag falls. If it grows, raise `[learn] batch_size` or `[kafka] workers`."
            )
            yield Notice("behind", "caution", text, [step])
        yield from _of_the_source(situation, status)


def _of_the_source(situation: Situation, status: Status) -> Iterator[Notice]:
    source, check = status.source, situation.command("check")
    if source.broker_up is False:
        step = NextStep(
            NEXT, "See whether the address, the certificate or the login is at fault. It keeps trying.", check
        )
        yield Notice("broker", "bad", "The learner cannot reach the broker.", [step])
    if source.registry_up is False:
        text = "The learner cannot reach the schema registry, or gets no schema from it."
        yield Notice(
            "registry", "bad", text, [NextStep(NEXT, "Read its log, and try the registry. It keeps trying.", check)]
        )
    if source.dead_letters_up is False:
        text = "The dead-letter topic takes no letters. Learning goes on, and the learner's log says why."
        step = NextStep(NEXT, "Create the topic, or grant Write on it. A restart would lose the letters that wait.")
        yield Notice("dead_letters", "caution", text, [step])
    if source.blocked_partitions:
        text = "A producer's open transaction blocks a partition. The learner waits until it is committed or aborted."
        step = NextStep(NEXT, "Find the producer with `kafka-transactions.sh describe-producers`, and restart it.")
        yield Notice("blocked_partition", "bad", text, [step])
    if source.join and source.join.clicks_silent:
        text = "The click topic is silent. The join waits for it, so no impression is learned until clicks come again."
        step = NextStep(
            NEXT, "Mend the producer of clicks, and have it send the missing ones first, with their own times."
        )
        yield Notice("clicks_silent", "bad", text, [step])
    if source.conversions_fault and source.broker_up is not False:
        text = "The learner cannot read the topic of conversions, so `cvr` stays as it is. Clicks are still learned."
        step = NextStep(NEXT, "See that the topic exists, and that the learner may read it. It keeps trying.", check)
        yield Notice("conversions_topic", "bad", text, [step], source.conversions_fault)
