"""`onnstream init`"""

from pathlib import Path
from typing import Annotated

import typer

from model.errors import ConfigError
from service.commands.options import ConfigOption
from service.config import DEFAULT_CONFIG, build_config


def init(
    sample_path: Annotated[
        Path | None, typer.Argument(metavar="SAMPLE", help="A file of labelled events; - is standard input.")
    ] = None,
    label: Annotated[str | None, typer.Option(metavar="NAME", help="The label's column, if it is not obvious.")] = None,
    topic: Annotated[str | None, typer.Option(metavar="NAME", help="With no SAMPLE, the topic to sample.")] = None,
    broker: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="The Kafka broker of that topic.")] = None,
    config_path: ConfigOption = DEFAULT_CONFIG,
) -> None:
    """Writes onnstream.toml from a sample file, or from a topic.

    Each guess stands in the file with its reason. An existing file is never overwritten.

    Example: onnstream init clicks.csv --label click
    """
    from service.drafting.draft import ConfigDraft
    from service.drafting.sample import choose_label, sample_file, sample_topic

    if config_path.exists():
        raise ConfigError(f"{config_path} exists, and is left as it is. Move it, or name a new file with --config")
    kafka = {key: value for key, value in (("topic", topic), ("bootstrap_servers", broker)) if value}
    config = build_config({"kafka": kafka}, config_path)
    names_topic = "topic" in config.kafka.model_fields_set
    if sample_path:
        sample = sample_file(sample_path, config.files, config.limits)
    elif names_topic:
        sample = sample_topic(config.kafka)
    else:
        raise ConfigError("init needs events to look at. Give a SAMPLE file, or --topic NAME")
    draft = ConfigDraft(*choose_label(sample, label), config)
    with config_path.open("x", encoding="utf-8") as file:
        file.write(draft.toml(config.kafka.topic if names_topic else None))
    print(f"Wrote {config_path}. {draft.summary()}", *draft.omissions(), draft.memory(), sep="\n")
