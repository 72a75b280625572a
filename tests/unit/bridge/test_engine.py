"""ms-swift's engine with our models: weights that change, adapters, failures, and clients that leave."""

import asyncio
import gc
import threading
from contextlib import closing
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from swift.infer_engine import TransformersEngine

from swift_ext import RowError, SetupError
from tests.engines import NO_REUSE, Rig, assert_same_answer, greedy, write_adapter, write_picture, write_undecodable
from tests.support import EMBED, GENERATIVE, TALL, WIDE, assert_same, chat, checkpoint, load, template_for

FAMILY = "keye_vl"
ROW = chat("<image>What is it?", images=[WIDE])
ENDLESS = 1000

# ms-swift makes a coroutine for a client before it finds that the client's event loop has closed.
pytestmark = pytest.mark.filterwarnings("ignore:coroutine 'Queue.put' was never awaited")


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    return write_adapter(tmp_path_factory.mktemp("tuned"), FAMILY, 0)


def within_deadline(work):
    """A hang fails the test, and not the run."""
    outcome = []

    def run():
        try:
            outcome.append(work())
        except BaseException as error:
            outcome.append(error)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(120)
    assert outcome, "It hangs."
    return outcome[0]


def one_value(model):
    with torch.no_grad():
        model.get_base_model().projectors[0].linear_2.bias[1] += 5


def through_data(model):
    for parameter in model.get_base_model().tower.parameters():
        parameter.data.mul_(1.1)


def rescale(model):
    for module in model.modules():
        if hasattr(module, "scale_layer"):
            module.scale_layer(2)


CHANGES = {
    "one value": one_value,
    "through .data": through_data,
    "adapter off": lambda model: model.base_model.disable_adapter_layers(),
    "adapter scaled": rescale,
    "adapter unloaded": lambda model: model.unload(),
    "adapter merged": lambda model: model.merge_adapter(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_nothing_outlives_a_change_of_weights(change, adapter):
    rig, fresh = (Rig(FAMILY, env, adapters=[adapter.path]) for env in (None, NO_REUSE))
    rig.ask(ROW)
    assert rig.reused(rig.ask(ROW))
    for each in (rig, fresh):
        CHANGES[change](each.engine.model)
    found = rig.ask(ROW)
    assert not rig.reused(found) and rig.patches
    assert_same_answer(found, fresh.ask(ROW))


def test_a_trainers_engine_keeps_no_history():
    model, processor = load(FAMILY)
    assert TransformersEngine(model, template=template_for(processor)).prefix_cache is None


def test_a_file_that_changes_is_seen_again(tmp_path):
    rig, row = Rig(FAMILY), chat("<image>What is it?", images=[write_picture(tmp_path / "a.png", 0)])
    rig.ask(row)
    write_picture(tmp_path / "a.png", 1)
    assert_same_answer(rig.ask(row), Rig(FAMILY, NO_REUSE).ask(row))


def test_the_cap_holds_and_answers_stay():
    rig, fresh = Rig(FAMILY, {"SWIFT_EXT_CHAT_REUSE_GB": 2e-5}), Rig(FAMILY, NO_REUSE)
    for image in (WIDE, TALL, WIDE, WIDE):
        row = chat("Look. <image>" + "What is it? " * 20, images=[image])
        found = rig.ask(row)
        assert_same_answer(found, fresh.ask(row))
        assert 0 < rig.engine.prefix_cache.size <= 20_000
    assert 0 < rig.reused(found) < found.usage.prompt_tokens - 1


@pytest.mark.parametrize("name", ["SWIFT_EXT_CHAT_REUSE", "SWIFT_EXT_CHAT_REUSE_GB"])
def test_a_bad_setting_is_named(name):
    with pytest.raises(SetupError, match=f"{name} must be"):
        Rig(FAMILY, {name: "maybe"})


@pytest.mark.parametrize("family", GENERATIVE)
def test_named_adapters_equal_their_merged_models(family, tmp_path):
    """With a LoRA in the tower, alone, in a batch and with beams."""
    named = [write_adapter(tmp_path / name, family, seed) for seed, name in enumerate("ab")]
    rig, rows = Rig(family, max_batch_size=2), [ROW, chat("<image>And this?", images=[TALL])]
    for request in (*named, None, named[0]):
        merged = Rig(family, NO_REUSE, max_batch_size=2)
        if request:
            PeftModel.from_pretrained(merged.model, request.path).merge_and_unload()
        for given, config in ((rows[:1], greedy()), (rows, greedy()), (rows[:1], greedy(num_beams=2, logprobs=False))):
            found = rig.engine.infer(given, config, adapter_request=request)
            for pair in zip(found, merged.engine.infer(given, config), strict=True):
                assert_same_answer(*pair)


def test_an_unnamed_adapter_stays_on_beside_a_named_one(adapter, tmp_path):
    rig = Rig(FAMILY, adapters=[adapter.path])
    before = rig.ask(ROW)
    rig.ask(ROW, write_adapter(tmp_path / "other", FAMILY, 1))
    assert_same_answer(rig.ask(ROW), before)


def test_the_embedder_takes_named_adapters(tmp_path):
    request = write_adapter(tmp_path / "tuned", EMBED, 0)

    def engine(merge):
        model, processor = load(EMBED)
        if merge:
            PeftModel.from_pretrained(model, request.path).merge_and_unload()
        return TransformersEngine(model, template=template_for(processor, mode="transformers"))

    served = engine(merge=False)
    for asked in (request, None):
        found = served.infer([ROW], adapter_request=asked)[0].data[0].embedding
        assert_same(found, engine(merge=asked).infer([ROW])[0].data[0].embedding)


@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_file_fails_only_its_own_request(stream, tmp_path):
    rig = Rig(FAMILY, max_batch_size=2)
    bad = chat("<image>What is it?", images=[write_undecodable(tmp_path / "bad.png")])
    # The worker starts once both are in the queue, so that they share a batch.
    rig.engine._task_thread = "not yet"

    async def text(row):
        result = await rig.engine.infer_async(row, greedy(stream=stream))
        if stream:
            return "".join([chunk.choices[0].delta.content async for chunk in result])
        return result.choices[0].message.content

    async def both():
        answers = asyncio.gather(text(bad), text(ROW), return_exceptions=True)
        while rig.engine._queue.qsize() < 2:
            await asyncio.sleep(0)
        rig.engine._start_infer_worker()
        return await answers

    error, reply = within_deadline(lambda: asyncio.run(both()))
    assert isinstance(error, RowError) and Path(bad["images"][0]).name in str(error)
    assert reply == asyncio.run(text(ROW))


@pytest.mark.parametrize("calls", [1, 3])
def test_a_stream_that_fails_ends_with_the_error(calls, adapter):
    rig, fresh = Rig(FAMILY), Rig(FAMILY, NO_REUSE)

    def fail(length):
        if len(rig.fed) == calls:
            raise ArithmeticError("broken")

    with closing(rig.ask(ROW, adapter, stream=True)) as stream:
        hook = rig.steer(fail)
        assert isinstance(within_deadline(lambda: list(stream)), ArithmeticError)
    hook.remove()
    for request in (None, adapter):
        assert_same_answer(rig.ask(ROW, request), fresh.ask(ROW, request))


def test_running_out_of_memory_frees_the_history():
    rig = Rig(FAMILY)
    rig.ask(ROW)

    def fail(length):
        raise torch.OutOfMemoryError

    rig.steer(fail)
    with pytest.raises(torch.OutOfMemoryError):
        rig.ask(ROW)
    assert rig.engine.prefix_cache.size == 0


def close_iterator(rig):
    with closing(rig.ask(ROW, stream=True, max_tokens=ENDLESS, logprobs=False)) as stream:
        next(stream)


def end_loop(rig):
    async def read_one():
        await anext(await rig.engine.infer_async(ROW, greedy(stream=True, max_tokens=ENDLESS, logprobs=False)))

    asyncio.run(read_one())


def never_read(rig):
    asyncio.run(rig.engine.infer_async(ROW, greedy(stream=True, max_tokens=ENDLESS, logprobs=False)))
    gc.collect()


def cancel(rig):
    async def give_up():
        task = asyncio.create_task(rig.engine.infer_async(ROW, greedy(max_tokens=ENDLESS, logprobs=False)))
        while not rig.fed:
            await asyncio.sleep(0.001)
        task.cancel()

    asyncio.run(give_up())


@pytest.mark.parametrize("leave", [close_iterator, end_loop, never_read, cancel])
def test_generation_stops_when_the_client_leaves(leave):
    rig = Rig(FAMILY)
    (newline,) = rig.template.tokenizer.encode("\n")
    rig.steer(lambda length: newline)
    leave(rig)
    # The one worker takes this up only after the first request.
    after = within_deadline(lambda: list(rig.engine.infer([chat("Next.")], greedy(stream=True))[0]))
    assert after[-1].usage.completion_tokens == 6
    assert len(rig.fed) < ENDLESS


def test_an_engine_can_be_made_from_a_checkpoints_path():
    engine = TransformersEngine(str(checkpoint(FAMILY)), torch_dtype=torch.float32, device_map="cpu")
    assert_same_answer(engine.infer([ROW], greedy())[0], Rig(FAMILY).ask(ROW))
