"""`onnstream accept`"""

import shlex
from typing import TYPE_CHECKING

from onnstream.model.errors import ConfigError, Failure
from onnstream.service.commands.options import ConfigOption, ServedNameOption
from onnstream.service.config import DEFAULT_CONFIG, Config, load_config
from onnstream.stream.store.errors import SecondLearner

if TYPE_CHECKING:
    from onnstream.service.stored import ChosenModel


def accept(config_path: ConfigOption = DEFAULT_CONFIG, name: ServedNameOption = None) -> None:
    """Take the changes in doubt as real: end the hold, clear the warnings, and learn what was kept back.

    That is the events that the breaker has skipped, and the outcomes that a hold of cvr has put off.

    Example: onnstream accept
    """
    from onnstream.service.stored import chosen_model
    from onnstream.stream.kafka.probe import gap_after
    from onnstream.stream.store import steering

    config = load_config(config_path)
    model = chosen_model(config, name)
    _require_its_own_configuration(config, model)
    status, read_again_from = steering.accept(
        model.store, lambda checkpoint: gap_after(config.kafka, checkpoint.position)
    )
    if model.others:
        print(model.not_in_service or f'This is for "{model.name}", which is in service.')
    if status.breaker.open:
        print("Accepted: the change that opened the breaker.")
    if status.suspicions.doubted_since is not None:
        print("Accepted: the leap of the click rate that was still in doubt.")
    if status.suspicions.shedding_since is not None:
        print("Accepted: what the model has learned of a fault that has ended.")
    for warning in status.warnings:
        print(f"Accepted: {warning.kind}. {warning.message}.")
    if status.phase == "trained" and _publish(config, model.name):
        if read_again_from:
            command = f"onnstream train --resume --save{model.option}"
            print(f"To learn the rows that the breaker skipped, run `{command}` on the same files.")
        return
    print("The learner takes this up when it next writes its status, or when it starts.")
    if status.conversions and status.conversions.held_by:
        print("cvr then learns whatever its hold has kept back.")
    if read_again_from:
        print(f"It goes back to checkpoint {read_again_from.version}, and learns the events that the breaker skipped.")


def _require_its_own_configuration(config: Config, model: "ChosenModel") -> None:
    """A model with no learner is published by this command, and another's file would change its fields or outputs."""
    from onnstream.model.snapshot.definition import read_definition

    status = model.store.read_status() if model.others else None
    for checkpoint in model.store.catalog().checkpoints()[:1] if status and status.phase == "trained" else ():
        stored = set(read_definition(checkpoint.definition)[0].inputs), "conversions" in checkpoint.definition
        if stored != (set(config.features.inputs), config.conversions is not None):
            file = status and status.config_file
            raise ConfigError(
                f'{config.path} has other fields or outputs than the model "{model.name}". '
                f"Give the file that it was trained with, as --config {shlex.quote(file) if file else 'FILE'}"
            )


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
