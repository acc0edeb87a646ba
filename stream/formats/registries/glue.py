"""AWS Glue's schema registry. Credentials and any other endpoint come from AWS's usual places."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

import botocore.session
from botocore import exceptions
from botocore.config import Config

from onnstream.model.errors import Failure
from onnstream.stream.formats.frames import IdKind, SchemaId
from onnstream.stream.formats.registries.interface import NotRegistered, registry_down
from onnstream.stream.formats.schema import Schema
from onnstream.stream.formats.settings import FormatSettings

_ANSWER_SECONDS = 5
_NOT_FOUND = ("EntityNotFoundException", "InvalidInputException")
_BAD_LOGIN = ("UnrecognizedClientException", "InvalidSignatureException", "InvalidClientTokenId")


class GlueRegistry:
    def __init__(self, settings: FormatSettings) -> None:
        self._name, self._region = str(settings.schema_registry), settings.glue_region

    def schemas(self, schema_id: SchemaId) -> Iterator[Schema]:
        if schema_id.kind is not IdKind.GLUE:
            raise NotRegistered("it is not AWS Glue's, and needs its own registry's URL as [kafka] schema_registry")
        try:
            answer = self._client.get_schema_version(SchemaVersionId=schema_id.text)
        except exceptions.ClientError as error:
            raise self._refusal(error.response.get("Error", {}).get("Code", "")) from None
        except (exceptions.NoCredentialsError, exceptions.PartialCredentialsError, exceptions.ProfileNotFound) as error:
            raise Failure(
                f"{self._name} needs AWS credentials ({error}). Give the learner a role, or AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY"
            ) from None
        except exceptions.BotoCoreError as error:
            raise registry_down(self._name, type(error).__name__) from None
        if not {"DataFormat", "SchemaDefinition"} <= answer.keys():
            raise registry_down(self._name, "its answer is not a schema")
        yield Schema(answer["DataFormat"], answer["SchemaDefinition"], {})

    def reach(self) -> str:
        with suppress(NotRegistered):
            next(self.schemas(SchemaId(IdKind.GLUE, 0)))  # needs no right that the learner doesn't
        return f"{self._name} answers"

    @cached_property
    def _client(self) -> Any:
        waits = {"connect_timeout": _ANSWER_SECONDS, "read_timeout": _ANSWER_SECONDS}
        config = Config(**waits, retries={"total_max_attempts": 1})  # the learner tries again itself
        return botocore.session.Session().create_client("glue", self._region, config=config)

    def _refusal(self, code: str) -> Exception:
        if code in _NOT_FOUND:
            return NotRegistered("the registry has no such schema")
        if code == "AccessDeniedException":  # one stray message can name another team's schema
            return NotRegistered("IAM does not allow glue:GetSchemaVersion for it")
        if code in _BAD_LOGIN:
            return Failure(f"{self._name} refused our AWS credentials ({code}). Check the role or the access key")
        return registry_down(self._name, code[:100])
