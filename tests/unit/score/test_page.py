"""The report, in a real browser."""

import pytest
from PIL import Image

from tests.browsing import MARKUP, browser, visit  # noqa: F401
from tests.samples import exif
from tests.scoring import write_replies
from tests.support import CLIP, FRAMES, chat


@pytest.fixture
def report(score, visit):  # noqa: F811
    def show(rows, after, before=None, **options):
        against = before and write_replies("before", before)
        score(rows, predictions=write_replies("after", after), against=against, report="report.html", **options)
        return visit("report.html")

    return show


def test_fixed_broken_and_worst_rows_show_their_differences(report):
    rows = [chat("Which?", f"The total is {number}.50") for number in range(4)]
    rows[0].update(videos=[CLIP, FRAMES], images=["absent.png"])
    before = ["No idea", "The total is 1.50", "The total is 2.50", "Tea"]
    page = report(rows, ["The total is 0.50", "The total is 7.50", "The total is 2.50", ""], before, metric="anls")
    lines = {
        name: [text[-1] for text in page.locator(f"#{name} h3").all_inner_texts()]
        for name in ("fixed", "broke", "worst")
    }
    assert lines == {"fixed": ["1"], "broke": ["2"], "worst": ["4", "2"]}
    assert page.locator(".verdict").first.inner_text() == "after is still wrong on 2 of 4 rows, by anls."
    assert page.locator("section:has(article)").first.get_attribute("id") == "worst"
    assert [page.locator(f"#broke .{kind} mark").all_inner_texts() for kind in ("reply", "reference")] == [["7"], ["1"]]
    assert page.locator(".scores b").all_inner_texts() == ["50.0%", "73.5%", "+23.5"]
    assert page.locator("#fixed .frame").count() == 8 + 3 and "absent.png" in page.inner_text("#fixed figcaption")


def test_a_row_that_is_better_and_still_wrong_is_not_fixed(report):
    page = report([chat("?", '{"a": 1, "b": 2}')], ['{"a": 1, "b": 2, "c": 3}'], ["{}"])
    assert (page.locator("#fixed article").count(), page.locator("#worst article").count()) == (0, 1)


def test_boxes_lie_in_their_places_in_a_turned_photo_small_and_enlarged(report):
    Image.new("RGB", (1600, 800), "white").save("photo.jpg", exif=exif(6))
    objects = {"ref": ["stamp"], "bbox": [[200, 800, 600, 1200]]}
    row = chat("<image>Where?", "<ref-object><bbox>", images=["photo.jpg"], objects=objects)
    page = report([row], ["stamp[(500,100),(1000,600)]"])
    for width in (260, 800, 260):
        frame = page.locator(".picture img").bounding_box()
        assert frame["width"] == width
        for kind, wanted in {"true": [0.25, 0.5, 0.5, 0.25], "predicted": [0.5, 0.1, 0.5, 0.5]}.items():
            box = page.locator(f".box.{kind}").bounding_box()
            found = [box["x"] - frame["x"], box["y"] - frame["y"], box["width"], box["height"]]
            assert [
                value / frame[side] for value, side in zip(found, ["width", "height"] * 2, strict=True)
            ] == pytest.approx(wanted, abs=0.01)
        page.locator(".picture img").click(position={"x": 5, "y": 5})


def test_text_stays_text(report):
    Image.new("RGB", (56, 56)).save("<i>.png")
    objects = {"ref": [MARKUP], "bbox": [[0, 0, 9, 9]]}
    row = chat("<image>" + MARKUP, "<ref-object><bbox>", images=["<i>.png"], objects=objects, kind=MARKUP)
    page = report([row, {**row, "images": [MARKUP]}], ["{{ 7 * 7 }}" + MARKUP + "\ud83d"] * 2, by="kind")
    assert page.title() == "Scores" and page.locator("script, i, img[onerror]").count() == 0
    assert page.inner_text(".reply").startswith("{{ 7 * 7 }}" + MARKUP) and MARKUP in page.inner_text("#scores")
    assert page.text_content(".box.true") == f"true: {MARKUP}" and "<script>" in page.inner_text("#failed")
