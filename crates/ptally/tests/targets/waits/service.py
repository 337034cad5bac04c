"""Programs that a slow downstream holds up. Its Unix socket answers each byte after 200 ms."""

import queue
import socket
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor


def call_downstream() -> None:
    with socket.socket(socket.AF_UNIX) as peer:
        peer.connect("downstream")
        peer.send(b"?")
        peer.recv(1)


def back_off() -> None:
    time.sleep(0.2)


def app(
    request: dict[str, str], respond: Callable[[str, list[str]], None]
) -> list[bytes]:
    """What gunicorn serves."""
    if request["PATH_INFO"] == "/downstream":
        call_downstream()
    elif request["PATH_INFO"] == "/sleep":
        back_off()
    respond("200 OK", [])
    return []


def start(work: Callable[[], object], count: int = 1) -> list[threading.Thread]:
    threads = [threading.Thread(target=work, daemon=True) for _ in range(count)]
    for thread in threads:
        thread.start()
    return threads


def exhausted_pool() -> None:
    connections: queue.Queue[int] = queue.Queue()
    connections.put(0)

    def checkout() -> int:
        return connections.get()

    def work() -> None:
        connection = checkout()
        call_downstream()
        connections.put(connection)

    for thread in start(work, 6):
        thread.join()


def own_pool() -> None:
    jobs: queue.Queue[int] = queue.Queue()

    def work() -> None:
        while jobs.get():
            call_downstream()

    start(work, 30)
    jobs.put(1)
    time.sleep(2)


def executor() -> None:
    with ThreadPoolExecutor(4) as pool:
        pool.submit(call_downstream)
        time.sleep(2)


def sleep_after_work() -> None:
    start(call_downstream)[0].join()
    time.sleep(3)


def idle_server() -> None:
    listener = socket.create_server(("127.0.0.1", 0))
    with ThreadPoolExecutor(4) as pool:
        for _ in range(4):
            pool.submit(int)
        start(listener.accept)
        time.sleep(2)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
