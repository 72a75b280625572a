"""Samples of 10, 12 and 14 bits: white is the largest value of the depth that the file declares."""

import io
import struct
import zlib
from pathlib import Path

import av
import numpy as np
import pillow_heif
import pytest
from PIL import Image

from swift_ext.media import image_header, read_image, resolve
from tests.samples import picture, refused
from tests.unit.media.test_image import UPRIGHT, as_rgb, pixels_of, same

DEPTHS = [10, 12, 14]
PIXELS = picture(13, 6)
PIXELS[0, :2] = [[0] * 3, [255] * 3]
GREY = PIXELS[..., 0]


def deepened(pixels, depth):
    return np.rint(pixels * ((2**depth - 1) / 255)).astype(np.uint16)


def tiff_bytes(samples, bits, order="<", deflate=False, tags=()):
    """One strip, after the tags. Each tag holds 16-bit values."""
    height, width, bands = np.atleast_3d(samples).shape
    if bits == 16:
        data = samples.astype(order + "u2").tobytes()
    else:
        rows = (samples.reshape(height, -1, 1) >> np.arange(bits)[::-1] & 1).reshape(height, -1)
        data = np.packbits(rows, axis=1).tobytes()
    data = zlib.compress(data) if deflate else data
    fields = {256: [width], 257: [height], 258: [bits] * bands, 259: [8 if deflate else 1], 262: [1 + (bands > 1)]}
    fields |= {273: [400], 277: [bands], 278: [height], 279: [len(data)], **dict(tags)}
    table, overflow = b"", b""
    for tag, values in sorted(fields.items()):
        packed = struct.pack(f"{order}{len(values)}H", *values).ljust(4, b"\0")
        if len(packed) > 4:
            packed, overflow = struct.pack(order + "I", 300 + len(overflow)), overflow + packed
        table += struct.pack(order + "HHI", tag, 3, len(values)) + packed
    head = (b"II" if order == "<" else b"MM") + struct.pack(order + "HIH", 42, 8, len(fields))
    return (head + table).ljust(300, b"\0") + overflow.ljust(100, b"\0") + data


def test_a_white_twelve_bit_tiff_is_white_as_a_file_and_as_a_pil_image():
    path = Path(__file__).with_name("white12.tif")
    with Image.open(path) as image:
        assert pixels_of(path).min() == pixels_of(image).min() == 255


@pytest.mark.parametrize("depth", DEPTHS)
@pytest.mark.parametrize(("order", "deflate"), [("<", False), (">", False), ("<", True)])
def test_packed_tiffs(depth, order, deflate):
    same(tiff_bytes(deepened(GREY, depth), depth, order, deflate), as_rgb(GREY))
    same(tiff_bytes(deepened(PIXELS, depth), depth, order, deflate), PIXELS)


@pytest.mark.parametrize("depth", DEPTHS)
def test_sixteen_bit_tiffs_that_declare_a_smaller_largest_value(depth):
    grey = tiff_bytes(deepened(GREY, depth), 16, tags={281: [2**depth - 1]})
    same(grey, as_rgb(GREY))
    same(Image.open(io.BytesIO(grey)), as_rgb(GREY))
    same(tiff_bytes(deepened(PIXELS, depth), 16, tags={281: [2**depth - 1] * 3}), PIXELS)
    same(tiff_bytes(deepened(GREY, depth), 16), as_rgb(deepened(GREY, depth) >> 8))


@pytest.mark.parametrize("depth", [*DEPTHS, 16])
def test_tiffs_in_which_white_is_zero(depth):
    same(tiff_bytes(deepened(255 - GREY, depth), depth, tags={262: [0]}), as_rgb(GREY))


@pytest.mark.parametrize("orientation", range(2, 9))
def test_a_packed_tiff_is_turned_upright(orientation):
    same(tiff_bytes(deepened(PIXELS, 12), 12, tags={274: [orientation]}), UPRIGHT[orientation](PIXELS))


@pytest.mark.parametrize(("extra", "expected"), [(0, [0, 10, 20]), (1, [204, 214, 224]), (2, [204, 206, 208])])
def test_a_packed_tiffs_fourth_sample(extra, expected):
    same(tiff_bytes(deepened(np.array([[[0, 10, 20, 51]]]), 12), 12, tags={338: [extra]}), [[expected]])


def test_packed_tiffs_that_cannot_be_read_say_so():
    data = tiff_bytes(deepened(PIXELS, 10), 10, deflate=True)
    with refused("truncated_file"):
        image_header(resolve(data[:-5]))
    with refused("damaged_file", "10-bit"):
        read_image(resolve(data[:400] + bytes(len(data) - 400)))
    with refused("damaged_file", "one plane"):
        read_image(resolve(tiff_bytes(deepened(PIXELS, 10), 10, tags={284: [2]})))


@pytest.mark.parametrize("depth", DEPTHS)
def test_pgm_and_ppm(depth):
    for magic, pixels, expected in (b"P5", GREY, as_rgb(GREY)), (b"P6", PIXELS, PIXELS):
        same(magic + b" 13 6 %d\n" % (2**depth - 1) + deepened(pixels, depth).astype(">u2").tobytes(), expected)


@pytest.mark.parametrize("depth", [*DEPTHS, 16])
@pytest.mark.parametrize("wrapper", ["jp2", "j2k"])
@pytest.mark.parametrize("layout", ["gray", "gbrp"])
def test_jpeg_2000(depth, wrapper, layout):
    ramp = np.tile(np.arange(256).repeat(2), (16, 1))
    pixel_format = f"{layout}{depth}le"
    frame = av.VideoFrame(512, 16, pixel_format)
    for plane in frame.planes:
        plane.update(deepened(ramp, depth).tobytes())
    codec = av.CodecContext.create("jpeg2000", "w")
    codec.width, codec.height, codec.pix_fmt = 512, 16, pixel_format
    codec.options = {"format": wrapper, "pred": "dwt53", "tile_width": "512"}
    assert np.abs(pixels_of(bytes(codec.encode(frame)[0])) - as_rgb(ramp)).max() <= 2


@pytest.mark.parametrize("depth", [10, 12])
@pytest.mark.parametrize("mode", ["I;16", "RGB;16"])
def test_heic(monkeypatch, depth, mode):
    monkeypatch.setattr(pillow_heif.options, "SAVE_HDR_TO_12_BIT", depth == 12)
    file, bands = io.BytesIO(), 3 if mode == "RGB;16" else 1
    pillow_heif.from_bytes(mode, (64, 64), np.full(64 * 64 * bands, 200 * 257, np.uint16).tobytes()).save(file)
    assert pillow_heif.open_heif(file).info["bit_depth"] == depth
    assert np.abs(pixels_of(file).astype(int) - 200).max() <= 2
