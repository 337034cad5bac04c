"""Programs that a slow downstream holds up. Its Unix socket answers each byte after 200 ms."""

import os
import queue
import socket
import subprocess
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
        threading.Event().wait(2)


def heartbeat() -> None:
    while True:
        time.sleep(0.5)


def serve(request: Callable[[], object] = int) -> None:
    """Listens for two seconds, and handles one request in between."""
    listener = socket.create_server(("127.0.0.1", 0))
    listener.settimeout(1)
    for handle in (request, int):
        try:
            listener.accept()
        except TimeoutError:
            handle()


def full_pipe() -> None:
    _, pipe = os.pipe()

    def log() -> None:
        os.write(pipe, bytes(1 << 21))

    start(log, 8)
    serve()


def full_queue() -> None:
    jobs: queue.Queue[int] = queue.Queue(1)

    def produce() -> None:
        while True:
            jobs.put(1)

    start(produce, 4)
    serve()


def slow_consumer() -> None:
    jobs: queue.Queue[int] = queue.Queue(1)

    def consume() -> None:
        while jobs.get():
            back_off()

    start(heartbeat)
    start(consume)
    for _ in range(12):
        jobs.put(1)


def saturated() -> None:
    def consume() -> None:
        while True:
            time.sleep(0.2)

    start(consume, int(sys.argv[2]))
    serve()


def convert() -> None:
    subprocess.run(["sleep", "0.3"], check=True)


def commands() -> None:
    def consume() -> None:
        while True:
            convert()

    start(consume)
    serve()


def job() -> None:
    """A main thread that is held up, beside a timer and two long polls."""
    peers = socket.socketpair()
    start(heartbeat)
    start(lambda: peers[0].recv(1), 2)
    for _ in range(5):
        globals()[sys.argv[2]]()


def logger() -> None:
    pipe, _ = os.pipe()
    start(lambda: os.read(pipe, 1))
    serve()


def many_calls() -> None:
    for _ in range(5000):
        os.stat(".")
    back_off()


def workers() -> None:
    """Two processes, each with a timer. With a request, each has a long poll too."""
    child = os.fork()
    start(heartbeat)
    if sys.argv[2:]:
        peers = socket.socketpair()
        start(lambda: peers[0].recv(1))
        serve(globals()[sys.argv[2]])
    else:
        serve()
    if child:
        os.waitpid(child, 0)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
