"""What to read from a file, and which of a table's columns hold it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

from onnstream.model.encoding.paths import argument_of, next_keys
from onnstream.model.encoding.settings import FeatureSettings
from onnstream.stream.files.names import MissingColumn, counts_impressions, find, plain


class Chosen(NamedTuple):
    """Each column goes by its configured name, where it has one."""

    places: dict[str, int]  # among the file's own columns
    constants: dict[str, str]  # from the names of its folders
    nested: dict[str, str]  # the columns that a path leads into, each with one such name


@dataclass(frozen=True)
class Selection:
    names: Sequence[str] = ()  # as configured: columns, paths and functions
    label: str | None = None
    weight: str | None = None
    impressions: str | None = None
    converted_at: str | None = None
    numbers: Collection[str] = ()
    categories: Collection[str] = ()
    lists: Collection[str] = ()
    kept: Sequence[str] = ()  # of the names, those that are read only to be written out again
    times: Collection[str] = ()  # but for those with a stated format
    defaults: Collection[str] = ()  # the names that a file may lack
    optional: Sequence[str] = ()  # read beside the names, with their members, where a file has them
    spelling: int = FeatureSettings.model_fields["spelling"].default
    with_others: bool = False
    with_contents: bool = False  # by which a file is known again
    partition: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def for_scoring(cls, features: FeatureSettings) -> Self:
        return cls._of(features, features.fields)

    @classmethod
    def for_learning(
        cls,
        features: FeatureSettings,
        others: Sequence[str] = (),
        *,
        labelled: bool = True,
        converted_at: str | None = None,
    ) -> Self:
        label = features.label if labelled else None
        roles = (label, features.weight, features.impressions, features.logged_ctr, features.time, converted_at)
        selection = cls._of(features, (*features.fields, *filter(None, roles), *others), converted_at)
        return replace(selection, label=label, weight=features.weight, impressions=features.impressions)

    @classmethod
    def _of(cls, features: FeatureSettings, names: Sequence[str], converted_at: str | None = None) -> Self:
        times = set(filter(None, (features.time, converted_at, *map(argument_of, names))))
        roles = (features.label, features.weight, features.impressions, features.logged_ctr)
        numbers = (*features.numeric, *features.scaled, *roles, *times)
        return cls(
            names=tuple(dict.fromkeys(names)),
            converted_at=converted_at,
            numbers=set(filter(None, numbers)),
            categories=features.categorical,
            lists=features.multi_valued,
            times=times - set(features.time_formats),
            defaults=set(features.defaults),
            spelling=features.spelling,
        )

    def keeping(self, names: Sequence[str]) -> Self:
        kept = [name for name in dict.fromkeys(names) if name not in self.names]
        return replace(self, names=(*self.names, *kept), kept=kept)

    @property
    def sources(self) -> set[str]:
        """Every column that one of the names could come from."""
        return {source for name in (*self.names, *self.optional) for source in _sources_of(name)}

    def may_lack(self, name: str) -> bool:
        return name in self.defaults or argument_of(name) in self.defaults or name in self.optional

    def is_met_by(self, header: Sequence[str]) -> bool:
        present = set(map(plain, (*header, *self.partition)))
        return all(self.may_lack(name) or present & set(map(plain, _sources_of(name))) for name in self.names)

    def choose(self, columns: Sequence[str], file: str, *, is_text: bool = False) -> Chosen:
        own = set(map(plain, columns))
        present = [*columns, *(name for name in self.partition if plain(name) not in own)]
        members = tuple(f"{name}." for name in self.optional)
        places = {name: place for place, name in enumerate(present) if name.startswith(members)}
        nested = {}
        for name in (*self.names, *self.optional):
            path = argument_of(name) or name
            if (place := find(name, present, file)) is not None:
                places[name] = place
            for source in _starts_of(path):
                if (place := find(source, present, file)) is not None:
                    places[source] = place
                    if source != path:
                        nested[source] = name
                    break
            # A default stands in for an empty label. With no such column, the name is simply wrong.
            if place is None and name not in places and (name == self.label or not self.may_lack(name)):
                raise MissingColumn(path, file, present, name, may_be_row=is_text)
        taken, may_be_totals = set(places.values()), self.label and not self.impressions
        others = {name: place for place, name in enumerate(present) if name and place not in taken}
        if not self.with_others:
            others = {name: place for name, place in others.items() if may_be_totals and counts_impressions(name)}
        places = others | places
        in_order = sorted(places.items(), key=lambda item: item[1])
        return Chosen(
            {name: place for name, place in in_order if place < len(columns)} or {"": 0},  # to count the rows by
            {name: self.partition[present[place]] for name, place in in_order if place >= len(columns)},
            nested,
        )


def _sources_of(name: str) -> list[str]:
    return [name, *_starts_of(argument_of(name) or name)]


def _starts_of(path: str) -> list[str]:
    """imp[0].id, imp[0] and imp: the longest first, since a flat key comes before a path."""
    return sorted((key for key, _ in next_keys(f".{path}")), key=len, reverse=True)
