"""HTTP server for the status page, health checks and metrics."""

import json
import socket
import threading
from collections.abc import Sequence
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from importlib.resources import files
from socketserver import ThreadingTCPServer
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST

from ood_edge.pipelines.writers.drawing import draw_overlay, encode_jpeg, limit_width
from ood_edge.pipelines.writers.records import serialize_adaptation, serialize_event
from ood_edge.runtime.errors import OptionError
from ood_edge.service.api.address import ListenAddress
from ood_edge.service.api.metrics import MetricsCollector, MonitoredCamera
from ood_edge.service.health import CameraHealth

IMAGE_WIDTH = 960
MAX_CLIENTS = 32  # concurrent connections, with one thread each

Response = tuple[int, str, bytes]
_STATIC_FILES = {"/": ("page.html", "text/html"), "/page.js": ("page.js", "text/javascript")}
_RESPONSE_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'self'; style-src 'unsafe-inline'",
    "Cross-Origin-Resource-Policy": "same-origin",  # prevents other sites from embedding images
    "X-Content-Type-Options": "nosniff",
}


class Server(ThreadingTCPServer):
    """Serves the state of `cameras` on a background thread, from construction until `close`."""

    allow_reuse_address = daemon_threads = True
    request_queue_size = MAX_CLIENTS

    def __init__(self, listen_address: ListenAddress, cameras: Sequence[MonitoredCamera]) -> None:
        self.listen_address, self.metrics = listen_address, MetricsCollector(cameras)
        self._health_by_name = {camera.health.name: camera.health for camera in cameras}
        self._client_semaphore = threading.BoundedSemaphore(MAX_CLIENTS)
        self.address_family = socket.AF_INET6 if ":" in listen_address.host else socket.AF_INET
        try:
            super().__init__((listen_address.host, listen_address.port), _RequestHandler)
        except OSError as error:
            raise OptionError(
                f"Cannot serve on {listen_address.host}:{listen_address.port}: {error.strerror}. "
                "Choose another address."
            ) from error
        threading.Thread(target=self.serve_forever, args=[0.1], daemon=True).start()

    @property
    def url(self) -> str:
        """The base URL, with the port that was actually bound."""
        host = self.listen_address.host
        host = f"[{host}]" if ":" in host else host
        return f"http://{host}:{self.server_address[1]}/"

    def close(self) -> None:
        """Stop serving and close the socket."""
        self.shutdown()
        self.server_close()

    def verify_request(self, request: Any, client_address: Any) -> bool:
        """Accept a connection only if fewer than `MAX_CLIENTS` are open."""
        return self._client_semaphore.acquire(blocking=False)

    def finish_request(self, request: Any, client_address: Any) -> None:
        """Handle a connection, then release its semaphore slot."""
        try:
            with suppress(OSError):  # the client disconnected
                super().finish_request(request, client_address)
        finally:
            self._client_semaphore.release()

    def build_response(self, path: str) -> Response:
        """Return the status code, content type and body for the URL `path`."""
        if path in _STATIC_FILES:
            name, content_type = _STATIC_FILES[path]
            return (
                200,
                f"{content_type}; charset=utf-8",
                files("ood_edge.service.web").joinpath(name).read_bytes(),
            )
        if path == "/metrics":
            return 200, CONTENT_TYPE_LATEST, self.metrics.format_text()
        if path == "/status":
            return _build_json_response(
                200, list(map(_serialize_status, self._health_by_name.values()))
            )
        if path == "/healthz":
            return _build_health_response(list(self._health_by_name.values()))
        route, _, name = path[1:].partition("/")
        if route == "healthz" and name in self._health_by_name:
            return _build_health_response([self._health_by_name[name]])
        if (
            route == "picture"
            and name in self._health_by_name
            and (latest := self._health_by_name[name].latest_scored)
        ):
            result, preprocessed = latest
            image = preprocessed.downscale(*limit_width(preprocessed.size, IMAGE_WIDTH))
            draw_overlay(image, preprocessed.size, preprocessed.area, result.heatmap, result.box)
            return 200, "image/jpeg", encode_jpeg(image, 80)
        return _build_json_response(404, "Not found.")


class _RequestHandler(BaseHTTPRequestHandler):
    server: Server
    timeout = 10

    def do_GET(self) -> None:
        """Authorize the request and send the response."""
        listen_address, headers = self.server.listen_address, dict(_RESPONSE_HEADERS)
        if listen_address.is_authorized(
            self.headers.get("Host", "localhost"), self.headers.get("Authorization", "")
        ):
            status, content_type, body = self.server.build_response(self.path.partition("?")[0])
        elif listen_address.token is None:
            status, content_type, body = _build_json_response(
                403, "The Host header is not loopback. Use localhost, or set a token."
            )
        else:
            status, content_type, body = _build_json_response(
                401, "Send the token as a Basic password or a bearer token."
            )
            headers["WWW-Authenticate"] = 'Basic realm="ood-edge"'
        self.send_response(status)
        content_headers = {"Content-Type": content_type, "Content-Length": len(body)}
        for name, value in (headers | content_headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, format: str, *args: Any) -> None:
        """Suppress the access log."""


def _build_health_response(cameras: Sequence[CameraHealth]) -> Response:
    states = {camera.name: camera.state for camera in cameras}
    return _build_json_response(200 if set(states.values()) == {"screening"} else 503, states)


def _serialize_status(camera: CameraHealth) -> dict[str, object]:
    result = camera.latest_scored[0] if camera.latest_scored else None
    return {
        "name": camera.name,
        "state": camera.state,
        "failure": camera.failure,
        "alarm": camera.alarm,
        "frame": result and result.frame,
        "score": result and result.score,
        "model": result and result.model,
        "adaptation": camera.adaptation and serialize_adaptation(camera.adaptation),
        "dropped": camera.dropped_count,
        "events": list(map(serialize_event, camera.recent_events)),
    }


def _build_json_response(status: int, content: object) -> Response:
    return status, "application/json", json.dumps(content).encode() + b"\n"
