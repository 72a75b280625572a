"""Write real media files for tests."""

import struct
import threading
import zlib
from contextlib import contextmanager, suppress
from fractions import Fraction
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from swift_ext.errors import RowError

CODECS = {
    ".webm": ("libvpx-vp9", "yuv420p", {"deadline": "realtime", "cpu-used": "8"}),
    ".gif": ("gif", "rgb8", {}),
    ".wmv": ("wmv2", "yuv420p", {"qmax": "2"}),
    ".mpg": ("mpeg2video", "yuv420p", {"qmax": "2"}),
}
H264 = ("libx264", "yuv420p", {"preset": "veryfast", "crf": "18"})


def picture(width=48, height=32, seed=0):
    """RGB noise, which no flip or turn leaves the same."""
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8)


def numbered_frames(count, width=64, height=48):
    """Frames whose index `number_of` can read after lossy coding. A red corner marks the upper left."""
    frames = np.zeros((count, height, width, 3), np.uint8)
    bits = np.arange(count)[:, None] >> (np.arange(width) * 8 // width) & 1
    frames[:, height // 2 :] = 255 * bits[:, None, :, None]
    frames[:, : height // 4, : width // 4, 0] = 255
    return frames


def number_of(frame):
    height, width, _ = frame.shape
    return sum(int(frame[height * 3 // 4, (2 * bit + 1) * width // 16, 1] > 127) << bit for bit in range(8))


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags.tobytes()


def write_image(path, pixels=None, **options):
    """`pixels` is an array or a PIL image. `options` go to Pillow's `save`."""
    pixels = picture() if pixels is None else pixels
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)
    return Path(path)


def png_chunk(name, body):
    return struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))


def png_bytes(width, height, depth, colour_type, rows, before=b"", after=b"", chunk_size=8192):
    """A PNG of the byte strings in `rows`, with extra chunks `before` and `after` its pixels."""
    packer = zlib.compressobj(1)
    data = b"".join(packer.compress(b"\x00" + row) for row in rows) + packer.flush()
    header = png_chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0))
    pixels = b"".join(png_chunk(b"IDAT", data[at : at + chunk_size]) for at in range(0, len(data), chunk_size))
    return b"\x89PNG\r\n\x1a\n" + header + before + pixels + after + png_chunk(b"IEND", b"")


def write_video(
    path,
    frames,
    fps=10,
    *,
    times=None,
    rotation=0,
    mirror=False,
    audio=False,
    codec=None,
    pix_fmt=None,
    options=None,
    muxer_options=None,
    colorspace=None,
):
    """Encode RGB arrays in the container that the extension names.

    `times` gives each frame's time in seconds in place of a constant rate. A player turns the picture
    counter-clockwise by `rotation` degrees, and then mirrors it if `mirror`. `options` go to the encoder.
    """
    path = Path(path)
    usual_codec, usual_format, usual_options = CODECS.get(path.suffix.lower(), H264)
    rate = Fraction(fps).limit_denominator(1001)
    tick = 1 / rate if times is None else Fraction(1, 1000)
    with av.open(str(path), "w", options=muxer_options or {}) as container:
        settings = {**({} if codec else usual_options), **(options or {})}
        stream = container.add_stream(codec or usual_codec, rate=rate, options=settings)
        stream.height, stream.width = frames[0].shape[:2]
        stream.pix_fmt = pix_fmt or usual_format
        stream.codec_context.time_base = tick
        stream.codec_context.thread_count = 1
        if colorspace is not None:
            stream.codec_context.colorspace = colorspace
        if rotation or mirror:
            stream.set_display_rotation(rotation, hflip=mirror)
        if audio:
            write_silence(container, float(len(frames) / rate) + 0.5)
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24")
            frame.pts = index if times is None else round(times[index] * 1000)
            frame.time_base = tick
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def write_silence(container, seconds):
    stream = container.add_stream("libopus" if container.format.name == "webm" else "aac", rate=48000, layout="mono")
    frame = av.AudioFrame.from_ndarray(np.zeros((1, int(48000 * seconds)), np.float32), format="fltp", layout="mono")
    frame.sample_rate, frame.pts = 48000, 0
    container.mux(stream.encode(frame))
    container.mux(stream.encode())


def blank_packets(path, numbers):
    """Overwrite an MP4's packets, counted in the order of decoding, with zeros. Its index stays whole."""
    with av.open(str(path)) as container:
        spans = [(packet.pos, packet.size) for packet in container.demux(video=0) if packet.size]
    data = bytearray(path.read_bytes())
    for start, size in (spans[number] for number in numbers):
        data[start : start + size] = bytes(size)
    path.write_bytes(data)
    return path


def truncate(path, share=0.6):
    data = path.read_bytes()
    path.write_bytes(data[: int(len(data) * share)])
    return path


class _Routes(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        route, _, target = self.path.partition("?")
        if route == "/not-http":
            self.wfile.write(self.server.content)
            return
        self.send_response(302 if target else 404 if route == "/missing" else 200)
        if target:
            self.send_header("Location", target)
        if route not in ("/unsized", "/endless"):
            self.send_header("Content-Length", str(len(self.server.content)))
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write(self.server.content[: 100 if route == "/cut" else None])
            while route == "/endless":
                self.wfile.write(bytes(1 << 16))

    def log_message(self, *_):
        pass


@contextmanager
def serving(content):
    """An HTTP server on loopback that answers with `content`, and redirects to whatever follows a "?"."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Routes) as server:
        server.content, server.requests, server.url = content, [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextmanager
def refused(cause, *mentions):
    """Expect a `RowError` with this cause, whose message holds each of `mentions`."""
    with pytest.raises(RowError) as caught:
        yield
    error = caught.value
    assert error.cause == cause, str(error)
    assert error.detail.endswith(".") and error.remedy.endswith("."), str(error)
    for mention in mentions:
        assert str(mention) in error.message, str(error)
