from pathlib import Path

import pytest

from onnstream.model.errors import ConfigError
from onnstream.service.config import build_config, load_config

FEATURES = '[features]\nlabel = "click"\ncategorical = ["site"]\n'


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "conf").mkdir()

    def load(text, **environment):
        for name, value in environment.items():
            monkeypatch.setenv(f"ONNSTREAM_{name}", value)
        Path("conf/site.toml").write_bytes(text.encode())
        return load_config(Path("conf/site.toml"))

    return load


def test_features_alone_are_a_whole_configuration_even_from_notepad(load):
    config = load("\ufeff" + FEATURES.replace("\n", "\r\n"))
    assert (config.features.fields, config.serve.port, config.join) == (("site",), 8000, None)


def test_environment_overrides_keys_and_lists(load):
    config = load(
        FEATURES + '[kafka]\ntopic = "a"',
        KAFKA__TOPIC="123",
        KAFKA__BOOTSTRAP_SERVERS="[::1]:1,localhost:2",
        KAFKA__DEAD_LETTER_TOPIC="",
        MODEL__HIDDEN="[8, 4]",
        FEATURES__NUMERIC="price, age",
        FEATURES__EDGES='{"age": [18, 65]}',
        JOIN__WINDOW_SECONDS="5",
        DATA="unrelated",
        SERVE_PORT="tcp://set-by-kubernetes",
    )
    assert (config.kafka.topic, config.kafka.bootstrap_servers) == ("123", "[::1]:1,localhost:2")
    assert (config.model.hidden, config.join.window_seconds, config.kafka.dead_letter_topic) == ((8, 4), 5, None)
    assert (config.features.numeric, config.features.edges) == (("price", "age"), {"age": (18, 65)})


def test_paths_start_at_the_file_unless_the_environment_gives_them(load, tmp_path):
    config = load('[kafka]\nsecurity_protocol = "SSL"\nssl_cafile = "ca.pem"', KAFKA__SSL_CERTFILE="me.pem")
    assert config.store.url == str(tmp_path / "conf/snapshots")
    assert (config.kafka.ssl_cafile, config.kafka.ssl_certfile) == (tmp_path / "conf/ca.pem", tmp_path / "me.pem")
    assert load('[store]\nurl = "s3://bucket/a"', KAFKA__SSL_CERTFILE="").store.url == "s3://bucket/a"


def test_only_the_default_file_may_be_absent(load):
    config = load_config()
    with pytest.raises(ConfigError, match=r"onnstream\.toml does not exist.*onnstream init"):
        _ = config.features
    with pytest.raises(ConfigError, match=r"other\.toml: No such file"):
        load_config(Path("other.toml"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[features]\nlable = "click"', '[features] lable is not a known key. Did you mean "label"?'),
        ("[modle]", 'there is no section [modle]. Did you mean "model"?'),
        ("[model]\nbatch_size = 1", "[model] batch_size is in the wrong place. Move it under [learn]"),
        ('label = "click"', "label is in the wrong place. Move it under [features]"),
        ('[features]\ncategorical = ["a"]', "[features] label is required"),
        ('[features]\nlabel = "click"', "[features]: name at least one field"),
        (FEATURES + 'numeric = "price"', "[features] numeric should be a list"),
        ('[model]\npreset = "huge"', "[model] preset = \"huge\" should be 'stream'"),
        ("[model]\nhidden = [4, 0]", "[model] hidden = 0 should be greater than 0"),
        (FEATURES + 'numeric = ["a"]\n[limits]\nfields = 1', "[features] names 2 fields"),
        ('[files]\nencoding = "ansi-1"', '[files] encoding: "ansi-1" is not a known encoding'),
        ("store = 3", "[store] should be a section"),
        ("[features]\nlabel = click", "line 2"),
    ],
)
def test_fault_is_one_line_that_names_the_file_and_key(load, text, message):
    with pytest.raises(ConfigError) as caught:
        load(text)
    assert message in str(caught.value)
    assert str(caught.value).startswith("conf/site.toml")
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [("KAFKA__TOPC", "a", '"topic"'), ("KAFAK__TOPIC", "a", '"kafka"'), ("SERVE__PORT", "x", "integer")],
)
def test_fault_in_the_environment_names_the_variable(load, name, value, message):
    with pytest.raises(ConfigError, match=f"^ONNSTREAM_{name}: .*{message}"):
        load("", **{name: value})


@pytest.mark.parametrize(
    ("text", "environment"),
    [
        ('[kafka]\nsasl_pasword = "hunter2"', {}),
        ('[kafka]\nsasl_password = ["hunter2"]', {}),
        ('[kafka]\nsasl_password = "hunter2"\nsasl_password_file = "a"', {}),
        ("[kafka]\nsasl_password = hunter2", {}),
        ('[store]\nurl = "s3://key:hunter2@bucket"', {}),
        ("", {"SERVE__TOKENS": '["hunter2"'}),
    ],
)
def test_secrets_are_never_echoed(load, text, environment):
    with pytest.raises(ConfigError) as caught:
        load(text, **environment)
    assert "hunter2" not in str(caught.value)


def test_a_choice_may_be_written_in_any_letter_case():
    sections = {
        "model": {"preset": "SMALL", "operations": ["Inner"]},
        "guard": {"hold_on": ["RATE_SHIFT"]},
        "kafka": {"security_protocol": "ssl", "start": "Latest", "topic": "Latest"},
    }
    config = build_config(sections, Path("onnstream.toml"))
    assert (config.model.preset, config.model.embedding_dim, config.model.operations) == ("small", 4, ("inner",))
    assert config.guard.hold_on == ("rate_shift",)
    assert (config.kafka.security_protocol, config.kafka.start, config.kafka.topic) == ("SSL", "latest", "Latest")
