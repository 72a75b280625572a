"""The frozen tower's disk cache: what its key covers, and what it survives."""

import errno
import fcntl
import os
import shutil
import threading
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from swift_ext import media
from swift_ext.demo import miniature
from swift_ext.modeling.caches import features
from swift_ext.modeling.caches.features import FeatureCache, tower_fingerprint
from swift_ext.modeling.speedups.tower import CachedFeatures
from swift_ext.runner.media import MediaLoader
from tests.support import QWEN, SMOL, TALL, WIDE, assert_same, chat, forward, load, mixed_rows, template_for

ENTRY = torch.arange(1000.0).view(250, 4)


def key(number):
    return f"{number:064x}"


def filled(folder, numbers, cap=10**9):
    cache = FeatureCache(folder, "tower", cap)
    cache.put({key(number): ENTRY + number for number in numbers})
    cache.flush()
    return cache


def stored(*numbers):
    """The names of these entries' files."""
    return sorted(FeatureCache("", "tower", 0).key(key(number)) for number in numbers)


def entries(folder):
    return sorted(Path(folder).rglob("*.safetensors"))


def loaded_batch(template, rows, loader):
    return template.data_collator([template.loaded(template.examples(row)[0], loader) for row in rows])


def test_a_hit_skips_decoding_and_the_tower(tmp_path, monkeypatch):
    model, processor = load("keye_vl_1_5")
    template = template_for(processor)
    cache = model.vision_stage.store = FeatureCache(tmp_path, "tower", 10**9)
    loader = MediaLoader(template.preparer, cache)
    model.tower.requires_grad_(False)
    model.projectors[0].requires_grad_(False)
    expected = forward(model, template, loaded_batch(template, mixed_rows(), loader)).logits
    cache.flush()
    for reader in ("read_image", "read_frames"):
        monkeypatch.delattr(media, reader)
    monkeypatch.setattr(model.tower, "forward", None)
    assert_same(forward(model, template, loaded_batch(template, mixed_rows(), loader)).logits, expected, 0)


def test_the_cache_needs_a_frozen_tower_and_can_be_switched_off(tmp_path):
    (model, processor), other = load("keye_vl"), load("keye_vl")[0]
    template = template_for(processor)
    loader = MediaLoader(template.preparer)
    cache = CachedFeatures(model, loader, tmp_path, 10**9, [other])
    assert "the tower is trainable" in cache.switch_on()
    model.tower.requires_grad_(False)
    next(other.tower.parameters()).data += 1
    assert "has another tower" in cache.switch_on()
    other.load_state_dict(model.state_dict())
    assert cache.switch_on() == ""

    def patches_computed():
        before = model.vision_stage.patches
        forward(model.eval(), template, loaded_batch(template, [chat("<image>", "A", images=[WIDE])], loader))
        return model.vision_stage.patches - before

    plain = patches_computed()
    model.vision_stage.store.flush()
    assert patches_computed() < plain
    cache.switch_off()
    assert patches_computed() == plain and model.vision_stage.store is None


def test_the_key_covers_content_preprocessing_weights_and_dtype(tmp_path):
    model, processor = load("keye_vl")
    image = shutil.copy(WIDE, tmp_path / "image.png")

    def name(env=None, path=image):
        template = template_for(processor, env)
        cache = FeatureCache(tmp_path, tower_fingerprint(model.vision_encoder().tower_tensors(), ""), 1)
        batch = loaded_batch(
            template, [chat("<image>", "A", images=[str(path)])], MediaLoader(template.preparer, cache)
        )
        return cache.key(batch["media"].items[0].key)

    names = [name(), name({"MIN_PIXELS": 50000})]
    assert name(path=WIDE) == names[0]
    shutil.copy(TALL, image)
    names.append(name())
    model.tower.vision_model.post_layernorm.bias.data[3] += 1e-6
    names.append(name())
    model.bfloat16()
    assert len({*names, name()}) == 5


@pytest.mark.parametrize("damage", ["empty", "cut", "flipped", "swapped"])
def test_a_damaged_entry_is_a_miss_and_is_replaced(tmp_path, caplog, damage):
    cache = filled(tmp_path, [1, 2])
    path, other = (next(tmp_path.rglob(f"{stored(number)[0]}.*")) for number in (1, 2))
    data = path.read_bytes()
    flipped = data[:-50] + bytes([data[-50] ^ 1]) + data[-49:]
    path.write_bytes({"empty": b"", "cut": data[:-9], "flipped": flipped, "swapped": other.read_bytes()}[damage])
    assert cache.get(key(1)) is None
    assert "damaged" in caplog.text
    assert torch.equal(filled(tmp_path, [1]).get(key(1)), ENTRY + 1)


def test_the_cap_holds_and_only_earlier_runs_entries_make_way(tmp_path, caplog):
    filled(tmp_path, range(10), cap=13000)
    assert [path.stem for path in entries(tmp_path)] == stored(0, 1, 2)
    assert "cap" in caplog.text
    for path in entries(tmp_path):
        os.utime(path, (0, 0))
    later = FeatureCache(tmp_path, "tower", 13000)
    assert later.get(key(1)) is not None
    later.put({key(number): ENTRY for number in (5, 6, 7)})
    later.flush()
    assert [path.stem for path in entries(tmp_path)] == stored(1, 5, 6)


def test_a_full_disk_stops_only_the_writing(tmp_path, monkeypatch, caplog):
    def half_written(path, data, write=Path.write_bytes):
        write(path, data[:100])
        raise OSError(errno.ENOSPC, "No space left on device")

    filled(tmp_path, [1])
    monkeypatch.setattr(Path, "write_bytes", half_written)
    cache = filled(tmp_path, [2, 3])
    assert caplog.text.count("No space left") == 1
    assert [path.stem for path in tmp_path.glob("v1/*/*")] == stored(1)
    assert cache.get(key(1)) is not None


def test_an_overflow_is_not_stored(tmp_path):
    cache = FeatureCache(tmp_path, "tower", 10**9)
    cache.put({key(1): ENTRY / 0})
    cache.flush()
    assert not entries(tmp_path)


def test_a_forked_worker_does_not_keep_the_lock(tmp_path):
    """A copy of the descriptor is what a fork leaves in the worker."""
    cache = FeatureCache(tmp_path, "tower", 10**6)
    cache.folder.mkdir()
    with cache._locked() as counter:
        inherited = os.dup(counter.fileno())
        counter.write("12")
    with open(cache.folder / "size") as other:
        fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
        assert other.read() == "12"
    os.close(inherited)


@pytest.mark.parametrize("family", ["keye_vl_1_5", "nemotron_nano_vl", SMOL, *QWEN[:2]])
def test_frozen_projectors_store_their_smaller_output_and_older_entries_still_hit(tmp_path, family):
    # The projector of Keye's reference checkpoint writes as many values as it reads.
    model, processor = load(family, miniature.build(family, tmp_path / "model") if "keye" in family else None)
    template, rows = template_for(processor), mixed_rows(family)
    loader = MediaLoader(template.preparer)
    expected = forward(model.eval(), template, loaded_batch(template, rows, loader)).logits

    def run(some_rows):
        """The payloads and logits of one job's batch, and whether its new files have the size that it foresaw."""
        cache, before = CachedFeatures(model, loader, tmp_path, 10**9), entries(tmp_path)
        assert cache.switch_on() == ""
        batch = loaded_batch(template, some_rows, loader)
        logits = forward(model, template, batch).logits
        cache.switch_off()
        fresh = {item.key: item.span.media.tokens for item in batch["media"].items if item.payload == "pixels"}
        written = sum(load_file(path)["features"].nbytes for path in entries(tmp_path) if path not in before)
        assert written == cache.token_bytes * sum(fresh.values())
        return {item.payload for item in batch["media"].items}, logits, cache.token_bytes

    model.requires_grad_(False).projectors[0].requires_grad_(True)
    of_the_tower = run(rows[:2])[2]
    model.requires_grad_(False)
    assert run(rows[:3])[2] < of_the_tower
    for payloads in ({"features", "projected", "pixels"}, {"features", "projected"}):
        held, logits, _ = run(rows)
        assert held == payloads
        assert_same(logits, expected)
    next(model.projectors[0].parameters()).data += 1
    assert run(rows)[0] == {"features", "pixels"}


def test_a_slow_disk_makes_no_step_wait(tmp_path, monkeypatch, caplog):
    cache, disk_is_free = FeatureCache(tmp_path, "tower", 10**9), threading.Event()
    monkeypatch.setattr(features, "MOST_PENDING_BYTES", 2 * ENTRY.nbytes)
    monkeypatch.setattr(cache, "_write", lambda *each, write=cache._write: disk_is_free.wait(20) and write(*each))
    for number in range(9):
        cache.put({key(number): ENTRY})
    disk_is_free.set()
    cache.flush()
    assert [path.stem for path in entries(tmp_path)] == stored(0, 1)
    assert caplog.text.count("slower than training") == 1


def test_the_folder_grows_only_by_what_the_disk_can_spare(tmp_path):
    cache = filled(tmp_path, [1, 2])
    cache.limit_growth(5000)
    cache.put({key(number): ENTRY for number in (3, 4, 5)})
    cache.flush()
    assert [path.stem for path in entries(tmp_path)] == stored(1, 2, 3)
