"""Typed settings of where the messages' schemas come from."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import unquote

from pydantic import AfterValidator, Field, SecretStr, field_validator, model_validator

from onnstream.model.settings import Name, Settings
from onnstream.stream.credentials import OAuthClient, TokenUrl, is_http_url

_GLUE = re.compile(r"glue://([a-z]+(?:-[a-z]+)+-\d+)/?")
_OAUTH = "schema_registry_oauth"
_SECRETS = ("registry_password", "password_file", "token", "token_file", "client_secret", "client_secret_file")


def _header_value(text: str) -> str:
    if not re.fullmatch(r"[!-~]+", text):
        raise ValueError('write it as one word of ASCII, such as "lsrc-abc123" or "pool-abcd"')
    return text


_HeaderValue = Annotated[str, AfterValidator(_header_value)]


class SchemaFileSettings(Settings):
    schema_file: Path | None = Field(
        None,
        description="The schema of messages with no registry's framing: `.avsc`, `.proto` or a descriptor set.",
    )
    schema_message: Name | None = Field(
        None, description="Which Protobuf message of `schema_file` the topic holds. Unset: the file's first."
    )

    @model_validator(mode="after")
    def _check_message(self) -> Self:
        if self.schema_message and not self.schema_file:
            raise ValueError("schema_message needs schema_file")
        return self


class FormatSettings(SchemaFileSettings):
    protobuf_numbers: bool | None = Field(
        None,
        description="Whether Protobuf's enums and booleans are read as numbers. "
        "Unset: only OpenRTB's, whose JSON writes them so. `false` reads OpenRTB like any other Protobuf.",
    )
    schema_registry: str | None = Field(
        None,
        description="The schema registry's URL, several separated by commas, or `glue://REGION` for AWS Glue's. "
        "Messages that name their schema need it.",
    )
    on_missing_schema: Literal["wait", "reject"] = Field(
        "wait", description="When the registry gives no usable schema for a stream of messages: `wait`, or `reject`."
    )
    schema_registry_username: Name | None = Field(None, description="The registry's user or API key.")
    schema_registry_password: SecretStr | None = Field(
        None, description="Its password or API secret. Give it as `ONNSTREAM_KAFKA__SCHEMA_REGISTRY_PASSWORD`."
    )
    schema_registry_password_file: Path | None = Field(None, description="A file that holds that password instead.")
    schema_registry_token: SecretStr | None = Field(None, description="A bearer token, in place of user and password.")
    schema_registry_token_file: Path | None = Field(
        None, description="A file that holds that token instead. It is read for each request, so it may be renewed."
    )
    schema_registry_oauth_token_url: TokenUrl | None = Field(
        None, description="The token endpoint of an OAuth issuer, from which the learner gets its own tokens."
    )
    schema_registry_oauth_client_id: Name | None = Field(None, description="The OAuth client's ID.")
    schema_registry_oauth_client_secret: SecretStr | None = Field(
        None, description="Its secret. Give it as `ONNSTREAM_KAFKA__SCHEMA_REGISTRY_OAUTH_CLIENT_SECRET`."
    )
    schema_registry_oauth_client_secret_file: Path | None = Field(
        None, description="A file that holds that secret instead."
    )
    schema_registry_oauth_scope: Name | None = Field(None, description="The scopes to ask for, separated by spaces.")
    schema_registry_oauth_audience: Name | None = Field(
        None, description="The audience to ask for, where the issuer wants one."
    )
    schema_registry_oauth_cafile: Path | None = Field(
        None, description="PEM file of the authority that signed the issuer's certificate. Unset: the system's."
    )
    schema_registry_logical_cluster: _HeaderValue | None = Field(
        None, description="With a token on Confluent Cloud: the registry's ID, such as `lsrc-abc123`."
    )
    schema_registry_identity_pool: _HeaderValue | None = Field(
        None, description="With a token on Confluent Cloud: the identity pool's ID, such as `pool-abcd`."
    )
    schema_registry_cafile: Path | None = Field(
        None, description="PEM file of the authority that signed the registry's certificate. Unset: the system's."
    )
    schema_registry_certfile: Path | None = Field(
        None, description="PEM file of the client's certificate, for mutual TLS with the registry."
    )
    schema_registry_keyfile: Path | None = Field(
        None, description="PEM file of its private key, unless `schema_registry_certfile` holds it."
    )
    schema_registry_key_password: SecretStr | None = Field(
        None, description="The password of that key, if it is encrypted."
    )

    @property
    def glue_region(self) -> str | None:
        return found[1] if (found := _GLUE.fullmatch(self.schema_registry or "")) else None

    def registry_oauth_client(self) -> OAuthClient | None:
        if not (self.schema_registry_oauth_token_url and self.schema_registry_oauth_client_id):
            return None
        return OAuthClient.of(self, _OAUTH)

    @model_validator(mode="before")
    @classmethod
    def _take_credentials_out_of_urls(cls, given: Any) -> Any:
        """Other clients take https://user:password@host. The URL is shown in logs, so it must not keep them."""
        if not (isinstance(given, dict) and isinstance(given.get("schema_registry"), str)):
            return given
        urls, found = [], {}
        for url in re.split(r",\s*(?=https?://)", given["schema_registry"]):
            scheme, separator, rest = url.strip().partition("://")
            credentials, _, address = rest.rpartition("@")
            urls.append(scheme + separator + address)
            user, _, password = credentials.partition(":")
            if user:
                found["schema_registry_username"] = unquote(user)
            if password:
                found["schema_registry_password"] = unquote(password)
        return found | given | {"schema_registry": ",".join(urls)}

    @field_validator("schema_registry")
    @classmethod
    def _check_urls(cls, given: str | None) -> str | None:
        if given is None or _GLUE.fullmatch(given):
            return given
        for url in given.split(","):
            if not is_http_url(url) or "@" in url or "?" in url:
                raise ValueError('write each registry as a URL, such as "https://registry:8081" or "glue://eu-west-1"')
        return ",".join(url.rstrip("/") for url in given.split(","))

    @model_validator(mode="after")
    def _check_registry(self) -> Self:
        given = [key for key, value in self if key.startswith("schema_registry_") and value]
        if given and not self.schema_registry:
            raise ValueError(f"{given[0]} needs schema_registry")
        if self.schema_registry and self.schema_file:
            raise ValueError("give schema_registry for framed messages or schema_file for bare ones, not both")
        if given and self.glue_region:
            raise ValueError(f"leave out {given[0]}: AWS Glue takes AWS's own credentials and settings")
        if any(key.startswith(_OAUTH) for key in given) and not self.registry_oauth_client():
            raise ValueError(f"OAuth needs both {_OAUTH}_token_url and {_OAUTH}_client_id")
        secrets = [key for key in given if key.endswith(_SECRETS)]
        if self.registry_oauth_client() and (other := [key for key in secrets if not key.startswith(_OAUTH)]):
            raise ValueError(f"give {other[0]} or {_OAUTH}_token_url, not both")
        if len(secrets) > 1:
            raise ValueError(f"give {secrets[0]} or {secrets[1]}, not both")
        if any("password" in key for key in secrets) != bool(self.schema_registry_username):
            raise ValueError("schema_registry_username goes with a password, and a token goes alone")
        if self.schema_registry_keyfile and not self.schema_registry_certfile:
            raise ValueError("schema_registry_keyfile needs schema_registry_certfile")
        if (self.schema_registry_cafile or self.schema_registry_certfile) and "http://" in str(self.schema_registry):
            raise ValueError("schema_registry_cafile and schema_registry_certfile need an https:// schema_registry")
        return self
