"""A connection to the cluster's brokers, for everything but reading and writing messages."""

import queue
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from kafka import KafkaAdminClient, TopicPartition, errors
from kafka.structs import OffsetAndMetadata

from onnstream.model.errors import Failure
from onnstream.stream.kafka.connection import BrokerDown, broker_down, connect
from onnstream.stream.kafka.settings import KafkaSettings

_REQUEST_SECONDS = 10
_STRAGGLER_SECONDS = 1  # how long the other brokers have once one has answered
_DENIED = "The Kafka user may not {}. Grant it in the cluster's ACLs ({})"


class Unsettled(BrokerDown):
    """The brokers answer, but are electing a leader or have not all heard the news."""


class Cluster:
    """Connects when first asked, and again after an outage. Raises BrokerDown during one."""

    def __init__(self, kafka: KafkaSettings) -> None:
        self.kafka = kafka
        self._client: KafkaAdminClient | None = None

    def topic_names(self) -> list[str]:
        with self._admin() as admin:
            return sorted(name for name in admin.list_topics() if not name.startswith("__"))

    def ensure_topic(self, topic: str) -> bool:
        """Creates a missing topic with the broker's defaults, and says whether it did."""
        if topic in self.topic_names():
            return False
        with self._admin() as admin:
            try:
                [outcome] = admin.create_topics({topic: {}}, raise_errors=False)["topics"]
            except errors.IncompatibleBrokerVersion:
                raise Failure(f'Kafka before 2.4 has no defaults for a new topic. Create "{topic}" yourself') from None
            except RuntimeError:  # the client's word for it, at the second try
                raise errors.NotControllerError from None
            error = errors.for_code(outcome["error_code"])
            if issubclass(error, errors.AuthorizationError):
                raise Failure(_DENIED.format(f'see or create the topic "{topic}"', error.__name__))
            if issubclass(error, errors.RetriableError):
                raise error
            if error not in (errors.NoError, errors.TopicAlreadyExistsError):
                why = " ".join((outcome["error_message"] or error.__name__).split())[:300]
                raise Failure(
                    f'Kafka refuses to create the topic "{topic}" ({why}). Create it yourself, or name another'
                )
            admin.wait_for_topics([topic])
        return error is errors.NoError

    def commit(self, offsets: Mapping[TopicPartition, int]) -> None:
        """After BrokerDown, the next call has a new client, since a client never forgets the group's coordinator."""
        marks = {partition: OffsetAndMetadata(offset, "", -1) for partition, offset in offsets.items()}
        with self._admin() as admin:
            try:
                for outcome in admin.alter_group_offsets(self.kafka.group_id, marks).values():
                    if outcome is not errors.NoError:
                        raise outcome
            except errors.BrokerResponseError as error:
                if error.retriable:
                    raise
                raise Failure(type(error).__name__) from None

    def ask(self, requests: Mapping[int, Any]) -> list[Any]:
        """Sends each broker its request, all at once. Every one of them must answer."""
        with self._admin() as admin:
            outcomes = _send(admin, requests)
            return [_answer(_next(outcomes, _REQUEST_SECONDS)) for _ in requests]

    def ask_all(self, make_request: Callable[[], Any]) -> list[Any]:
        """The answers of the brokers that give one promptly, of which there is at least one."""
        with self._admin() as admin:
            requests = {broker.node_id: make_request() for broker in admin._manager.cluster.brokers()}
            outcomes, answers = _send(admin, requests), []
            deadline = time.monotonic() + _REQUEST_SECONDS
            for _ in requests:
                outcome = _next(outcomes, deadline - time.monotonic())
                if not isinstance(outcome, Exception):
                    answers.append(outcome)
                    deadline = min(deadline, time.monotonic() + _STRAGGLER_SECONDS)
            return answers or [_answer(outcome)]

    def check(self, error_code: int, subject: str) -> None:
        """Raises what an error in a broker's answer about a topic or a partition means."""
        error = errors.for_code(error_code)
        if issubclass(error, errors.AuthorizationError):
            raise Failure(_DENIED.format(f"describe and read {subject}", error.__name__))
        if error is not errors.NoError:
            raise Unsettled(f"Kafka at {self.kafka.bootstrap_servers} cannot serve {subject} ({error.__name__})")

    def close(self) -> None:
        if self._client:
            self._client.close()
            self._client = None

    @contextmanager
    def _admin(self) -> Iterator[KafkaAdminClient]:
        if not self._client:
            self._client = connect(partial(KafkaAdminClient, request_timeout_ms=1000 * _REQUEST_SECONDS), self.kafka)
        try:
            yield self._client
        except errors.AuthorizationError as error:
            raise Failure(_DENIED.format("describe and read its topics", error)) from None
        except errors.KafkaError as error:
            self.close()
            raise broker_down(self.kafka, error) from None


def _send(admin: KafkaAdminClient, requests: Mapping[int, Any]) -> queue.SimpleQueue[Any]:
    """Each answer or error arrives in the queue. The client's public calls would pick a broker at random."""
    manager, outcomes = admin._manager, queue.SimpleQueue[Any]()

    async def send() -> None:
        if not all(map(manager.cluster.broker_metadata, requests)):  # a broker has joined
            await manager.cluster.refresh_metadata()
        for broker, request in requests.items():
            manager.send(request, broker).add_both(outcomes.put)

    manager.run(send)
    return outcomes


def _next(outcomes: queue.SimpleQueue[Any], seconds: float) -> Any:
    try:
        return outcomes.get(timeout=max(seconds, 0))
    except queue.Empty:
        return errors.KafkaTimeoutError(f"no answer in {_REQUEST_SECONDS} s")


def _answer(outcome: Any) -> Any:
    if isinstance(outcome, errors.KafkaError):
        raise outcome
    if isinstance(outcome, Exception):
        raise errors.KafkaConnectionError(outcome)
    return outcome
