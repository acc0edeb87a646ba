import random
import socket
from types import SimpleNamespace

import pytest
from kafka import errors
from kafka.protocol.parser import KafkaProtocol
from kafka.protocol.sasl import SaslAuthenticateRequest, SaslAuthenticateResponse

from onnstream.stream.kafka.responses import ResponseReader


@pytest.fixture
def ends():
    ours, brokers = socket.socketpair()
    ours.setblocking(False)
    with ours, brokers:
        yield ours, brokers


def awaiting(count):
    parser = KafkaProtocol()
    for _ in range(count):
        parser.send_request(SaslAuthenticateRequest(auth_bytes=b"", version=0))
    return parser


def answer(number, payload):
    body = SaslAuthenticateResponse(error_code=0, error_message=None, auth_bytes=payload, version=0).encode()
    return (4 + len(body)).to_bytes(4) + number.to_bytes(4) + body


def test_responses_are_those_of_the_client_s_own_parser_however_their_bytes_arrive(ends):
    draws = random.Random(0)
    payloads = [draws.randbytes(size) for size in (10, 200_000, 0, 100_000, 3, 300_000, *range(20))]
    sent = b"".join(answer(number, payload) for number, payload in enumerate(payloads, 1))
    reader, received, at = ResponseReader(SimpleNamespace(_sock=ends[0]), awaiting(len(payloads))), [], 0
    while at < len(sent):
        at += ends[1].send(sent[at : at + draws.choice([1, 3, 50, 4000 * (at < 600_000) + 1])])
        responses, error = reader.receive()
        assert error is None
        received += responses

    assert received == awaiting(len(payloads)).receive_bytes(sent)
    assert [response.auth_bytes for _, response in received] == payloads


def test_a_hang_up_is_told_after_the_last_whole_response(ends):
    ends[1].sendall(answer(1, b"refused") + answer(2, b"cut")[:-1])
    ends[1].close()
    reader = ResponseReader(SimpleNamespace(_sock=ends[0]), awaiting(2))
    ([(_, refusal)], error), (later, ending) = reader.receive(), reader.receive()
    assert (refusal.auth_bytes, error, later, type(ending)) == (b"refused", None, [], errors.KafkaConnectionError)


@pytest.mark.parametrize("sent", [b"HTTP/1.1 400", b"\xff" * 8, answer(7, b"")])
def test_what_is_no_answer_to_the_request_ends_the_connection(ends, sent):
    ends[1].sendall(sent)
    responses, error = ResponseReader(SimpleNamespace(_sock=ends[0]), awaiting(1)).receive()
    assert not responses
    assert isinstance(error, errors.KafkaProtocolError)
