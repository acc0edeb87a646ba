"""A process that answers requests."""

import multiprocessing
import signal
import socket
import sys
import threading
import time
from collections.abc import MutableSequence, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from onnstream.model.encoding.settings import LimitSettings
from onnstream.service.http.settings import ServeSettings
from onnstream.service.logs import log_to_stderr
from onnstream.stream.following.cache import Cache
from onnstream.stream.following.polling import poll

if TYPE_CHECKING:  # the supervisor imports this module too, and has no use for these
    import uvicorn

    from onnstream.service.http.lineup import Lineup

DRAIN_SECONDS = 20
_OFFER_SECONDS = 0.05
_IDLE_CONNECTION_SECONDS = 75  # longer than a load balancer's usual minute, so that it is the one to hang up
_GIL_SECONDS = 0.0002  # the longest that a reload or a scrape keeps a request waiting at a time


@dataclass(frozen=True)
class Worker:
    settings: ServeSettings
    limits: LimitSettings
    cache: Cache
    listeners: list[socket.socket]
    listed: Sequence[Cache] = ()  # one for each of `[serve] models`

    def run(self, loaded: MutableSequence[bool], slot: int) -> None:
        from onnstream.service.http.field_counts import write_counts
        from onnstream.service.http.head_start import take_head_start
        from onnstream.service.http.lineup import Lineup
        from onnstream.service.http.model_counts import write_model_counts

        log_to_stderr()
        sys.setswitchinterval(_GIL_SECONDS)
        threading.Thread(target=self._end_with_supervisor, daemon=True).start()
        lineup = Lineup(self.settings, self.limits, [self.cache, *self.listed], loaded, slot)
        server = self.http_server(lineup)
        replaces_another = all(loaded)
        lineup.follow(_OFFER_SECONDS)
        threading.Thread(target=take_head_start, args=(self.cache, _OFFER_SECONDS), daemon=True).start()
        poll("count the fields' values", write_counts, _OFFER_SECONDS, threading.Event())
        poll("count the models' answers", write_model_counts, _OFFER_SECONDS, threading.Event())
        while replaces_another and not lineup.served:  # the server has said that it is ready
            time.sleep(_OFFER_SECONDS)
        server.run(self.listeners)

    def http_server(self, lineup: "Lineup") -> "uvicorn.Server":
        import uvicorn

        from onnstream.service.http.admission import Admission
        from onnstream.service.http.answering import bidders_jobs
        from onnstream.service.http.app import build_app
        from onnstream.service.http.connections import ConnectionBudget, HttpConnection
        from onnstream.service.http.direct import DirectRoutes
        from onnstream.service.tokens import Tokens

        jobs, admission = bidders_jobs(lineup), Admission(self.settings.queue_ms)
        direct = DirectRoutes(jobs, admission, Tokens(self.settings.tokens), lineup)
        config = uvicorn.Config(
            build_app(self.settings, self.limits, self.cache, lineup, jobs, admission),
            http=partial(HttpConnection, ConnectionBudget(self.settings, self.limits), direct),  # type: ignore[arg-type]
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            ws="none",
            timeout_keep_alive=_IDLE_CONNECTION_SECONDS,
            timeout_graceful_shutdown=DRAIN_SECONDS,
        )
        return uvicorn.Server(config)

    def _end_with_supervisor(self) -> None:
        """Were the supervisor killed, this process would hold the port and serve an ageing model for ever."""
        supervisor = multiprocessing.parent_process()
        assert supervisor
        supervisor.join()
        self.cache.remove()
        signal.raise_signal(signal.SIGTERM)
