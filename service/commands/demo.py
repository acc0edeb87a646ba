"""`onnstream demo`"""

from typing import Annotated

import typer

from onnstream.service.commands.options import ConfigOption
from onnstream.service.config import DEFAULT_CONFIG, load_config
from onnstream.service.demo.lifeline import continue_in_child
from onnstream.service.stopping import stop_on_signals


def demo(
    config_path: ConfigOption = DEFAULT_CONFIG,
    port: Annotated[
        int | None, typer.Option(min=1, max=65535, metavar="N", help="The server's port; [serve] port by default.")
    ] = None,
    market: Annotated[
        bool,
        typer.Option("--market", help="Have the server choose ads, and compare its clicks with a greedy choice's."),
    ] = False,
) -> None:
    """Run a broker, simulated traffic, a learner and a server, until stopped.

    It needs the extra `demo`, and no Docker or Java. It works in a temporary folder, and takes nothing from the
    configuration but the port.

    Example: onnstream demo --port 8080

    Example: onnstream demo --market
    """
    port = port or load_config(config_path).serve.port
    with stop_on_signals() as stopping:
        continue_in_child(stopping)  # before the imports, some of which start threads
        from onnstream.service.demo.run import run_demo

        run_demo(port, stopping, market=market)
