"""What a registry's client has to do, and the ways in which it may come back with nothing."""

from collections.abc import Callable, Iterable, Iterator
from typing import Protocol, TypeVar

from onnstream.model.errors import Failure
from onnstream.stream.formats.frames import SchemaId
from onnstream.stream.formats.schema import Schema

_MOST_REFERENCES = 500


class RegistryDown(Failure):
    """Trying again may help. Until then, nothing is known about the messages that need the registry."""


class NotRegistered(Exception):
    """The registry answered that it has no such schema, or none that this user may read."""


class Registry(Protocol):
    def schemas(self, schema_id: SchemaId) -> Iterator[Schema]:
        """Each form in which it has the schema, the best first.

        Raises NotRegistered, RegistryDown, or another Failure where waiting won't help.
        """

    def reach(self) -> str:
        """A line for `check`. Raises Failure with what to mend."""


class Named(Protocol):
    @property
    def name(self) -> str: ...


Reference = TypeVar("Reference", bound=Named)


def referred_texts(
    references: Iterable[Reference], fetch: Callable[[Reference], tuple[str, Iterable[Reference]]]
) -> dict[str, str]:
    """As a Schema holds them. `fetch` gives one's text and its own references, and its str() says which it is."""
    texts: dict[str, str] = {}
    seen: set[str] = set()

    def add(reference: Reference) -> None:
        if reference.name in seen:
            return
        seen.add(reference.name)
        if len(seen) > _MOST_REFERENCES:
            raise NotRegistered(f"it has more than {_MOST_REFERENCES} references")
        try:
            text, inner = fetch(reference)
        except NotRegistered:
            raise NotRegistered(f"the registry lacks {reference}, which it refers to") from None
        for each in inner:
            add(each)
        texts[reference.name] = text

    for reference in references:
        add(reference)
    return texts


def registry_down(url: str, cause: object) -> RegistryDown:
    return RegistryDown(
        f"Cannot reach the schema registry at {url} ({cause}). Check that it is running, and [kafka] schema_registry"
    )
