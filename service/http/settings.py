"""The [serve] section."""

import re
from pathlib import Path
from typing import Literal

from pydantic import Field, PositiveFloat, PositiveInt, SecretStr, field_validator

from onnstream.model.settings import Settings
from onnstream.stream.store.settings import MODEL_NAME


class ServeSettings(Settings):
    host: str = Field("127.0.0.1", min_length=1, description="The address to listen on. Beyond loopback, set `tokens`.")
    port: int = Field(8000, ge=1, le=65535, description="The port to listen on.")
    socket: Path | None = Field(None, description="A Unix socket to listen on too, for callers on this machine.")
    workers: PositiveInt = Field(1, description="Processes that answer requests. They share one copy of the table.")
    threads: PositiveInt = Field(
        1, description="Threads that a worker uses for one request, at most its share of the available processors."
    )
    precision: Literal["float32", "bfloat16", "int8"] = Field(
        "float32", description="Of the dense layers. With bfloat16 a score moves a little with the rows beside it."
    )
    exploration: float = Field(
        1.0, ge=0, le=10, description="How boldly /choose tries what it is unsure of. 0 always takes the top score."
    )
    models: tuple[str, ...] = Field(
        (), max_length=16, description="The store's models that a request may ask by `name`, as in an A/B test."
    )
    queue_ms: PositiveFloat = Field(
        100, description="A request that would wait longer than this many milliseconds for its turn gets a 429."
    )
    request_seconds: PositiveFloat = Field(
        30, description="How long a caller may take to send a request, and again to read its answer."
    )
    connections: PositiveInt = Field(
        10_000,
        description="Open connections for each worker. Past this, the oldest unfinished or idle ones are closed.",
    )
    buffer_mb: PositiveInt = Field(
        256,
        description="MiB of requests and unsent answers that a worker holds, or twice `[limits] request_bytes` if that "
        "is more. Past this, the connections that hold most are closed.",
    )
    poll_seconds: PositiveFloat | None = Field(
        None, description="The pause between looks at the store. By default 0.25 for a folder, and 1 for S3."
    )
    tokens: tuple[SecretStr, ...] = Field(
        (),
        description="Bearer tokens, any of which opens the server and the learner's metrics. With none, all is open.",
    )

    @field_validator("models")
    @classmethod
    def _are_names(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        for name in names:
            if not MODEL_NAME.fullmatch(name):
                raise ValueError(f"{name!r} is no model's name. Give those that `onnstream models list` shows")
            if names.count(name) > 1:
                raise ValueError(f"{name!r} is there twice. Give each name once")
        return names

    @field_validator("tokens")
    @classmethod
    def _fit_a_header(cls, tokens: tuple[SecretStr, ...]) -> tuple[SecretStr, ...]:
        if not all(re.fullmatch("[!-~]+", token.get_secret_value()) for token in tokens):
            raise ValueError("a token must be one or more printable ASCII characters, with no spaces")
        return tokens
