"""Typed settings of the Kafka connection, of the join and of conversions."""

import re
from datetime import UTC, date, datetime
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, SecretStr, TypeAdapter, ValidationError, field_validator, model_validator

from onnstream.model.settings import ConversionModelSettings, Name
from onnstream.stream.credentials import TokenUrl
from onnstream.stream.formats.settings import FormatSettings, SchemaFileSettings
from onnstream.stream.settings import TrackingSettings

_ADDRESS = re.compile(r"(\[[0-9a-fA-F:.]+\]|[\w.-]+)(:(?P<port>\d{1,5}))?")


def _legal_topic(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9._-]{1,249}", name) or name in (".", ".."):
        raise ValueError("a topic's name is 1 to 249 letters, digits, dots, dashes and underscores")
    return name


def _legal_region(name: str) -> str:
    if not re.fullmatch(r"[a-z]+(-[a-z]+)+-\d+", name):
        raise ValueError('write the region as AWS does, such as "eu-west-1"')
    return name


TopicName = Annotated[str, AfterValidator(_legal_topic)]


class KafkaSettings(FormatSettings):
    bootstrap_servers: str = Field("127.0.0.1:9092", description="Brokers as `host:port`, separated by commas.")
    topic: TopicName = Field("events", description="The topic of labelled events, or of impressions with `[join]`.")
    dead_letter_topic: TopicName | None = Field(
        None, description="Where rejected messages are copied. Created if missing."
    )
    start: Literal["earliest", "latest"] | datetime = Field(
        "earliest",
        description="Where a learner with no saved offsets starts: `earliest`, `latest` or a time. "
        "Unless it is set, a model that was trained from files goes on from their last time.",
    )
    on_lost_offsets: Literal["stop", "continue"] = Field(
        "stop", description="When Kafka no longer holds the saved offsets: `stop`, or `continue` with what is left."
    )
    group_id: Name = Field("onnstream", description="The group under which offsets are committed, for lag tools only.")
    workers: int | None = Field(
        None,
        ge=0,
        le=256,
        description="Processes that fetch and encode; 0 does it in the learner. "
        "Unset: 0 below 8 CPUs, otherwise half of them, at most 8.",
    )
    security_protocol: Literal["PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"] = Field(
        "PLAINTEXT", description="`PLAINTEXT`, `SSL`, `SASL_PLAINTEXT` or `SASL_SSL`, as the broker's listener has it."
    )
    ssl_cafile: Path | None = Field(
        None, description="PEM file of the authority that signed the brokers' certificates. Unset: the system's."
    )
    ssl_certfile: Path | None = Field(None, description="PEM file of the client's certificate, for mutual TLS.")
    ssl_keyfile: Path | None = Field(None, description="PEM file of its private key, unless `ssl_certfile` holds it.")
    ssl_password: SecretStr | None = Field(None, description="The password of that key, if it is encrypted.")
    sasl_mechanism: Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER", "AWS_MSK_IAM"] = Field(
        "PLAIN", description="`PLAIN`, `SCRAM-SHA-256`, `SCRAM-SHA-512`, `OAUTHBEARER` or `AWS_MSK_IAM`."
    )
    sasl_username: Name | None = Field(None, description="The SASL user.")
    sasl_password: SecretStr | None = Field(
        None, description="The SASL password. Give it as `ONNSTREAM_KAFKA__SASL_PASSWORD`."
    )
    sasl_password_file: Path | None = Field(None, description="A file that holds the SASL password instead.")
    sasl_oauth_token_url: TokenUrl | None = Field(
        None, description="For `OAUTHBEARER`: the issuer's token endpoint, which takes client credentials."
    )
    sasl_oauth_client_id: Name | None = Field(None, description="The OAuth client's ID.")
    sasl_oauth_client_secret: SecretStr | None = Field(
        None, description="Its secret. Give it as `ONNSTREAM_KAFKA__SASL_OAUTH_CLIENT_SECRET`."
    )
    sasl_oauth_client_secret_file: Path | None = Field(None, description="A file that holds that secret instead.")
    sasl_oauth_scope: Name | None = Field(None, description="The scopes to ask for, separated by spaces.")
    sasl_oauth_audience: Name | None = Field(None, description="The audience to ask for, where the issuer wants one.")
    sasl_oauth_cafile: Path | None = Field(
        None, description="PEM file of the authority that signed the issuer's certificate. Unset: the system's."
    )
    sasl_oauth_token_file: Path | None = Field(
        None, description="A file that holds the token, in place of an issuer. It is read for each login."
    )
    sasl_oauth_extensions: dict[str, str] = Field(
        {}, description="SASL extensions, such as Confluent Cloud's `logicalCluster` and `identityPoolId`."
    )
    sasl_aws_region: Annotated[str, AfterValidator(_legal_region)] | None = Field(
        None, description="For `AWS_MSK_IAM`: the cluster's region. Unset: that in the broker's name, or `AWS_REGION`."
    )

    @property
    def states_start(self) -> bool:
        return "start" in self.model_fields_set

    @property
    def uses_tls(self) -> bool:
        return self.security_protocol.endswith("SSL")

    @property
    def uses_sasl(self) -> bool:
        return self.security_protocol.startswith("SASL")

    @field_validator("bootstrap_servers")
    @classmethod
    def _check_addresses(cls, given: str) -> str:
        addresses = [address.strip() for address in given.split(",")]
        for address in addresses:
            match = _ADDRESS.fullmatch(address)
            if not match or not 0 < int(match["port"] or 9092) < 1 << 16:
                raise ValueError('write each broker as host:port, such as "kafka-1:9092,kafka-2:9092"')
        return ",".join(addresses)

    @field_validator("start", mode="before")
    @classmethod
    def _read_start(cls, given: Any) -> Any:
        if given in ("earliest", "latest"):
            return given
        try:
            moment = TypeAdapter(datetime).validate_python(given.isoformat() if isinstance(given, date) else given)
        except ValidationError:
            raise ValueError('use "earliest", "latest" or a time such as "2025-03-01T00:00:00Z"') from None
        return moment if moment.tzinfo else moment.replace(tzinfo=UTC)

    @field_validator("sasl_oauth_extensions")
    @classmethod
    def _check_extensions(cls, given: dict[str, str]) -> dict[str, str]:
        for name, value in given.items():
            if name == "auth" or not (re.fullmatch("[A-Za-z]+", name) and re.fullmatch("[ -~]+", value)):
                raise ValueError('a name has only letters and is not "auth", and a value is printable ASCII')
        return given

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.dead_letter_topic == self.topic:
            raise ValueError("dead_letter_topic must differ from topic, or rejected messages would be read again")
        if not self.uses_tls and (self.ssl_cafile or self.ssl_certfile):
            raise ValueError('ssl_cafile and ssl_certfile need security_protocol = "SSL" or "SASL_SSL"')
        if self.ssl_keyfile and not self.ssl_certfile:
            raise ValueError("ssl_keyfile needs ssl_certfile")
        if not self.uses_sasl and self.sasl_username:
            raise ValueError('sasl_username needs security_protocol = "SASL_SSL" or "SASL_PLAINTEXT"')
        if self.sasl_password and self.sasl_password_file:
            raise ValueError("give sasl_password or sasl_password_file, not both")
        return self

    @model_validator(mode="after")
    def _check_mechanism(self) -> Self:
        mechanism, given = self.sasl_mechanism, [key for key, value in self if key.startswith("sasl_") and value]
        for prefix, owner in (("sasl_oauth_", "OAUTHBEARER"), ("sasl_aws_", "AWS_MSK_IAM")):
            if mechanism != owner and (strays := [key for key in given if key.startswith(prefix)]):
                raise ValueError(f'{strays[0]} needs sasl_mechanism = "{owner}"')
        if mechanism not in ("OAUTHBEARER", "AWS_MSK_IAM"):
            return self
        if not self.uses_sasl or (mechanism == "AWS_MSK_IAM" and not self.uses_tls):
            raise ValueError(f'sasl_mechanism = "{mechanism}" needs security_protocol = "SASL_SSL"')
        if strays := [key for key in given if key.startswith(("sasl_username", "sasl_password"))]:
            raise ValueError(f'sasl_mechanism = "{mechanism}" takes no {strays[0]}. Leave it out')
        if mechanism == "OAUTHBEARER":
            self._check_token_source([key for key in given if key.startswith("sasl_oauth_")])
        return self

    def _check_token_source(self, given: list[str]) -> None:
        if self.sasl_oauth_token_file:
            if strays := [key for key in given if not key.endswith(("token_file", "extensions"))]:
                raise ValueError(f"give sasl_oauth_token_file or {strays[0]}, not both")
        elif not (self.sasl_oauth_token_url and self.sasl_oauth_client_id):
            raise ValueError(
                "OAUTHBEARER needs sasl_oauth_token_url and sasl_oauth_client_id, or sasl_oauth_token_file"
            )
        elif self.sasl_oauth_client_secret and self.sasl_oauth_client_secret_file:
            raise ValueError("give sasl_oauth_client_secret or sasl_oauth_client_secret_file, not both")
        elif self.sasl_oauth_cafile and not self.sasl_oauth_token_url.lower().startswith("https:"):
            raise ValueError("sasl_oauth_cafile needs an https:// sasl_oauth_token_url")


class _SecondTopicSettings(SchemaFileSettings):
    def format_beside(self, kafka: FormatSettings) -> FormatSettings:
        """Its messages are written as the events are, unless they have a schema file of their own."""
        if self.schema_file:
            return FormatSettings(schema_file=self.schema_file, schema_message=self.schema_message)
        return kafka


class JoinSettings(_SecondTopicSettings):
    clicks_topic: TopicName = Field("clicks", description="The topic of clicks.")
    id: Name = Field("impression_id", description="The field that names the impression, in both topics.")
    window_seconds: float = Field(600, gt=0, description="How long after an impression a click still counts.")
    silence_seconds: float = Field(
        600,
        gt=0,
        description="How long the click topic, or a partition of it, may be silent before the learner says so. "
        "The join waits for it either way.",
    )


class ConversionSettings(_SecondTopicSettings, TrackingSettings, ConversionModelSettings):
    topic: TopicName = Field(
        "conversions", description="The topic of conversions. Each names its click's event by `id`."
    )
    id: Name | None = Field(
        None, description="The field that names the event, in both topics. Unset: that of `[join]`, or `impression_id`."
    )
    time: Name | None = Field(
        None, description="The time in a conversion's message. Unset: as in `[features]`, or else the Kafka timestamp."
    )
    column: Name | None = Field(None, description="In files: the time of the row's conversion, or empty.")

    def id_beside(self, join: JoinSettings | None) -> str:
        return self.id or (join or JoinSettings()).id
