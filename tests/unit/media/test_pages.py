"""Pages of PDFs and TIFFs."""

import hashlib
import io

import numpy as np
import pypdfium2
import pytest
from PIL import Image, TiffImagePlugin

from swift_ext import RowError, media
from swift_ext.data.entries import MediaEntry
from swift_ext.data.pages import take_page_column
from swift_ext.media import limits
from tests.documents import filled, pdf, written

COLOURS = [(255, 0, 0), (0, 255, 0), (0, 0, 255)]
THREE = pdf(filled(1, 0, 0), filled(0, 1, 0), filled(0, 0, 1))


def tiff(**options):
    first, *rest = (Image.new("RGB", (20 + 10 * index, 16), colour) for index, colour in enumerate(COLOURS))
    first.save(file := io.BytesIO(), "TIFF", save_all=True, append_images=rest, **options)
    return file.getvalue()


def refusal(value):
    with pytest.raises(RowError) as caught:
        media.image_header(media.resolve(value))
    return caught.value


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize(
    "data",
    [THREE, b"\r\n" + THREE + b"\0" * 99, tiff(), tiff(compression="tiff_lzw"), tiff(big_tiff=True)],
    ids=["pdf", "padded", "tiff", "lzw", "big"],
)
def test_each_page_is_an_image_of_its_own(data, on_disk, tmp_path):
    (path := tmp_path / "document").write_bytes(data)
    whole = media.resolve(path if on_disk else data)
    pages = [media.resolve({"path": whole, "page": page}) for page in (1, "2", 3.0)]
    assert [media.read_image(page).getpixel((5, 5)) for page in pages] == COLOURS
    assert all(media.read_image(page).size == media.image_header(page).full_size for page in pages) != (b"%PDF" in data)
    assert media.page_count(whole) == len({media.digest(page) for page in pages}) == 3
    assert media.digest(whole) == hashlib.sha256(data).hexdigest()
    assert "has 3 pages" in (error := refusal(whole)).detail and '"page": 2' in error.remedy
    assert "page 4" in refusal({"path": whole, "page": 4}).detail


@pytest.mark.parametrize("page", [0, -1, 1.5, "two", True, "1-2", [1], "9" * 5000])
def test_a_page_that_is_no_number_from_one(page):
    assert refusal({"bytes": THREE, "page": page}).cause == "bad_page"


def test_a_thumbnail_is_no_page():
    with TiffImagePlugin.AppendingTiffWriter(file := io.BytesIO()) as writer:
        for side, subfile_type in ((4, 1), (32, 0), (8, 1)):
            Image.new("L", (side, side)).save(writer, "TIFF", tiffinfo={254: subfile_type})
            writer.newFrame()
        data = file.getvalue()
    assert media.read_image(media.resolve(data)).size == (32, 32)


def test_a_page_is_drawn_at_the_size_asked_for_as_pypdfium2_draws_it():
    data = pdf(written("Total 12.50") + " " + filled(1, 0.5, 0, "0 0 50 20"))
    drawn = media.read_image(media.resolve(data), (600, 300))
    assert np.array_equal(drawn, pypdfium2.PdfDocument(data)[0].render(scale=3).to_pil().convert("RGB"))
    stretched = media.read_image(media.resolve(data), (100, 200))
    assert [stretched.getpixel(at) for at in ((24, 161), (26, 161), (24, 159))] == [(255, 128, 0), *[(255,) * 3] * 2]


def test_a_page_is_cropped_and_turned_as_a_viewer_shows_it():
    source = media.resolve(pdf(filled(1, 0, 0, "100 0 10 10"), page="/CropBox [100 0 200 50] /Rotate 90"))
    header, picture = media.image_header(source), media.read_image(source)
    assert (header.width, header.height) == picture.size == (50, 100)
    assert picture.getpixel((5, 5)) == COLOURS[0]


def test_what_was_typed_into_a_form_shows():
    def ink(value):
        field = f"<< /Subtype /Widget /FT /Tx /T (a) /V ({value}) /Rect [10 10 190 60] /F 4 /DA (/Helv 24 Tf 0 g) >>"
        form = "/AcroForm << /Fields [3 0 R] /NeedAppearances true >>"
        data = pdf("", page="/Annots [3 0 R]", catalog=form, extra=[field])
        return (np.asarray(media.read_image(media.resolve(data))) < 100).sum()

    assert ink("") == 0 < ink("Ann Lee")


LOCK = f"<< /Filter /Standard /V 1 /R 2 /P -4 /O <{'ab' * 32}> /U <{'cd' * 32}> >>"


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (THREE[:-200], "truncated_file"),
        (THREE + b"9 0 obj\n<< /Length", "truncated_file"),
        (tiff()[:-2200], "truncated_file"),
        (b"%PDF-1.4\nnothing\n%%EOF", "damaged_file"),
        (pdf("", trailer="/Encrypt 3 0 R /ID [<00> <00>]", extra=[LOCK]), "locked_file"),
        (pdf("", box=(0, 0, 14400, 14400)), "too_large"),
        (pdf(*[""] * 6), "too_large"),
    ],
    ids=["cut", "cut update", "cut tiff", "damaged", "locked", "huge page", "many pages"],
)
def test_a_document_that_cannot_be_used_is_refused_from_its_header(data, cause, monkeypatch):
    monkeypatch.setattr(limits, "MAX_PAGES", 5)
    assert refusal({"bytes": data, "page": 1}).cause == cause


def page(path, number):
    return {"path": path, "page": number}


@pytest.mark.parametrize(
    ("row", "images"),
    [
        ({"images": "a.pdf", "page": "2"}, [page("a.pdf", "2")]),
        ({"path": "a.PDF", "Page": 2}, [page("a.PDF", 2)]),
        ({"images": ["a.tif"], "page": "[1, 3]"}, [page("a.tif", 1), page("a.tif", 3)]),
        ({"images": ["a.png", "b.pdf"], "page": 2}, ["a.png", page("b.pdf", 2)]),
        ({"images": [{"bytes": THREE, "path": None}], "page": 2}, [{"bytes": THREE, **page(None, 2)}]),
        ({"images": [{"path": "a.pdf", "max_pixels": 9}], "page": 2}, [{**page("a.pdf", 2), "max_pixels": 9}]),
        ({"images": [page("a.pdf", 1)], "page": 2}, [page("a.pdf", 1)]),
        ({"images": "scan-7.png", "page": 7}, "scan-7.png"),
        ({"pdf": "a.pdf", "page": " "}, "a.pdf"),
    ],
)
def test_the_page_column(row, images):
    take_page_column(row)
    assert row["images"] == images


def test_a_part_names_its_page():
    assert MediaEntry.of({"type": "image", "image": "a.pdf", "page": 2}) == MediaEntry(page("a.pdf", 2))
