"""`onnstream init`"""

import logging
from pathlib import Path
from typing import Annotated

import typer

from onnstream.model.errors import ConfigError, Failure
from onnstream.service.commands.options import ConfigOption
from onnstream.service.config import DEFAULT_CONFIG, build_config, load_config

log = logging.getLogger(__name__)


def init(
    sample_path: Annotated[
        Path | None, typer.Argument(metavar="SAMPLE", help="A file or folder of events; - is standard input.")
    ] = None,
    label: Annotated[str | None, typer.Option(metavar="NAME", help="The label's column, if it is not obvious.")] = None,
    impressions: Annotated[
        str | None, typer.Option(metavar="NAME", help="For rows of totals: the column that counts impressions.")
    ] = None,
    topic: Annotated[str | None, typer.Option(metavar="NAME", help="With no SAMPLE, the topic to sample.")] = None,
    broker: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="The Kafka broker of that topic.")] = None,
    clicks_topic: Annotated[
        str | None, typer.Option(metavar="NAME", help="For impressions with no label: the topic of their clicks.")
    ] = None,
    conversions_topic: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The topic of conversions, each of which names its click's event."),
    ] = None,
    schema_registry: Annotated[str | None, typer.Option(metavar="URL", help="The topic's schema registry.")] = None,
    schema_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="With no registry, the messages' Avro or Protobuf schema.")
    ] = None,
    config_path: ConfigOption = DEFAULT_CONFIG,
) -> None:
    """Writes onnstream.toml from a sample file, or from a topic.

    Each guess stands in the file with its reason. An existing file is never overwritten.

    Example: onnstream init clicks.csv --label click
    """
    from onnstream.service.drafting.changes import without_envelopes
    from onnstream.service.drafting.conversions import ConversionTopic, conversion_column
    from onnstream.service.drafting.draft import ConfigDraft
    from onnstream.service.drafting.join import draft_join
    from onnstream.service.drafting.label import Label, has_flags
    from onnstream.service.drafting.sample import obstacle_to_training, sample_file, sample_topic
    from onnstream.service.drafting.totals import read_outcomes

    if config_path.exists():
        raise ConfigError(f"{config_path} exists, and is left as it is. Move it, or name a new file with --config")
    kafka = {"topic": topic, "bootstrap_servers": broker, "schema_registry": schema_registry}
    kafka["schema_file"] = str(schema_file.absolute()) if schema_file else None
    sections = {"kafka": {key: value for key, value in kafka.items() if value}}
    config = build_config(sections | ({"join": {"clicks_topic": clicks_topic}} if clicks_topic else {}), config_path)
    if sample_path:
        sample = sample_file(sample_path, config.files, config.limits)
    elif "topic" in config.kafka.model_fields_set:
        sample = sample_topic(config.kafka, config.kafka.topic, config.kafka, config.limits)
    else:
        raise ConfigError("init needs events to look at. Give a SAMPLE file, or --topic NAME")
    if not sample.columns:
        raise Failure(f"{sample.origin} holds no events to look at. Give a sample with a few thousand")
    sample = without_envelopes(sample)

    conversions = None
    if conversions_topic:
        messages = sample_topic(config.kafka, conversions_topic, config.kafka, config.limits)
        conversions = ConversionTopic(draft_join(sample, messages, conversions_topic, "conversions"), messages)
    if clicks_topic and config.join:
        clicks = sample_topic(config.kafka, clicks_topic, config.join.format_beside(config.kafka), config.limits)
        joined = Label(label or "click", [None] * len(sample), "not read: the join supplies it")
        draft = ConfigDraft(sample, joined, draft_join(sample, clicks, clicks_topic), config, conversions)
    elif not label and (conversions or conversion_column(sample, config.files.dates)) and not has_flags(sample):
        none = Label("", [None] * len(sample), "No label: every event is taken for a click.")
        draft = ConfigDraft(sample, none, None, config, conversions)
    else:
        sample, outcome, totals = read_outcomes(sample, label, impressions)
        draft = ConfigDraft(sample, outcome, None, config, conversions, totals)
    with config_path.open("x", encoding="utf-8") as file:
        file.write(draft.toml())
    print(f"Wrote {config_path}. {draft.summary()}", *draft.omissions(), draft.memory(), sep="\n")
    obstacle = sample_path and obstacle_to_training(sample_path, load_config(config_path))
    for doubt in filter(None, [*draft.doubts(), obstacle]):
        log.warning("%s", doubt)
    if sample.is_topic and (clicks_topic or conversions_topic):
        from onnstream.service.checkup.findings import try_feedback

        for finding in try_feedback(load_config(config_path), [clicks_topic, conversions_topic]):
            print(finding, flush=True)
