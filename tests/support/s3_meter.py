"""Counts a client's requests on their way to an S3 server, and prices them."""

import re
import select
import socket
import socketserver
import threading
from collections import Counter
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

# AWS's prices for 1,000 requests to S3 Standard in us-east-1. A request for a missing key is charged too.
_DOLLARS = {"GET": 0.0004, "HEAD": 0.0004, "LIST": 0.005, "PUT": 0.005, "POST": 0.005, "DELETE": 0}
_MONTH_SECONDS = 31 * 86_400
_REQUEST_LINE = re.compile(rb"([A-Z]+) (/\S*) HTTP/1\.1\r\n")


def dollars_a_month(requests, seconds):
    return sum(_DOLLARS[kind] * count for kind, count in requests.items()) / 1000 * _MONTH_SECONDS / seconds


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        client = self.request
        with suppress(ConnectionError), socket.create_connection(self.server.upstream) as upstream:
            while True:
                (sender, *_), _, _ = select.select([client, upstream], [], [])
                if not (data := sender.recv(1 << 16)):
                    return
                if sender is client and (line := _REQUEST_LINE.match(data)):
                    self.server.requests["LIST" if b"list-type=" in line[2] else line[1].decode()] += 1
                (upstream if sender is client else client).sendall(data)


@contextmanager
def metered(endpoint):
    """Clients that use the meter's `endpoint` are counted in its `requests`, by kind."""
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), _Relay) as meter:
        meter.daemon_threads, meter.requests = True, Counter()
        meter.upstream = urlsplit(endpoint).hostname, urlsplit(endpoint).port
        meter.endpoint = f"http://127.0.0.1:{meter.server_address[1]}"
        threading.Thread(target=meter.serve_forever, args=(0.02,)).start()
        try:
            yield meter
        finally:
            meter.shutdown()
