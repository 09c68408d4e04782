"""A loopback server that returns `response_body` and saves the last `request_body`."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _FixedResponseHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.request_body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.do_GET()

    def do_GET(self):
        response = self.server.response_body
        self.send_response(200)
        content_type = "application/json" if response.startswith(b"{") else "text/event-stream"
        self.send_header("content-type", content_type)
        self.send_header("content-length", str(len(response)))
        self.end_headers()
        self.wfile.write(response)

    def log_message(self, *arguments):
        pass


@contextmanager
def serve_fixed_response():
    with ThreadingHTTPServer(("127.0.0.1", 0), _FixedResponseHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()
