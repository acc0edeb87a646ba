"""A snapshot's data files, in forms that can be sent to the process of another rank."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from onnstream.model.state import Arrays
from onnstream.stream.store.manifest import Manifest, StoredFile
from onnstream.stream.store.store import Store


class StoredParts(Mapping[str, Arrays]):
    """Each is verified and mapped when it is first asked for, so that a rank opens only those that it needs."""

    def __init__(self, url: str, manifest: Manifest) -> None:
        self._url, self._manifest = url, manifest
        self._opened: dict[str, Arrays] = {}

    def __getitem__(self, part: str) -> Arrays:
        if part not in self._opened:
            self._opened[part] = Store(self._url).map_part(self._manifest, part)
        return self._opened[part]

    def __contains__(self, part: object) -> bool:
        return part in self._manifest.files

    def __iter__(self) -> Iterator[str]:
        return iter(self._manifest.files)

    def __len__(self) -> int:
        return len(self._manifest.files)

    def __reduce__(self) -> tuple[type, tuple[str, Manifest]]:
        return StoredParts, (self._url, self._manifest)


@dataclass(frozen=True)
class FolderShelf:
    url: str
    folder: str

    def __call__(self, part: str, arrays: Arrays) -> StoredFile:
        return Store(self.url).write_part(self.folder, part, arrays)
