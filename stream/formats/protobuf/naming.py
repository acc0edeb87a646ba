"""Where the JSON of a message has each of its fields, and how it spells an enum.

OpenRTB's JSON is older than its Protobuf, and differs from what that would print: enums and booleans are numbers, and
extensions lie under `ext`. So its messages have rules of their own.
"""

import re
from collections.abc import Iterable

from google.protobuf.descriptor import Descriptor, EnumValueDescriptor, FieldDescriptor, FileDescriptor

Keys = tuple[str, ...]

_REQUEST, _EXT = "BidRequest", "ext"
_GENDERS = {"MALE": "M", "FEMALE": "F", "OTHER": "O"}
_CATEGORY = re.compile(r"IAB\d+(_\d+)?")
_OF_AN_OLDER_VERSION = re.compile(r"(\w+)_2\d")  # context_22 is what OpenRTB 2.2 calls context
_NAMED_AS_A_BUNDLE = re.compile(r"(?i:(^|_)ext(ensions?)?$)|Ext(ensions?)?$")


def openrtb_messages(files: Iterable[FileDescriptor]) -> frozenset[str]:
    """The full names of a bid request and of all that it can hold. Exchanges give their copies any package."""
    found = [
        request
        for file in files
        if (request := file.message_types_by_name.get(_REQUEST))
        and (imp := request.fields_by_name.get("imp"))
        and imp.is_repeated
        and imp.message_type
    ]
    for message in found:  # which grows meanwhile
        held = {field.message_type for field in (*message.fields, *_extensions_of(message))}
        found += [each for each in held if each and each not in found and not _is_standard(each)]
    return frozenset(message.full_name for message in found)


def is_text_in_openrtb(field: FieldDescriptor) -> bool:
    """Older copies of the schema have enums for IAB's categories and for a gender."""
    names = [value.name for value in field.enum_type.values] if field.enum_type else []
    return any(map(_CATEGORY.fullmatch, names)) or (field.name == "gender" and "FEMALE" in names)


class Naming:
    def __init__(self, openrtb: frozenset[str], configured: Iterable[str]) -> None:
        self._openrtb = openrtb
        steps = re.findall(r"(\bext\.)?(\w+)", " ".join(configured))
        self._beside_ext = {key for ext, key in steps if not ext} - {key for ext, key in steps if ext}
        self._keys: dict[Descriptor, dict[FieldDescriptor, Keys]] = {}

    def keys_in(self, message: Descriptor) -> dict[FieldDescriptor, Keys]:
        """The keys that lead to each field, extensions included. One with no keys is not read.

        Where several lead to one object, it holds the fields of them all.
        """
        if message not in self._keys:
            is_openrtb = message.full_name in self._openrtb
            self._keys[message] = _openrtb_keys(message, self._beside_ext) if is_openrtb else _plain_keys(message)
        return self._keys[message]

    def symbol(self, field: FieldDescriptor, value: EnumValueDescriptor) -> str:
        if field.containing_type.full_name not in self._openrtb:
            return value.name
        return _GENDERS.get(value.name) or value.name.replace("_", "-")


def _plain_keys(message: Descriptor) -> dict[FieldDescriptor, Keys]:
    """An extension goes by its own name, or by its full name where that is taken."""
    keys: dict[FieldDescriptor, Keys] = {field: (field.name,) for field in message.fields}
    for extension in _extensions_of(message):
        keys[extension] = (extension.full_name if (extension.name,) in keys.values() else extension.name,)
    return keys


def _openrtb_keys(message: Descriptor, beside_ext: set[str]) -> dict[FieldDescriptor, Keys]:
    # IAB's own schema has a message for each `ext`, and extends that.
    has_own_ext = _EXT in message.fields_by_name or _NAMED_AS_A_BUNDLE.search(message.name)
    keys = _plain_keys(message)
    if not has_own_ext:
        for extension, moved in _keys_under_ext(message).items():
            # A bidder adds its label and its creative to a request as extensions, and in JSON as keys of its own.
            if not (message.name == _REQUEST and len(moved) > 1 and extension.name in beside_ext):
                keys[extension] = moved
    for field in message.fields:
        if (older := _OF_AN_OLDER_VERSION.fullmatch(field.name)) and older[1] in message.fields_by_name:
            keys[field] = (older[1],)
        elif field.name == "request_native":
            keys[field] = ()  # the JSON has it as one text, into which no path leads
    return keys


def _keys_under_ext(message: Descriptor) -> dict[FieldDescriptor, Keys]:
    extensions = _extensions_of(message)
    if [extension.name for extension in extensions] == [_EXT]:
        return {extensions[0]: (_EXT,)}
    keys: dict[FieldDescriptor, Keys] = {}
    taken: set[str] = set()
    for extension in extensions:
        names = _bundled_names(extension)
        if names and taken.isdisjoint(names):
            keys[extension] = (_EXT,)
            taken |= names
        else:
            keys[extension] = (_EXT, extension.full_name if extension.name in taken else extension.name)
            taken.add(extension.name)
    return keys


def _bundled_names(extension: FieldDescriptor) -> set[str]:
    """The keys of `ext` that it holds, if it is an exchange's bundle of them, as Google's `ImpExt imp` is."""
    bundle = extension.message_type
    if not bundle or extension.is_repeated or _is_standard(bundle):
        return set()
    is_named_after_holder = extension.name.replace("_", "") == extension.containing_type.name.lower()
    if is_named_after_holder or _NAMED_AS_A_BUNDLE.search(bundle.name) or _NAMED_AS_A_BUNDLE.search(extension.name):
        return {keys[0] for keys in _plain_keys(bundle).values()}
    return set()


def _extensions_of(message: Descriptor) -> list[FieldDescriptor]:
    return sorted(message.file.pool.FindAllExtensions(message), key=lambda field: field.number)


def _is_standard(message: Descriptor) -> bool:
    return message.full_name.startswith(("google.protobuf.", "google.type.", "confluent."))
