import base64
import shutil
import socket
import ssl

import pytest
from pydantic import ValidationError

from onnstream.model.errors import ConfigError, Failure
from onnstream.service.config import build_config
from onnstream.stream.formats.registry import NotRegistered, RegistryClient, RegistryDown, reach_registry
from onnstream.stream.formats.settings import FormatSettings
from tests.support.processes import free_port
from tests.support.registries import StandInRegistry
from tests.support.requirements import require
from tests.support.security import make_certificate

SECRET = "s3cret/+@:ä"


@pytest.fixture
def registry():
    with StandInRegistry() as stand_in:
        stand_in.register('"int"')
        yield stand_in


def ask(url, schema_id=1, **keys):
    settings = FormatSettings(schema_registry=url, **{f"schema_registry_{key}": value for key, value in keys.items()})
    return RegistryClient(settings).schema(schema_id).text


def assert_fatal(clue, url, **keys):
    with pytest.raises(Failure, match=clue) as caught:
        ask(url, **keys)
    assert not isinstance(caught.value, RegistryDown)
    assert "s3cret" not in str(caught.value)


def test_password_comes_from_a_key_a_file_or_the_url(registry, tmp_path):
    registry.authorization = "Basic " + base64.b64encode(f"ann:{SECRET}".encode()).decode()
    (tmp_path / "password").write_text(SECRET + "\r\n", "utf-8-sig")
    assert ask(registry.url, username="ann", password=SECRET) == '"int"'
    assert ask(registry.url + "/", username="ann", password_file=tmp_path / "password") == '"int"'
    for written in (SECRET, "s3cret%2F%2B%40%3A%C3%A4"):
        assert ask(registry.url.replace("//", f"//ann:{written}@")) == '"int"'


def test_refused_credentials_are_neither_an_unknown_id_nor_an_outage(registry):
    registry.authorization = "Bearer right"
    assert_fatal("HTTP 401.*schema_registry_password", registry.url)
    assert_fatal("HTTP 401", registry.url.replace("//", "//ann:s3cret@"), schema_id=99)
    registry.status = 403
    assert_fatal("HTTP 403", registry.url, token="s3cret")


def test_token_file_is_read_again_when_it_is_renewed(registry, tmp_path):
    (tmp_path / "token").write_text("first\n")
    client = RegistryClient(FormatSettings(schema_registry=registry.url, schema_registry_token_file=tmp_path / "token"))
    for token in ("first", "second"):
        (tmp_path / "token").write_text(token + "\n")
        registry.authorization = f"Bearer {token}"
        assert client.schema(1).text == '"int"'
    assert_fatal("one word", registry.url, token="s3cret\nHost: elsewhere")
    assert_fatal("schema_registry_token_file: cannot read", registry.url, token_file=tmp_path / "absent")


@pytest.mark.parametrize(
    "url",
    [
        "https://ann:s3cret@registry:8081",
        "https://ann:s3cret@one, https://ann:s3cret@two",
        "https://ann:s3cret,more@registry",
        "https://ann:1234,s3cret@registry",
        "https://ann:s3cret#?/@registry",
        "https://s3cret@registry",
        "ann:s3cret@registry:8081",
        "https://registry/?token=s3cret",
        "https://ann:s3cret@registry:port",
    ],
)
def test_credentials_in_a_url_are_never_shown(url, tmp_path):
    try:
        kafka = build_config({"kafka": {"schema_registry": url}}, tmp_path / "onnstream.toml").kafka
        shown = f"{kafka.schema_registry} {kafka!r} {kafka.model_dump_json()}"
    except ConfigError as error:
        shown = str(error)
        assert "schema_registry" in shown
    assert "s3cret" not in shown


@pytest.mark.parametrize(
    ("keys", "clue"),
    [
        ({"schema_registry": "registry:8081"}, "as a URL"),
        ({"schema_registry": "file:///etc/schemas"}, "as a URL"),
        ({"schema_registry_token": "t"}, "needs schema_registry"),
        ({"schema_registry": "http://r", "schema_file": "e.avsc"}, "not both"),
        ({"schema_registry": "http://r", "schema_registry_password": "p"}, "username goes with a password"),
        ({"schema_registry": "http://r", "schema_registry_username": "u"}, "username goes with a password"),
        ({"schema_registry": "http://u:p@r", "schema_registry_token": "t"}, "not both"),
        ({"schema_registry": "http://r", "schema_registry_cafile": "ca.pem"}, "https://"),
        ({"schema_message": "Bid"}, "needs schema_file"),
    ],
)
def test_settings_that_cannot_work_are_refused(keys, clue):
    with pytest.raises(ValidationError, match=clue):
        FormatSettings(**keys)


@pytest.mark.parametrize("status", [200, 302, 404, 429, 500, 503])
def test_only_a_registrys_own_word_makes_an_id_unknown(registry, status):
    with pytest.raises(NotRegistered):
        ask(registry.url, 99)
    registry.status, registry.asked = status, []
    with pytest.raises(RegistryDown):
        ask(registry.url, 99)
    assert registry.asked == ["/schemas/ids/99"]


def test_wrong_path_and_a_silent_registry_are_waited_out(registry, monkeypatch):
    with pytest.raises(RegistryDown, match="path wrong"):
        reach_registry(FormatSettings(schema_registry=registry.url + "/api"))
    monkeypatch.setattr("onnstream.stream.formats.registry._ANSWER_SECONDS", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(RegistryDown, match="timed out"):
        ask(f"http://127.0.0.1:{silent.getsockname()[1]}")


def test_next_url_is_tried_when_one_is_down(registry):
    assert ask(f"http://127.0.0.1:{free_port()}, {registry.url}") == '"int"'


def test_tls_with_a_private_authority_and_a_client_certificate(tmp_path):
    require(shutil.which("openssl"), "openssl")
    make_certificate(tmp_path, "registry", "-nodes")
    make_certificate(tmp_path, "client", "-passout", "pass:s3cret")
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=tmp_path / "client.pem")
    context.load_cert_chain(tmp_path / "registry.pem", tmp_path / "registry.key")
    trust = {"cafile": tmp_path / "registry.pem"}
    identity = {"certfile": tmp_path / "client.pem", "keyfile": tmp_path / "client.key"}
    with StandInRegistry(context) as registry:
        registry.register('"int"')
        assert ask(registry.url, **trust) == '"int"'
        assert_fatal("not trusted.*schema_registry_cafile", registry.url)
        assert_fatal("not trusted", registry.url.replace("127.0.0.1", "localhost"), **trust)
        assert_fatal("no readable PEM", registry.url, cafile=tmp_path / "absent.pem")
        context.verify_mode = ssl.CERT_REQUIRED
        assert ask(registry.url, **trust, **identity, key_password="s3cret") == '"int"'
        assert_fatal("schema_registry_key_password", registry.url, **trust, **identity)
        context.maximum_version = ssl.TLSVersion.TLSv1_2  # in 1.3 the refusal races with the request
        assert_fatal("schema_registry_certfile", registry.url, **trust)
