"""`onnstream accept`"""

from service.commands.options import ConfigOption, NameOption
from service.config import DEFAULT_CONFIG, load_config
from stream.store.settings import MAIN


def accept(config_path: ConfigOption = DEFAULT_CONFIG, name: NameOption = MAIN) -> None:
    """Take the changes in doubt as real: close the breaker, open the gate and clear the warnings.

    Example: onnstream accept
    """
    from stream.store import steering
    from stream.store.store import Store

    status = steering.accept(Store(load_config(config_path).existing(name).store.url))
    if status.breaker.open:
        print("Accepted: the change that opened the breaker.")
    if status.suspicions.gate_shut_at is not None:
        print("Accepted: the change that shut the gate.")
    for warning in status.warnings:
        print(f"Accepted: {warning.kind}. {warning.message}.")
    print("The learner takes this up when it next writes its status, or when it starts.")
