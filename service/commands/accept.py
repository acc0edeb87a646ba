"""`onnstream accept`"""

from onnstream.model.errors import Failure
from onnstream.service.commands.options import ConfigOption, NameOption
from onnstream.service.config import DEFAULT_CONFIG, Config, load_config
from onnstream.stream.store.errors import SecondLearner
from onnstream.stream.store.settings import MAIN


def accept(config_path: ConfigOption = DEFAULT_CONFIG, name: NameOption = MAIN) -> None:
    """Take the changes in doubt as real: end the hold, clear the warnings, and learn what was kept back.

    That is the events that the breaker has skipped, and the outcomes that a hold of cvr has put off.

    Example: onnstream accept
    """
    from onnstream.service.stored import existing_store
    from onnstream.stream.kafka.probe import gap_after
    from onnstream.stream.store import steering

    config = load_config(config_path)
    status, read_again_from = steering.accept(
        existing_store(config, name), lambda checkpoint: gap_after(config.kafka, checkpoint.position)
    )
    if status.breaker.open:
        print("Accepted: the change that opened the breaker.")
    if status.suspicions.doubted_since is not None:
        print("Accepted: the leap of the click rate that was still in doubt.")
    if status.suspicions.shedding_since is not None:
        print("Accepted: what the model has learned of a fault that has ended.")
    for warning in status.warnings:
        print(f"Accepted: {warning.kind}. {warning.message}.")
    if status.phase == "trained" and _publish(config, name):
        if read_again_from:
            print(
                "To learn the rows that the breaker skipped, run `onnstream train --resume --save` on the same files."
            )
        return
    print("The learner takes this up when it next writes its status, or when it starts.")
    if status.conversions and status.conversions.held_by:
        print("cvr then learns whatever its hold has kept back.")
    if read_again_from:
        print(f"It goes back to checkpoint {read_again_from.version}, and learns the events that the breaker skipped.")


def _publish(config: Config, name: str) -> bool:
    """False where a learner has started meanwhile."""
    from onnstream.service.training.accepting import take_up_orders
    from onnstream.service.training.tables import causes_of_cvr_hold, cvr_notices

    try:
        checkpoint, status = take_up_orders(config, name)
    except SecondLearner:
        return False
    if not checkpoint.published:
        raise Failure(f"checkpoint {checkpoint.version} is still held back: {checkpoint.held_because}")
    print(f"Published checkpoint {checkpoint.version}.")
    if causes := causes_of_cvr_hold(status):  # what was kept back may show another change
        raise Failure(f"cvr is held again. {causes} If that is real too, run this command once more")
    for notice in cvr_notices(status.conversions) if status.conversions else ():
        print(notice)
    return True
