"""Chooses the registry's client from the settings."""

from onnstream.stream.formats.registries.confluent import ConfluentRegistry
from onnstream.stream.formats.registries.interface import Registry
from onnstream.stream.formats.schema import needing_extra
from onnstream.stream.formats.settings import FormatSettings


def open_registry(settings: FormatSettings, topic: str | None = None) -> Registry:
    if not settings.glue_region:
        return ConfluentRegistry(settings, topic)
    with needing_extra("s3", "AWS Glue's schemas"):
        from onnstream.stream.formats.registries.glue import GlueRegistry
    return GlueRegistry(settings)
