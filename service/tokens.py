"""The bearer tokens of `[serve] tokens`, which guard a server and the learner's metrics alike."""

import hashlib
import hmac
from collections.abc import Sequence

from pydantic import SecretStr

NO_TOKEN = "send one of the server's tokens as `Authorization: Bearer TOKEN`"


class Tokens:
    def __init__(self, tokens: Sequence[SecretStr]) -> None:
        self._digests = [_digest(token.get_secret_value()) for token in tokens]

    @property
    def security(self) -> list[dict[str, list[str]]]:
        """What a guarded route asks for, in OpenAPI's terms."""
        return [{"bearer": []}] if self._digests else []

    def allow(self, authorization: str) -> bool:
        """Takes that header's value. With no tokens, all are allowed."""
        if not self._digests:
            return True
        scheme, _, token = authorization.partition(" ")
        given = _digest(token.strip())
        # Digests have one length and all are compared, so the time taken says nothing of any token.
        matches = sum(hmac.compare_digest(given, digest) for digest in self._digests)
        return scheme.lower() == "bearer" and matches > 0


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()
