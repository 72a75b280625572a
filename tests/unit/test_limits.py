"""What `Limits` remembers of the user's choices."""

import json

from PIL import Image

from swift_ext import limits, media
from tests.support import load, template_for


def test_a_limit_set_to_its_default_holds_for_listed_frames_and_is_remembered(tmp_path):
    """Keye-VL Preview gives listed frames the image limits until a video limit is set."""
    tokenizer = load("keye_vl", load_model=False)[1]
    Image.new("1", (1920, 1080)).save(tmp_path / "frame.png")
    clip = (media.resolve(str(tmp_path / "frame.png")),) * 2

    def area(template):
        width, height = template.preparer.plan_video(clip).sizes[0]
        return width * height

    default = 768 * 28 * 28
    trained, served = template_for(tokenizer, {"VIDEO_MAX_PIXELS": default}), template_for(tokenizer, {})
    unset = area(served)
    assert area(trained) <= default < unset

    limits.write_saved(tmp_path, trained.preparer.limits)
    assert area(served.for_checkpoint(tmp_path)) == area(trained)
    assert area(served) == unset

    # A file that does not say what was given holds every limit, and only those off their default count as set.
    saved = json.loads((tmp_path / limits.SAVED_FILE).read_text())
    del saved["given"]
    for value, expected in ((default, unset), (default - 1, area(trained))):
        saved["limits"]["video_max_pixels"] = value
        (tmp_path / limits.SAVED_FILE).write_text(json.dumps(saved))
        assert area(served.for_checkpoint(tmp_path)) == expected
