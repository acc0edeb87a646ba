"""`onnstream accept`"""

from service.commands.options import ConfigOption
from service.config import DEFAULT_CONFIG, load_config


def accept(config_path: ConfigOption = DEFAULT_CONFIG) -> None:
    """Take the change that tripped the breaker as real, so that learning goes on.

    Example: onnstream accept
    """
    from stream.store import steering
    from stream.store.store import Store

    steering.accept(Store(load_config(config_path).store.url))
    print("Accepted. The learner closes the breaker when it next writes its status, or when it starts.")
