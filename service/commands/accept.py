"""`onnstream accept`"""

from model.errors import Failure
from service.commands.options import ConfigOption, NameOption
from service.config import DEFAULT_CONFIG, Config, load_config
from stream.store.errors import SecondLearner
from stream.store.settings import MAIN


def accept(config_path: ConfigOption = DEFAULT_CONFIG, name: NameOption = MAIN) -> None:
    """Take the changes in doubt as real: end the hold, clear the warnings, and learn what the breaker has skipped.

    Example: onnstream accept
    """
    from stream.kafka.probe import gap_after
    from stream.store import steering
    from stream.store.store import Store

    config = load_config(config_path).existing(name)
    status, read_again_from = steering.accept(
        Store(config.store.url), lambda checkpoint: gap_after(config.kafka, checkpoint.position)
    )
    if status.breaker.open:
        print("Accepted: the change that opened the breaker.")
    if status.suspicions.doubted_since is not None:
        print("Accepted: the leap of the click rate that was still in doubt.")
    if status.suspicions.shedding_since is not None:
        print("Accepted: what the model has learned of a fault that has ended.")
    for warning in status.warnings:
        print(f"Accepted: {warning.kind}. {warning.message}.")
    if status.phase == "trained" and _publish(config):
        if read_again_from:
            print(
                "To learn the rows that the breaker skipped, run `onnstream train --resume --save` on the same files."
            )
        return
    print("The learner takes this up when it next writes its status, or when it starts.")
    if read_again_from:
        print(f"It goes back to checkpoint {read_again_from.version}, and learns the events that the breaker skipped.")


def _publish(config: Config) -> bool:
    """False where a learner has started meanwhile."""
    from service.training.accepting import take_up_orders

    try:
        checkpoint = take_up_orders(config)
    except SecondLearner:
        return False
    if not checkpoint.published:
        raise Failure(f"checkpoint {checkpoint.version} is still held back: {checkpoint.held_because}")
    print(f"Published checkpoint {checkpoint.version}.")
    return True
