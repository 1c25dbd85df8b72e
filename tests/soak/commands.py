"""Runs `orgpipes` and `pulumi` commands in the background, and interrupts them at a chosen byte."""

import select
import socket
import subprocess
import sys
import threading
import uuid
from contextlib import suppress
from socketserver import BaseRequestHandler, ThreadingTCPServer

import psutil

from tests.support import forked


class Command:
    def __init__(self, site, *arguments, env=None, folder=None):
        self.arguments = [str(argument) for argument in arguments]
        self._log = site.dir / f"command-{uuid.uuid4().hex}.log"
        self._log.touch()
        inputs = (
            self.arguments,
            folder or site.dir,
            site.env | (env or {}),
            site._keys(),
            self._log,
            self._log,
        )
        target = _run_pulumi if arguments[0] == "pulumi" else forked.become_orgpipes
        self._process = forked.CONTEXT.Process(target=target, args=inputs)
        self._process.start()
        self._exit_lock = threading.Lock()

    def log(self):
        return self._log.read_text()

    def exit_code(self):
        """None while it runs."""
        with self._exit_lock:  # the code can be read only once from the fork server
            return self._process.exitcode

    def kill(self):
        """Kill it with all that it started, as when its machine dies."""
        if self.exit_code() is not None:
            return
        with suppress(psutil.NoSuchProcess):
            command = psutil.Process(self._process.pid)
            command.suspend()
            for process in (*command.children(recursive=True), command):
                with suppress(psutil.NoSuchProcess):
                    process.kill()


def _run_pulumi(arguments, folder, env, _keys, log, _errors):
    with log.open("a") as output:
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        sys.exit(subprocess.run(arguments, cwd=folder, env=env, **streams).returncode)


class Tripwire(ThreadingTCPServer):
    """Relays to a port on loopback until the clients have sent `after_bytes`, then drops that connection.

    The count starts once the broker has sent `start_text`.
    """

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, port, after_bytes, start_text=b""):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.upstream, self.port = ("127.0.0.1", port), self.server_address[1]
        self.bytes_left, self.has_tripped = after_bytes, False
        self.start_text, self.is_counting = start_text, not start_text
        self.on_trip = lambda: None
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Relay(BaseRequestHandler):
    def handle(self):
        wire, client = self.server, self.request
        with suppress(OSError), socket.create_connection(wire.upstream) as broker:
            for end in (client, broker):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while True:
                sender = select.select([client, broker], [], [])[0][0]
                if not (data := sender.recv(65536)):
                    return
                if sender is broker:
                    wire.is_counting |= wire.start_text in data
                    client.sendall(data)
                elif wire.has_tripped or not wire.is_counting:
                    broker.sendall(data)
                elif len(data) < wire.bytes_left:
                    wire.bytes_left -= len(data)
                    broker.sendall(data)
                else:
                    wire.has_tripped = True
                    broker.sendall(data[: wire.bytes_left])
                    wire.on_trip()
                    return
