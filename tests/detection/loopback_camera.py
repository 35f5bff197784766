"""An IP camera on this machine: motion JPEG over HTTP, with basic authentication."""

import base64
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import cv2

from tests.detection.colour_finder import RED, picture

PASSWORD = "s3cret-word"
_PATCH_PX, _COLUMN_COUNT = 16, 14


def _encode_frame(frame_index):
    """Return a JPEG in which the position of a patch encodes `frame_index`."""
    left, top = (
        frame_index % _COLUMN_COUNT * _PATCH_PX,
        frame_index // _COLUMN_COUNT % 10 * _PATCH_PX,
    )
    return cv2.imencode(".jpg", picture((RED, (left, top, left + 16, top + 16)))[..., ::-1])[1].data


def decode_frame_index(box_xyxy):
    return round(box_xyxy[0] / _PATCH_PX) + _COLUMN_COUNT * round(box_xyxy[1] / _PATCH_PX)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        camera = self.server
        credentials = base64.b64encode(f"admin:{PASSWORD}".encode()).decode()
        if camera.is_down.is_set():
            return self.send_error(503)
        is_authorised = self.headers["Authorization"] == f"Basic {credentials}"
        self.send_response(200 if is_authorised else 401)
        self.send_header("WWW-Authenticate", 'Basic realm="camera"')
        self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
        self.end_headers()
        while is_authorised and not camera.is_down.wait(1 / camera.rate):
            jpeg = _encode_frame(camera.sent_count)
            header = f"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {len(jpeg)}\r\n\r\n"
            camera.sent_count += 1
            self.wfile.write(header.encode() + jpeg + b"\r\n")
        return None

    def log_message(self, *_):
        pass


class LoopbackCamera(ThreadingHTTPServer):
    def __init__(self, rate=50):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.rate = rate
        self.sent_count = 0
        self.is_down = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def get_url(self, password=PASSWORD):
        return f"http://admin:{password}@127.0.0.1:{self.server_port}/video?token={password}"

    def measure_lag_frames(self, box_xyxy):
        return (self.sent_count - 1 - decode_frame_index(box_xyxy)) % (10 * _COLUMN_COUNT)

    def handle_error(self, *_):
        """Ignore the broken pipe when a client disconnects."""

    def __exit__(self, *_):
        self.is_down.set()
        self.shutdown()
        self.server_close()
