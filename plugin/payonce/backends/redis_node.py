"""A connection to the Redis server that owns one hash slot."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from typing import Any

from redis import Redis, exceptions
from redis.cluster import ClusterNode, NodesManager
from redis.crc import key_slot

from payonce.backends.redis_scripts import ScriptCall
from payonce.backends.redis_url import Address, RedisEndpoint, SentinelEndpoint

_MAX_ATTEMPTS = 4

# Runs commands as one pipeline and returns their replies. It raises the first error among them.
ExecuteCommands = Callable[[Sequence[ScriptCall]], list[Any]]
# Runs on each new connection before any other command. If it raises, the connection is closed.
ConnectHook = Callable[[ExecuteCommands], None]


class RedisNodeConnection:
    """Not thread-safe. A command is resent only if the server rejected it without running it."""

    def __init__(self, endpoint: RedisEndpoint | SentinelEndpoint, key: bytes) -> None:
        self._endpoint = endpoint
        self._slot = key_slot(key)
        self._client: Redis | None = None
        self._connection: Any = None
        self.on_connect: ConnectHook | None = None
        # The primary that Sentinel named when this connection was opened.
        self._primary_address: Address | None = None
        # Empty unless the server is a node of a cluster.
        self._cluster_nodes: list[Address] = []
        self._loaded_scripts: set[str] = set()

    def connect(self) -> Redis:
        """Connect eagerly, so that a failure here implies that no command was sent."""
        if self._client is not None and self._is_connection_stale():
            self.disconnect()
        if self._client is None:
            self._loaded_scripts.clear()
            client = self._create_client()
            # Never released, since the pool would reconnect it without running `on_connect`.
            self._connection = client.connection_pool.get_connection()
            self._client = client
            if self.on_connect:
                self.on_connect(self._execute_or_raise)
        return self._client

    def execute_pipeline(self, commands: Sequence[ScriptCall]) -> Iterator[tuple[int, Any]]:
        """Yield each command's index and reply."""
        pending_indexes = list(range(len(commands)))
        for remaining_retries in reversed(range(_MAX_ATTEMPTS)):
            if self._client is None:
                self.connect()
            batch = [commands[index] for index in pending_indexes]
            replies = zip(pending_indexes, self._execute_commands(batch), strict=True)
            pending_indexes = []
            for index, reply in replies:
                if (
                    isinstance(reply, Exception)
                    and self._recover_from_error(reply)
                    and remaining_retries
                ):
                    pending_indexes.append(index)
                else:
                    yield index, reply
            if not pending_indexes:
                return

    def disconnect(self) -> None:
        client = self._client
        self._client = None
        if client is not None:
            client.connection_pool.disconnect()

    def _is_connection_stale(self) -> bool:
        endpoint = self._endpoint
        # After a planned failover the old primary accepts writes for several seconds.
        primary = endpoint.primary_address if isinstance(endpoint, SentinelEndpoint) else None
        if primary not in (None, self._primary_address):
            return True
        try:
            return bool(self._connection.can_read())
        except exceptions.ConnectionError:
            return True

    def _execute_commands(self, commands: Sequence[ScriptCall]) -> list[Any]:
        """An error reply is returned as an exception."""
        connection = self._connection
        connection.send_packed_command(
            connection.pack_commands(list(map(self._encode_command, commands)))
        )
        replies = []
        for _ in commands:
            try:
                replies.append(connection.read_response())
            except exceptions.ResponseError as error:
                replies.append(error)
        return replies

    def _execute_or_raise(self, commands: Sequence[ScriptCall]) -> list[Any]:
        replies = self._execute_commands(commands)
        for reply in replies:
            if isinstance(reply, Exception):
                raise reply
        return replies

    def _create_client(self) -> Redis:
        endpoint = self._endpoint
        if isinstance(endpoint, SentinelEndpoint):
            self._primary_address = endpoint.primary_address or endpoint.discover_primary()
            return endpoint.primary.create_client(self._primary_address)
        if not self._cluster_nodes and not _is_cluster(endpoint):
            return endpoint.create_client()
        return endpoint.create_client(self._find_slot_owner(endpoint))

    def _find_slot_owner(self, endpoint: RedisEndpoint) -> Address:
        """Avoids RedisCluster, whose pipeline resends a command after a timeout."""
        options = endpoint.options.copy()
        seed_node = (options.pop("host"), options.pop("port", 6379))
        nodes = [ClusterNode(*node) for node in (seed_node, *self._cluster_nodes)]  # type: ignore[no-untyped-call]
        try:
            with closing(NodesManager(nodes, from_url=True, **options)) as cluster:
                known_nodes = cluster.nodes_cache.values()
                self._cluster_nodes = [(node.host, node.port) for node in known_nodes]
                owner = cluster.get_node_from_slot(self._slot)
                return owner.host, owner.port
        except exceptions.RedisClusterException as error:
            raise exceptions.ConnectionError(error) from error

    def _encode_command(self, command: ScriptCall) -> tuple[Any, ...]:
        script, keys, args = command
        if script.sha in self._loaded_scripts:
            return ("EVALSHA", script.sha, len(keys), *keys, *args)
        self._loaded_scripts.add(script.sha)
        return ("EVAL", script.source, len(keys), *keys, *args)

    def _recover_from_error(self, error: Exception) -> bool:
        """Reset the state that `error` shows to be stale. Return whether to resend the command."""
        if isinstance(error, exceptions.NoScriptError):
            self._loaded_scripts.clear()
            return True
        # After a failover, reconnecting finds the new primary through DNS or the cluster.
        if isinstance(error, exceptions.MovedError | exceptions.ReadOnlyError):
            self.disconnect()
        return isinstance(error, exceptions.MovedError)


def _is_cluster(endpoint: RedisEndpoint) -> bool:
    client = endpoint.create_client()
    # A server without cluster mode rejects the command.
    with closing(client.connection_pool), suppress(exceptions.ResponseError):
        client.execute_command("CLUSTER", "SLOTS")  # type: ignore[no-untyped-call]
        return True
    return False
