"""`onnstream serve`."""

from onnstream.service.commands.options import ConfigOption
from onnstream.service.config import DEFAULT_CONFIG, load_config
from onnstream.service.stopping import stop_on_signals


def serve(config_path: ConfigOption = DEFAULT_CONFIG) -> None:
    """Serve the latest published snapshot over HTTP, and follow the store.

    It needs only the store: the features come from the snapshot.

    Example: ONNSTREAM_STORE__URL=s3://bucket/clicks onnstream serve
    """
    with stop_on_signals() as stopping:
        from onnstream.service.http.supervisor import run_server

        config = load_config(config_path)
        run_server(config.serve, config.limits, config.store.url, stopping)
