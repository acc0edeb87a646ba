"""A configuration as people type it gives the same Config, or an error that names the cause."""

import json
import random
import re

import pytest

from onnstream.model.errors import ConfigError
from onnstream.service.config import load_config

SECTIONS = {
    "features": {
        "label": "click",
        "categorical": ["site_id", "user.device", "hour(ts)"],
        "numeric": ["price", "age"],
        "time": "ts",
        "timezone": "Europe/Berlin",
    },
    "model": {"preset": "small", "hidden": [128, 64], "dropout": 0.1, "linear_term": False},
    "table": {"memory_mb": 4000},
    "kafka": {
        "bootstrap_servers": "127.0.0.1:9092",
        "topic": "bids",
        "start": "2025-03-08T00:00:00Z",
        "schema_file": "schemas/bid.avsc",
    },
    "join": {"id": "imp_id", "window_seconds": 1200},
    "guard": {"breaker": False, "hold_on": ["rate_shift", "rejected"]},
    "monitor": {"recent_events": 50000, "fields": ["site_id", "ad"]},
    "store": {"url": "models/trained"},
    "serve": {"host": "localhost", "port": 8080},
}
PLACES = [(section, key) for section, keys in SECTIONS.items() for key in keys]
CHOICES, PATHS = {"preset", "hold_on"}, {"url", "schema_file"}


def spellings(key, value):
    """Other lines for one key, each with words of which an error must hold one. None says that it must be read."""
    written = json.dumps(value)
    yield f"  {key}={written}  # a note", None
    for typed in {key.upper(), key.title(), key.replace("_", "-"), key.replace("_", "."), f'" {key}"'} - {key}:
        yield f"{typed} = {written}", f'Did you mean "{key}"'
    yield f"{key}: {written}", "no colon"
    yield f"{key}\u00a0= {written}", "no-break"
    yield f"{key} = {written}\n{key} = {written}", "twice"
    yield f"; a note\n{key} = {written}", "comment"
    for typed, cause in values(key, value, written):
        yield f"{key} = {typed}", cause


def values(key, value, written):
    if '"' in written:
        yield written.replace('"', "'"), None
        yield re.sub('"(.*?)"', "\u201c\\1\u201d", written), "curly"
        yield re.sub('"(.*?)"', "\"'\\1'\"", written), "quotes"
        yield re.sub('"(.*?)"', '" \\1"', written), "space"
        yield re.sub('"(.*?)"', '"\\1\u00a0"', written), "space"
    if key in CHOICES:
        yield written.upper(), None
    if isinstance(value, bool):
        yield from ((typed, None) for typed in ('"false"', '"No"', "0"))
        yield "False", "lower case"
    elif isinstance(value, int | float):
        yield from ((f'"{value}"', None), (f'" {value} "', None), ("true", "should be a number"))
        yield f"{value}s", "unit"
        for typed in (f"{value:,}", f"{value:,}".replace(",", "."), written.replace(".", ",")):
            yield from ((typed, "number as|could be"), (f'"{typed}"', "valid (integer|number)|could be"))
    elif isinstance(value, list):
        joined = ", ".join(map(str, value))
        yield from ((f'"{joined}"', "square brackets"), (written[1:-1], "square brackets"))
        yield f'["{joined}"]', "several names|should be"
        yield written.replace('", "', "\u201d, \u201c"), "quotes"
        yield written.replace("hour(", "Hour ("), re.escape('"hour(ts)"')
    if key in ("categorical", "numeric"):
        for again in (value[0], value[0].upper(), "Click"):
            yield json.dumps([*value, again]), "2 times|letter case"
    if key in PATHS:
        for start in ("", "C:\\", "\\\\server\\"):
            windows = start + value.replace("/", "\\")
            yield from ((f"'{windows}'", "Windows path"), (f'"{windows}"', "backslash"))
        yield from ((f'"C:/{value}"', "Windows path"), (f'"s3:/{value}"', "s3://bucket"), ('""', "empty"))
        yield from ((f'"{variable}/{value}"', "variable") for variable in ("$HOME", "${DATA}", "%APPDATA%"))
    if key == "start":
        yield from ((typed, None) for typed in (value, "2025-03-08", '"2025-03-08 01:00+01:00"', "1741392000"))
        yield from ((typed, "1970") for typed in ("20250308", '"20250308"', '"2025030800"'))


VARIANTS = [
    (place, *each) for place in PLACES for each in sorted(spellings(place[1], SECTIONS[place[0]][place[1]]), key=str)
]


@pytest.fixture
def load(tmp_path):
    def load(lines, line_end="\n"):
        text = [
            f"[{name}]\n"
            + "\n".join(lines.get((name, key), f"{key} = {json.dumps(value)}") for key, value in keys.items())
            for name, keys in SECTIONS.items()
        ]
        (path := tmp_path / "site.toml").write_text("\n".join([*text, ""]), encoding="utf-8", newline=line_end)
        return load_config(path)

    return load


def outcome(load, lines, *arguments):
    try:
        return load(lines, *arguments)
    except ConfigError as error:
        return str(error)


def is_right(found, expected, causes):
    if not isinstance(found, str):
        return found == expected
    return "\n" not in found and any(re.search(cause, found) for cause in filter(None, causes))


def test_each_way_to_type_a_key(load):
    expected = load({})
    found = [(line, outcome(load, {place: line}), cause) for place, line, cause in VARIANTS]
    assert [(line, str(each)[:200]) for line, each, cause in found if not is_right(each, expected, [cause])] == []


def test_several_at_once(load):
    expected, draw = load({}), random.Random(0)
    accepted = [variant for variant in VARIANTS if variant[2] is None]
    for _ in range(200):
        chosen = {place: (line, cause) for place, line, cause in draw.sample(accepted, 8) + draw.sample(VARIANTS, 2)}
        lines = {place: line for place, (line, _) in chosen.items()}
        found = outcome(load, lines, draw.choice(["\n", "\r\n"]))
        assert is_right(found, expected, [cause for _, cause in chosen.values()]), (lines, found)


@pytest.mark.parametrize(
    ("lines", "advice"),
    [
        ("port = 8080\nbatch_size = 64", "under [learn]"),
        ("port = 8080\nBatch-Size = 64", "under [learn], as batch_size"),
        ('port = 8080\n[features.edges]\nage = [18]\nweight = "w"', "under [features]"),
        ("port = 8080\n[Learn]", 'Did you mean "learn"'),
        ("port = 8080\n[table]", "twice"),
        ("port = 8080\n```", "code fence"),
        ('tokens = ["${TOKEN}"]', "variable"),
    ],
)
def test_lines_added_at_the_end(load, lines, advice):
    assert advice in outcome(load, {("serve", "port"): lines})


@pytest.mark.parametrize(
    ("variable", "text", "cause"),
    [
        ("ONNSTREAM_STORE__URL", "{folder}/models/trained\n", None),
        ("ONNSTREAM_STORE__URL", '"{folder}/models/trained"', "quotes"),
        ("ONNSTREAM_FEATURES__NUMERIC", '"price","age"', "quotes"),
        ("ONNSTREAM_FEATURES__NUMERIC", "price;age", "several names"),
        ("ONNSTREAM_TABLE__MEMORY_MB", "4.000", "could be"),
        ("onnstream_serve__port", "8080", None),
        ("ONNSTREAM_SERVE_PORT", "8080", "ONNSTREAM_SERVE__PORT"),
    ],
)
def test_each_way_to_set_a_variable(load, tmp_path, monkeypatch, variable, text, cause):
    expected = load({})
    monkeypatch.setenv(variable, text.format(folder=tmp_path))
    found = outcome(load, {("serve", "port"): ""} if "port" in variable.lower() else {})
    assert is_right(found, expected, [cause]), found
    assert not cause or found.startswith(variable)


def test_what_only_looks_like_a_slip_is_kept(load):
    lines = {
        ("features", "numeric"): 'numeric = ["Price, USD"]\nedges = { "Price, USD" = [1.250, 2.500] }',
        ("features", "timezone"): 'defaults = { site_id = "${SITE}", "Price, USD" = 1.500 }',
        ("serve", "port"): "tokens = [\"'a${b}'\"]",
    }
    config = load(lines)
    assert config.features.edges == {"Price, USD": (1.25, 2.5)}
    assert [(value, type(value)) for value in config.features.defaults.values()] == [("${SITE}", str), (1.5, float)]
    assert config.serve.tokens[0].get_secret_value() == "'a${b}'"
