"""Counts a client's requests on their way to an S3 server, prices them, and slows or holds them."""

import re
import select
import socket
import socketserver
import threading
import time
from collections import Counter
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

FORBIDDEN = b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"

# AWS's prices for 1,000 requests to S3 Standard in us-east-1. A request for a missing key is charged too.
_DOLLARS = {"GET": 0.0004, "HEAD": 0.0004, "LIST": 0.005, "PUT": 0.005, "POST": 0.005, "DELETE": 0}
_MONTH_SECONDS = 31 * 86_400
_BURST_SECONDS = 0.005  # makes up for a sleep that ends late
_REQUEST_LINE = re.compile(rb"([A-Z]+) (/\S*) HTTP/1\.1\r\n")


def dollars_a_month(requests, seconds):
    return sum(_DOLLARS[kind] * count for kind, count in requests.items()) / 1000 * _MONTH_SECONDS / seconds


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        client, meter = self.request, self.server
        with suppress(ConnectionError), socket.create_connection(meter.upstream) as upstream:
            for end in (client, upstream):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            due = 0.0
            while True:
                (sender, *_), _, _ = select.select([client, upstream], [], [])
                if not (data := sender.recv(1 << 18)):
                    return
                if sender is client and (line := _REQUEST_LINE.match(data)):
                    with meter.counting:
                        meter.requests["LIST" if b"list-type=" in line[2] else line[1].decode()] += 1
                    if answer := meter.intercept(data):
                        client.sendall(answer)
                        return
                (upstream if sender is client else client).sendall(data)
                if meter.bytes_per_second:
                    due = max(due, time.monotonic() - _BURST_SECONDS) + len(data) / meter.bytes_per_second
                    time.sleep(max(0, due - time.monotonic()))


class _Meter(socketserver.ThreadingTCPServer):
    daemon_threads, request_queue_size = True, 128


@contextmanager
def metered(endpoint, bytes_per_second=None):
    """Clients that use the meter's `endpoint` are counted in its `requests`, by kind. The rate is each connection's.

    Its `intercept` gets the start of each request. It may hold that back, or return an answer in the server's place.
    """
    with _Meter(("127.0.0.1", 0), _Relay) as meter:
        meter.requests, meter.counting = Counter(), threading.Lock()
        meter.bytes_per_second, meter.intercept = bytes_per_second, lambda request: None
        meter.upstream = urlsplit(endpoint).hostname, urlsplit(endpoint).port
        meter.endpoint = f"http://127.0.0.1:{meter.server_address[1]}"
        threading.Thread(target=meter.serve_forever, args=(0.02,)).start()
        try:
            yield meter
        finally:
            meter.shutdown()
