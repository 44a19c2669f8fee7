"""redis-py with default settings. Started by ./run."""

import json
import os
import time

import redis

PORT = int(os.environ["SIDECAR_PORT"])
ROW = int(os.environ["ROW"])
KEY = f"product:{ROW}"


def connect(port: int = PORT) -> redis.Redis:
    return redis.Redis(host="127.0.0.1", port=port)


def redis_connections() -> int:
    total = 0
    for port in os.environ["REDIS_PORTS"].split():
        with connect(int(port)) as node:
            total += node.info("clients")["connected_clients"] - 1
    return total


def shares_connections() -> None:
    clients = [connect() for _ in range(30)]
    for n, client in enumerate(clients):
        assert client.incr(f"py:shared:{n}") == 1
    connections = redis_connections()
    assert connections < 20, f"30 clients hold {connections} Redis connections"
    for client in clients:
        client.close()


def reads_through(client: redis.Redis) -> None:
    assert client.exists(KEY) == 0
    assert json.loads(client.get(KEY)) == {"id": ROW, "name": f"product {ROW}"}
    # The reply may come before the fill.
    while not client.exists(KEY):
        time.sleep(0.01)
    # Only a hit can return what Postgres does not hold.
    client.set(KEY, "cached")
    assert client.get(KEY) == b"cached"
    assert client.get("product:999") is None


def pipelines(client: redis.Redis) -> None:
    pipeline = client.pipeline(transaction=False)
    for n in range(100):
        pipeline.incrby(f"py:piped:{n}", n)
    replies = pipeline.get(f"product:{ROW + 50}").get("py:piped:7").execute()
    assert replies[:100] == list(range(100))
    assert json.loads(replies[100])["id"] == ROW + 50
    assert replies[101] == b"7"


def transacts(client: redis.Redis, rival: redis.Redis) -> None:
    with client.pipeline() as transaction:
        transaction.watch("{py}:a")
        transaction.multi()
        assert transaction.incr("{py}:a").incrby("{py}:b", 2).execute() == [1, 2]

        transaction.watch("{py}:a")
        rival.set("{py}:a", "rival")
        transaction.multi()
        try:
            transaction.set("{py}:a", "lost").execute()
        except redis.WatchError as error:
            # A dropped connection raises it too, in other words.
            assert "Watched variable changed" in str(error), error
        else:
            raise AssertionError("EXEC ignored a write to a watched key")
    assert client.get("{py}:a") == b"rival"


def subscribes(client: redis.Redis) -> None:
    with client.pubsub() as subscriber:
        subscriber.subscribe("py:news")
        messages = subscriber.listen()
        assert next(messages)["type"] == "subscribe"
        client.publish("py:news", "hello")
        message = next(messages)
        assert (message["channel"], message["data"]) == (b"py:news", b"hello")


if __name__ == "__main__":
    shares_connections()
    reads_through(connect())
    pipelines(connect())
    transacts(connect(), connect())
    subscribes(connect())
