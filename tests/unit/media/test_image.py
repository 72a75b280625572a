import io
import struct
import sys
import warnings
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pillow_heif
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageFile, ImageOps

from swift_ext.errors import RowError
from swift_ext.media import ImageHeader, image_header, limits, read_image, resolve
from tests.samples import (
    exif,
    numbered_frames,
    picture,
    png_bytes,
    png_chunk,
    refused,
    write_image,
    write_video,
)

FORMATS = ["JPEG", "PNG", "GIF", "WEBP", "TIFF", "BMP", "AVIF", "HEIC", "PPM", "JPEG2000"]
UPRIGHT = {
    1: lambda a: a,
    2: lambda a: a[:, ::-1],
    3: lambda a: a[::-1, ::-1],
    4: lambda a: a[::-1],
    5: lambda a: a.swapaxes(0, 1),
    6: lambda a: np.rot90(a, -1),
    7: lambda a: a[::-1, ::-1].swapaxes(0, 1),
    8: lambda a: np.rot90(a),
}
XMP = b'<x:xmpmeta><rdf:Description tiff:Orientation="6"/></x:xmpmeta>'
seeded = settings(max_examples=150, derandomize=True, deadline=None, database=None)


def encoded(kind, pixels=None, **options):
    pixels = picture() if pixels is None else pixels
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    file = io.BytesIO()
    if kind == "HEIC":
        pillow_heif.from_pillow(image).save(file, **options)
    else:
        image.save(file, kind, **options)
    return file.getvalue()


def pixels_of(value):
    source = resolve(value)
    image = read_image(source)
    assert image.mode == "RGB"
    assert image_header(source) == ImageHeader(*image.size)
    return np.asarray(image)


def same(value, expected):
    np.testing.assert_array_equal(pixels_of(value), expected)


def as_rgb(grey):
    return np.dstack([grey] * 3)


@pytest.fixture(scope="module")
def files():
    return {kind: encoded(kind) for kind in FORMATS}


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((kind, {}) for kind in ("PNG", "TIFF", "BMP", "PPM", "JPEG2000")),
        ("TIFF", {"compression": "tiff_lzw"}),
        ("WEBP", {"lossless": True}),
    ],
)
def test_lossless_formats_give_their_pixels_under_any_name(tmp_path, kind, options):
    same(write_image(tmp_path / "写真 de l'été.JPG", format=kind, **options), picture())


@pytest.mark.parametrize(
    ("kind", "options"), [*((kind, {}) for kind in ("JPEG", "WEBP", "AVIF", "HEIC")), ("JPEG", {"progressive": True})]
)
def test_lossy_formats_come_close(kind, options):
    clean = numbered_frames(6)[5]
    assert np.abs(pixels_of(encoded(kind, clean, quality=95, **options)).astype(int) - clean).mean() < 3


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIC"])
def test_exif_orientation(files, kind, orientation):
    same(encoded(kind, exif=exif(orientation)), UPRIGHT[orientation](pixels_of(files[kind])))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF"])
def test_a_pil_image_is_turned_once_and_left_as_it_was(files, kind):
    image = Image.open(io.BytesIO(encoded(kind, exif=exif(6))))
    upright = UPRIGHT[6](pixels_of(files[kind]))
    same(image, upright)
    same(image, upright)
    same(ImageOps.exif_transpose(image), upright)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
def test_the_result_carries_no_orientation(kind):
    image = read_image(resolve(encoded(kind, exif=exif(6))))
    assert ImageOps.exif_transpose(image).size == image.size == (32, 48)


@pytest.mark.parametrize("kind", ["JPEG", "WEBP"])
def test_xmp_orientation_counts_only_without_exif(files, kind):
    same(encoded(kind, xmp=XMP), UPRIGHT[6](pixels_of(files[kind])))
    same(encoded(kind, xmp=XMP, exif=exif(1)), pixels_of(files[kind]))


def test_a_tiff_with_only_xmp_orientation_keeps_its_size():
    same(encoded("TIFF", tiffinfo={700: XMP}), picture())


@pytest.mark.parametrize(
    "chunk",
    [
        png_chunk(b"eXIf", exif(6)[6:]),
        png_chunk(b"iTXt", b"XML:com.adobe.xmp\0\0\0\0\0" + XMP),
        png_chunk(b"zTXt", b"Raw profile type exif\0\0" + zlib.compress(b"\nexif\n 32\n" + exif(6).hex().encode())),
    ],
    ids=["exif", "xmp", "imagemagick"],
)
@pytest.mark.parametrize("place", ["before", "after"])
@pytest.mark.parametrize("chunk_size", [7, 8192])
def test_png_orientation_on_either_side_of_the_pixels(chunk, place, chunk_size):
    rows = [row.tobytes() for row in picture()]
    same(png_bytes(48, 32, 8, 2, rows, chunk_size=chunk_size, **{place: chunk}), UPRIGHT[6](picture()))


def test_little_endian_exif(files):
    tags = b"Exif\0\0II*\0" + struct.pack("<IHHHIHHI", 8, 1, 0x0112, 3, 1, 8, 0, 0)
    same(encoded("JPEG", exif=tags), UPRIGHT[8](pixels_of(files["JPEG"])))


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("tags", [exif(0), exif(9), exif(6)[:18], b"Exif\0\0rubbish"])
@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_meaningless_exif_turns_nothing(files, kind, tags):
    data = encoded(kind, exif=tags)
    same(data, pixels_of(files[kind]))
    same(Image.open(io.BytesIO(data)), pixels_of(files[kind]))


def test_headers_decode_nothing(files, monkeypatch):
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda self: pytest.fail("decoded"))
    monkeypatch.setattr(pillow_heif.HeifFile, "to_pillow", lambda self: pytest.fail("decoded"))
    assert {image_header(resolve(data)) for data in files.values()} == {ImageHeader(48, 32)}


@pytest.mark.parametrize(("kind", "options"), [("PNG", {}), ("TIFF", {}), ("WEBP", {"lossless": True}), (None, {})])
def test_alpha_goes_on_white(kind, options):
    alpha = picture(seed=1)[..., :1]
    alpha[0], alpha[1] = 0, 255
    image = Image.fromarray(np.dstack([picture(), alpha]))
    expected = np.rint(picture() * (alpha / 255) + (255 - alpha))
    same(encoded(kind, image, **options) if kind else image, expected)


def test_grey_with_alpha():
    same(encoded("PNG", np.array([[[0, 0], [90, 255], [0, 51]]], np.uint8)), as_rgb([[255, 90, 204]]))


@pytest.mark.parametrize(("kind", "transparency"), [("PNG", 1), ("GIF", 1), ("PNG", b"\xff\x00\xff")])
def test_palette_transparency(kind, transparency):
    image = Image.frombytes("P", (3, 1), bytes([0, 1, 2]))
    image.putpalette([200, 0, 0, 0, 0, 0, 0, 0, 90])
    same(encoded(kind, image, transparency=transparency), [[[200, 0, 0], [255, 255, 255], [0, 0, 90]]])


@pytest.mark.parametrize(
    ("depth", "colour_type", "row", "key"),
    [
        (8, 0, bytes([9, 85]), [9]),
        (8, 2, bytes([9, 8, 7, 85, 85, 85]), [9, 8, 7]),
        (16, 0, struct.pack(">2H", 999, 85 * 257), [999]),
        (16, 2, struct.pack(">6H", 999, 2000, 3000, *[85 * 257] * 3), [999, 2000, 3000]),
        (2, 0, bytes([0b10_01_0000]), [2]),
        (4, 0, bytes([0x25]), [2]),
    ],
)
def test_a_transparent_colour(depth, colour_type, row, key):
    chunk = png_chunk(b"tRNS", struct.pack(f">{len(key)}H", *key))
    same(png_bytes(2, 1, depth, colour_type, [row], before=chunk), as_rgb([[255, 85]]))


def test_grey_and_bilevel():
    grey = picture()[..., 0]
    same(encoded("PNG", grey), as_rgb(grey))
    same(encoded("TIFF", grey > 127, compression="group4"), as_rgb((grey > 127) * 255))


def test_cmyk():
    same(encoded("TIFF", Image.fromarray(picture()).convert("CMYK")), picture())
    orange = pixels_of(encoded("JPEG", Image.new("CMYK", (16, 16), (0, 127, 255, 0)), quality=100))
    assert np.abs(orange.astype(int) - [255, 128, 0]).max() <= 1


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "PPM", None])
@pytest.mark.parametrize("brightest", [255, 0])
def test_sixteen_bit_grey_is_scaled(kind, brightest):
    grey = picture()[..., 0].clip(0, brightest)
    image = Image.fromarray(grey.astype(np.uint16) << 8 | 100)
    same(encoded(kind, image) if kind else image, as_rgb(grey))


def test_sixteen_bit_colour_is_scaled():
    same(png_bytes(48, 32, 16, 2, [(row.astype(int) * 257).astype(">u2").tobytes() for row in picture()]), picture())


@pytest.mark.parametrize(("dtype", "white"), [("f4", 1), ("f4", 255), ("i4", 255), ("i4", 65535), (">u2", 65535)])
def test_other_deep_greys(dtype, white):
    grey = picture()[..., 0]
    same(encoded("TIFF", (grey * (white / 255)).astype(dtype)), as_rgb(grey))


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP"])
def test_an_animation_gives_its_first_frame(kind):
    first, second = numbered_frames(3)[1:]
    same(encoded(kind, first, save_all=True, append_images=[Image.fromarray(second)], lossless=True), first)


def test_a_photo_with_a_second_picture(files):
    same(encoded("MPO", save_all=True, append_images=[Image.new("RGB", (8, 8))]), pixels_of(files["JPEG"]))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "GIF", "WEBP", "TIFF", "BMP"])
def test_bytes_after_the_end_are_harmless(files, kind):
    same(files[kind] + b"trailer " * 20_000, pixels_of(files[kind]))


@pytest.mark.parametrize("share", [0.3, 0.6, 0.95])
@pytest.mark.parametrize("kind", FORMATS)
def test_truncation_is_an_error_whatever_pillow_was_told(tmp_path, monkeypatch, files, kind, share):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    path = tmp_path / "cut"
    path.write_bytes(files[kind][: int(len(files[kind]) * share)])
    with refused("damaged_file" if kind == "JPEG2000" else "truncated_file", path):
        read_image(resolve(path))
    if kind not in ("PPM", "JPEG2000"):
        with refused("truncated_file", path):
            image_header(resolve(path))
    assert ImageFile.LOAD_TRUNCATED_IMAGES is True


def test_threads_are_strict_and_put_the_switches_back(monkeypatch, files):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)

    def read(_):
        same(files["TIFF"], picture())
        with refused("truncated_file"):
            resolve(Image.open(io.BytesIO(b"P6 2 2 255\nshort")))

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(read, range(100)))
    assert (ImageFile.LOAD_TRUNCATED_IMAGES, Image.MAX_IMAGE_PIXELS) == (True, 10)


def test_damaged_pixels(files):
    with refused("damaged_file"):
        read_image(resolve(files["PNG"][:41] + bytes(20) + files["PNG"][61:]))


@seeded
@given(st.sampled_from(["JPEG", "PNG", "GIF", "WEBP", "BMP"]), st.integers(0, 700), st.integers(0, 255))
def test_a_changed_byte_gives_the_headers_size_or_a_row_error(files, kind, at, byte):
    data = bytearray(files[kind])
    data[at] = byte
    source = resolve(data)
    try:
        header = image_header(source)
        if header.width * header.height < 1_000_000:
            assert read_image(source).size == (header.width, header.height)
    except RowError as error:
        assert source.name in error.detail


@seeded
@given(st.sampled_from(["JPEG", "PNG", "GIF", "WEBP", "BMP", "TIFF"]), st.integers(1, 70), st.integers(1, 70))
def test_every_size_is_read_from_the_header(kind, width, height):
    assert image_header(resolve(encoded(kind, picture(width, height)))) == ImageHeader(width, height)


def jpeg_claiming(data, width, height):
    at = data.index(b"\xff\xc0") + 5
    return data[:at] + struct.pack(">HH", height, width) + data[at + 4 :]


def test_two_hundred_megapixels_pass_without_a_warning(files):
    bmp = files["BMP"][:18] + struct.pack("<iiHHI", 16320, 12240, 1, 8, 1) + files["BMP"][34:]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for data in jpeg_claiming(files["JPEG"], 16320, 12240), bmp:
            assert image_header(resolve(data)) == ImageHeader(16320, 12240)


def test_pillows_own_limit_does_not_apply(files, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    assert {read_image(resolve(data)).size for data in files.values()} == {(48, 32)}


@pytest.mark.parametrize("read", [image_header, read_image])
def test_too_many_pixels_are_refused_from_the_header(files, read):
    gif = files["GIF"][:6] + struct.pack("<HH", 60000, 60000) + files["GIF"][10:]
    for data in jpeg_claiming(files["JPEG"], 60000, 60000), png_bytes(60000, 60000, 8, 2, []), gif:
        with refused("too_large", "60000 x 60000", "300,000,000"):
            read(resolve(data))


def test_a_gif_is_measured_without_opening_it_and_grows_to_hold_its_first_frame(monkeypatch):
    data = bytearray(encoded("GIF", disposal=2))
    data[6:10] = struct.pack("<HH", 4, 40)
    assert pixels_of(data).shape == (40, 48, 3)
    monkeypatch.setattr(ImageFile.ImageFile, "__init__", lambda *_: pytest.fail("opened"))
    assert image_header(resolve(data)) == ImageHeader(48, 40)


def test_a_pil_image_has_the_same_limit(monkeypatch):
    monkeypatch.setattr(limits, "MAX_IMAGE_PIXELS", 99)
    with refused("too_large", "10 x 10"):
        resolve(Image.new("RGB", (10, 10)))


@pytest.mark.parametrize("read", [image_header, read_image])
@pytest.mark.parametrize(
    ("data", "cause", "mention"),
    [
        (b"", "empty_file", "empty"),
        (b"BMW makes cars, and this is a note about them.", "not_media", "supported format"),
        (b"\n<!DOCTYPE html><p>Not found", "not_media", "web page"),
        (b"version https://git-lfs.github.com/spec/v1\n", "not_media", "git lfs pull"),
    ],
)
def test_files_that_are_not_images(tmp_path, read, data, cause, mention):
    path = tmp_path / "a.jpg"
    path.write_bytes(data)
    with refused(cause, path, mention):
        read(resolve(path))


def test_a_video_given_as_an_image(tmp_path):
    path = write_video(tmp_path / "a.mp4", numbered_frames(2))
    with refused("video_as_image", path, "`videos`"):
        image_header(resolve(path))


def test_heic_names_its_extra(files, monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with refused("missing_extra", "pip install pillow-heif"):
        image_header(resolve(files["HEIC"]))
