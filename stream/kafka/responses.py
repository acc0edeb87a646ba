"""Reads a broker's responses for kafka-python, whose own way takes 4 KiB at a time and copies each byte five times."""

import ssl
from typing import Any

from kafka import errors

_SIZE_BYTES = 4
_LEAST_VIEWED = 1 << 16


class ResponseReader:
    """Receives each response straight into one buffer, which is used again. Decoding copies what it keeps."""

    def __init__(self, transport: Any, parser: Any) -> None:
        self._socket, self._parser = transport._sock, parser
        self._size, self._room = memoryview(bytearray(_SIZE_BYTES)), memoryview(bytearray())
        self._body: memoryview | None = None  # once its size is known
        self._missing = self._size  # the part of either that has yet to come
        self._ended: Exception | None = None

    @classmethod
    def install(cls, connection: Any) -> None:
        """The transport then hands on decoded responses, and the parser has nothing left to do with them."""
        connection.transport._sock_recv = cls(connection.transport, connection.parser).receive
        connection.parser.receive_bytes = list

    def receive(self) -> tuple[list[Any], Exception | None]:
        """The responses that are whole by now, or else why the connection has ended.

        A broker hangs up once it has sent a refusal. A client that was told of both at once would drop the refusal.
        """
        responses: list[Any] = []
        try:
            while self._fill():
                if self._body is None:
                    self._missing = self._body = self._room_for(int.from_bytes(self._size, signed=True))
                else:
                    responses.append(self._parser._process_response(_Body(self._body)))
                    self._missing, self._body = self._size, None
        except errors.KafkaProtocolError as error:
            return [], error
        return responses, None if responses else self._ended

    def _fill(self) -> bool:
        """Whether all that was missing has come."""
        while self._missing and not self._ended:
            try:
                count = self._socket.recv_into(self._missing)
            except (BlockingIOError, InterruptedError, ssl.SSLWantReadError, ssl.SSLWantWriteError):
                break
            except (OSError, ValueError) as error:
                self._ended = errors.KafkaConnectionError(error)
            else:
                self._missing = self._missing[count:]
                self._ended = None if count else errors.KafkaConnectionError("socket disconnected")
        return not self._missing

    def _room_for(self, size: int) -> memoryview:
        self._parser._validate_frame_size(size)
        if size > len(self._room):
            self._room = memoryview(bytearray(size + size // 8))
        return self._room[:size]


class _Body:
    """A response, as the file that the parser reads."""

    def __init__(self, view: memoryview) -> None:
        self._view, self._at = view, 0

    def read(self, size: int | None = None) -> bytes | memoryview:
        """Only a long rest is not copied. A step of a login keeps what it reads, and is short."""
        piece = self._view[self._at :][:size]
        self._at += len(piece)
        return piece if size is None and len(piece) >= _LEAST_VIEWED else bytes(piece)

    def seek(self, at: int) -> None:
        self._at = at

    def tell(self) -> int:
        return self._at
