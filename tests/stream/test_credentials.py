import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest
from pydantic import SecretStr, TypeAdapter, ValidationError

from onnstream.model.errors import ConfigError, Failure
from onnstream.stream import credentials
from onnstream.stream.credentials import IssuerDown, OAuthClient, TokenUrl
from tests.support.issuers import CLIENT_ID, CLIENT_SECRET, SigningKey, running_issuer
from tests.support.security import make_certificate

KEY = SigningKey()


@pytest.fixture
def issuer():
    with running_issuer(KEY) as issuer:
        yield issuer


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=1000.0)
    monkeypatch.setattr(credentials, "monotonic", lambda: clock.now)
    return clock


def client_of(issuer, **keys):
    return replace(OAuthClient("oauth", issuer.url, CLIENT_ID, SecretStr(CLIENT_SECRET)), **keys)


def test_one_token_serves_every_equal_client_until_half_its_life_is_over(issuer, clock):
    with ThreadPoolExecutor(4) as threads:
        first = set(threads.map(lambda _: client_of(issuer, scope="read write", audience="kafka").token(), range(8)))
    client = client_of(issuer, scope="read write", audience="kafka")
    clock.now += 299
    assert first == {client.token()} == set(issuer.tokens)

    clock.now += 2
    assert client.token() == issuer.tokens[1]
    assert issuer.forms == 2 * [{"grant_type": "client_credentials", "scope": "read write", "audience": "kafka"}]


def test_a_token_outlasts_its_issuers_outage_but_not_its_own_life(issuer, clock):
    client = client_of(issuer)
    first, issuer.answer = client.token(), (503, b"")
    clock.now += 590
    assert [client.token(), client.token()] == [first, first]
    assert len(issuer.forms) == 2

    clock.now += 10
    with pytest.raises(IssuerDown, match="HTTP 503"):
        client.token()
    issuer.answer = None
    assert client.token() == issuer.tokens[1]


@pytest.mark.parametrize(("life", "kept"), [({"expires_in": "3600"}, 1800), ({}, 30), ({"expires_in": None}, 30)])
def test_a_life_may_be_quoted_or_left_out(issuer, clock, life, kept):
    client, issuer.answer = client_of(issuer), (200, {"access_token": "opaque"} | life)
    client.token()
    issuer.answer = None
    clock.now += kept - 1
    assert client.token() == "opaque"
    clock.now += 1
    assert client.token() == issuer.tokens[0]


def test_a_forgotten_token_is_replaced_with_the_secret_that_the_file_holds_now(issuer, tmp_path):
    client = client_of(issuer, client_secret=None, client_secret_file=tmp_path / "secret")
    client.client_secret_file.write_text(f"{CLIENT_SECRET}\n")
    client.token()
    issuer.secret = "rotated"
    client.client_secret_file.write_text("rotated")
    client.forget()

    assert client.token() == issuer.tokens[1]
    assert issuer.tokens[1].encode() not in pickle.dumps(client)


@pytest.mark.parametrize(
    ("keys", "answer", "kind", "named"),
    [
        ({"client_secret": SecretStr("battery flat")}, None, Failure, "401, invalid_client.*oauth_client_secret"),
        ({"client_secret": None}, None, ConfigError, "ONNSTREAM_KAFKA__OAUTH_CLIENT_SECRET"),
        ({}, (400, {"error": "invalid_scope"}), Failure, "invalid_scope"),
        ({}, (403, b"battery\n\xff"), Failure, "HTTP 403"),
        ({}, (302, b""), IssuerDown, "HTTP 302"),
        ({}, (404, b""), IssuerDown, "path wrong"),
        ({}, (429, b""), IssuerDown, "HTTP 429"),
        ({}, (200, b"<html>battery"), IssuerDown, "holds no token"),
        ({}, (200, {"access_token": "battery\n"}), IssuerDown, "holds no token"),
    ],
)
def test_a_failure_is_one_line_with_no_secret_in_it(issuer, keys, answer, kind, named):
    client, issuer.answer = client_of(issuer, **keys), answer
    with pytest.raises(Failure, match=named) as caught:
        client.token()

    assert type(caught.value) is kind
    assert "\n" not in str(caught.value)
    assert "battery" not in str(caught.value) + repr(client)


def test_an_issuer_that_has_gone_is_an_outage():
    with running_issuer(KEY) as issuer:
        client = client_of(issuer)
    with pytest.raises(IssuerDown, match="refused"):
        client.token()


def test_the_secret_goes_only_to_an_issuer_whose_certificate_is_trusted(tmp_path):
    make_certificate(tmp_path, "issuer", "-nodes")
    with running_issuer(KEY, tmp_path / "issuer.pem") as issuer:
        with pytest.raises(Failure, match=r"not trusted.*oauth_cafile"):
            client_of(issuer).token()
        assert issuer.forms == []
        assert client_of(issuer, cafile=tmp_path / "issuer.pem").token() == issuer.tokens[0]


@pytest.mark.parametrize("url", ["login/token", "file:///token", "https://me:secret@login/token", "https://login:x/"])
def test_a_token_url_must_be_one(url):
    with pytest.raises(ValidationError, match="write it as a URL"):
        TypeAdapter(TokenUrl).validate_python(url)
