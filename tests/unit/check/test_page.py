"""The report, in a real browser."""

import pytest
from PIL import Image

from tests.browsing import MARKUP, browser, visit  # noqa: F401
from tests.samples import exif
from tests.support import EMBED, chat
from tests.training import row_of


@pytest.fixture
def report(check, visit):  # noqa: F811
    def show(rows, **options):
        check(rows, report="report.html", **options)
        return visit("report.html")

    return show


def test_a_box_lies_on_its_object_in_a_turned_photo(report):
    upright = Image.new("RGB", (280, 560), "white")
    upright.paste("red", (70, 280, 210, 420))
    upright.rotate(90, expand=True).save("photo.jpg", exif=exif(6))
    objects = {"ref": ["square"], "bbox": [[70, 280, 210, 420]]}
    page = report([chat("<image><ref-object>?", "<bbox>", images=["photo.jpg"], objects=objects)], max_pixels=40000)
    assert "280 × 560 → 140 × 280, a grid of 5 × 10, 50 tokens" in page.inner_text("figcaption")
    frame, box = (page.locator(name).bounding_box() for name in (".picture img", ".box"))
    place = [(box["x"] - frame["x"]) / frame["width"], (box["y"] - frame["y"]) / frame["height"]]
    assert [*place, box["height"] / frame["height"]] == pytest.approx([0.25, 0.5, 0.25], abs=0.01)
    page.locator(".box").screenshot(path="box.png")
    red, green, _ = Image.open("box.png").convert("RGB").resize((1, 1), Image.Resampling.BOX).getpixel((0, 0))
    assert red > 220 and green < 40


def test_dataset_text_stays_text(report):
    Image.new("RGB", (56, 56)).save("<i>.png")
    objects = {"ref": [MARKUP], "bbox": [[0, 0, 9, 9]]}
    rows = [
        chat("<image>" + MARKUP, MARKUP, images=["<i>.png"], objects=objects),
        chat("<image>", "A", images=[MARKUP]),
    ]
    page = report(rows, system=MARKUP)
    assert page.title() == "Dataset check" and page.locator("script, i, img[onerror]").count() == 0
    assert page.inner_text("pre .full") == MARKUP + "<|im_end|>"
    assert page.text_content(".box") == MARKUP and "<script>" in page.inner_text("#problems")


def test_text_is_coloured_by_loss_weight_and_the_histogram_holds_every_row(report):
    row = chat("Ask.", "Little.", "Again.", "Much.", "Last.", "Plain.")
    row["messages"][1]["loss_scale"], row["messages"][3]["loss_scale"] = 0.5, 2.0
    page = report([row, *[chat("A?", "B.")] * 4], is_binary_loss_scale=False)
    kinds = {"none": "Ask.", "light": "Little.", "heavy": "Much.", "full": "Plain."}
    spans = [page.locator(f"pre .{kind}", has_text=text) for kind, text in kinds.items()]
    assert len({span.evaluate("node => getComputedStyle(node).backgroundColor") for span in spans}) == 4
    bars = page.locator(".bars div:not([data-rows='0'])").all()
    assert [bar.get_attribute("data-rows") for bar in bars] == ["4", "1"]
    assert bars[0].bounding_box()["height"] == pytest.approx(4 * bars[1].bounding_box()["height"], abs=1)


def test_frames_are_marked_slow_or_fast(report):
    for colour in ("black", "white"):
        Image.new("RGB", (112, 112), colour).save(f"{colour}.png")
    frames = ["black.png", "black.png", "white.png", "white.png"]
    page = report([chat("<video>", "A flash.", videos=[frames])], family="keye_vl_1_5")
    labels = page.locator(".frame span").all_inner_texts()
    assert labels == ["frame 0 slow", "frame 1 fast", "frame 2 slow", "frame 3 fast"]


def test_an_embedding_row_shows_each_side_and_its_tiles(report):
    page = report([row_of(EMBED, "image")], family=EMBED)
    assert page.locator("h4").all_text_contents() == ["anchor", "positive", "negative"]
    assert "tiles and a thumbnail" in page.inner_text("figcaption")


def test_a_receipt_can_be_enlarged(report):
    Image.new("RGB", (560, 1400), "white").save("receipt.png")
    page = report([chat("<image>Total?", "7", images=["receipt.png"])])
    picture = page.locator(".picture img")
    assert picture.bounding_box()["width"] == 260
    picture.click()
    assert picture.bounding_box()["width"] == picture.evaluate("image => image.naturalWidth") == 560
