"""gcp-storage-emulator, with the rules of Cloud Storage that it leaves out, and with injected faults.

The rules are generation preconditions, and one write a second to an object.
"""

import threading
import time
from functools import partial
from http.server import ThreadingHTTPServer
from io import BytesIO
from urllib.parse import unquote

from gcp_storage_emulator.server import Request, RequestHandler, Router
from gcp_storage_emulator.storage import Storage


class MemoryStorage(Storage):
    def _write_config_to_file(self):
        """Do nothing: the emulator would serialise every object's metadata on each write."""


class StrictStorage(ThreadingHTTPServer):
    """`hook(method, object_name)` runs before each call, and may return a status, or one with a body."""

    request_queue_size = 128

    def __init__(self):
        self.objects = MemoryStorage(use_memory_fs=True)
        super().__init__(("127.0.0.1", 0), partial(Handler, self.objects))
        self.host = f"http://127.0.0.1:{self.server_port}"
        self.lock = threading.Lock()
        self.connections = set()  # a killed job's stay here until its last calls have been served
        self.reset()
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def reset(self):
        self.hook = lambda method, name: None
        self.calls = []  # (method, object name); a listing has no name
        self.violations = []
        self.written_at = {}

    def close(self):
        self.shutdown()
        self.server_close()

    def process_request(self, request, address):
        self.connections.add(request)
        super().process_request(request, address)

    def close_request(self, request):
        super().close_request(request)
        self.connections.discard(request)

    def handle_error(self, *_):
        """Say nothing when a killed job drops its connection."""


class Handler(RequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        # The body is read once to find the object's name, and again by the emulator.
        connection, body = self.rfile, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        try:
            self.rfile = BytesIO(body)
            request = Request(self, self.command)
            bucket, _, name = request.path.partition("/b/")[2].partition("/o")
            name = unquote(name.removeprefix("/"))
            if request.query.get("uploadType") == ["multipart"]:
                name = request.data["meta"]["name"]
            self.rfile = BytesIO(body)
            self.server.calls.append((self.command, name))
            status = self.server.hook(self.command, name)
            with self.server.lock:
                if status := status or self.broken_rule(request, bucket, name):
                    status, text = status if isinstance(status, tuple) else (status, "")
                    self.send_response(status)
                    self.send_header("Content-Length", str(len(text)))
                    self.end_headers()
                    self.wfile.write(text.encode())
                else:
                    Router(self).handle(self.command)
        finally:
            self.rfile = connection

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = serve

    def broken_rule(self, request, bucket, name):
        existing = self.storage.objects.get(bucket, {}).get(name)
        if self.command != "POST" and not existing:
            return None  # the emulator answers 404
        generation = existing["generation"] if existing else "0"
        if request.query.get("ifGenerationMatch", [generation]) != [generation]:
            return 412
        if self.command == "POST" and name:
            if existing and time.monotonic() - self.server.written_at.get((bucket, name), 0) < 1:
                self.server.violations.append(f"two writes to {name} in a second")
            self.server.written_at[bucket, name] = time.monotonic()
        return None
