import base64
import shutil
import socket
import ssl

import pytest
from confluent_kafka.schema_registry import SchemaRegistryClient
from pydantic import ValidationError

from onnstream.model.errors import ConfigError, Failure
from onnstream.service.config import build_config
from onnstream.stream.formats.frames import IdKind, SchemaId
from onnstream.stream.formats.registries.interface import NotRegistered, RegistryDown
from onnstream.stream.formats.registries.opening import open_registry
from onnstream.stream.formats.settings import FormatSettings
from tests.support.issuers import CLIENT_ID, CLIENT_SECRET, running_issuer
from tests.support.processes import free_port
from tests.support.registries import StandInRegistry
from tests.support.requirements import require
from tests.support.security import make_certificate

SECRET = "s3cret/+@:ä"
OAUTH = {"schema_registry_oauth_token_url": "http://issuer/token", "schema_registry_oauth_client_id": "id"}


@pytest.fixture
def registry():
    with StandInRegistry() as stand_in:
        stand_in.register('"int"')
        yield stand_in


def ask(url, schema_id=1, **keys):
    settings = FormatSettings(schema_registry=url, **{f"schema_registry_{key}": value for key, value in keys.items()})
    return text_from(open_registry(settings), schema_id)


def text_from(client, schema_id=1):
    return next(client.schemas(SchemaId(IdKind.ID, schema_id))).text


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
    client = open_registry(FormatSettings(schema_registry=registry.url, schema_registry_token_file=tmp_path / "token"))
    for token in ("first", "second"):
        (tmp_path / "token").write_text(token + "\n")
        registry.authorization = f"Bearer {token}"
        assert text_from(client) == '"int"'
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
        ({"schema_registry": "glue://Ireland"}, "glue://eu-west-1"),
        ({"schema_registry": "glue://eu-west-1", "schema_registry_token": "t"}, "leave out schema_registry_token"),
        ({"schema_registry": "http://r", "schema_registry_oauth_scope": "read"}, "needs both"),
        ({"schema_registry": "http://r", "schema_registry_identity_pool": "a\nHost: b"}, "one word"),
        ({"schema_registry": "http://u:p@r", **OAUTH}, "not both"),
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
        open_registry(FormatSettings(schema_registry=registry.url + "/api")).reach()
    monkeypatch.setattr("onnstream.stream.formats.registries.rest._ANSWER_SECONDS", 0.05)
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


def oauth_keys(issuer):
    return {"oauth_token_url": issuer.url, "oauth_client_id": CLIENT_ID, "oauth_client_secret": CLIENT_SECRET}


def test_confluent_cloud_gets_the_same_two_headers_as_from_its_own_client(registry):
    registry.authorization = "Bearer s3cret"
    registry.demanded = {"target-sr-cluster": "lsrc-1", "Confluent-Identity-Pool-Id": "pool-1"}
    theirs = {"credentials.source": "STATIC_TOKEN", "token": "s3cret"}
    theirs |= {"logical.cluster": "lsrc-1", "identity.pool.id": "pool-1"}
    with SchemaRegistryClient({"url": registry.url} | {f"bearer.auth.{k}": v for k, v in theirs.items()}) as client:
        assert client.get_schema(1).schema_str == '"int"'
    assert_fatal("schema_registry_logical_cluster and schema_registry_identity_pool", registry.url, token="s3cret")
    assert ask(registry.url, token="s3cret", logical_cluster="lsrc-1", identity_pool="pool-1") == '"int"'


def test_token_comes_from_an_issuer_and_one_that_is_refused_is_replaced(registry):
    with running_issuer() as issuer:
        issuer.answer = 503, {}
        with pytest.raises(RegistryDown, match="OAuth issuer"):
            ask(registry.url, **oauth_keys(issuer))
        for token in ("first", "second"):
            issuer.answer, registry.authorization = (200, {"access_token": token}), f"Bearer {token}"
            assert [ask(registry.url, **oauth_keys(issuer)) for _ in range(3)] == ['"int"'] * 3
        assert len(issuer.forms) == 3
        issuer.answer, registry.authorization = None, "Bearer another"
        assert_fatal("HTTP 401.*schema_registry_oauth_scope", registry.url, **oauth_keys(issuer))
        wrong = oauth_keys(issuer) | {"oauth_client_secret": "s3cret"}
        assert_fatal("invalid_client.*schema_registry_oauth_client_secret", registry.url, **wrong)


def test_schema_that_this_user_may_not_read_is_missing_and_not_fatal(registry):
    registry.denied = {1}
    with pytest.raises(NotRegistered, match="does not let this user read it"):
        ask(registry.url)


def test_url_that_lags_is_not_the_next_to_be_asked(registry):
    with StandInRegistry() as follower:
        client = open_registry(FormatSettings(schema_registry=f"{follower.url},{registry.url}"))
        with pytest.raises(NotRegistered):
            text_from(client)
        assert text_from(client) == '"int"'
