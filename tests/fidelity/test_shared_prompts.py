"""A prompt that is computed once for several replies gives what each row gives alone."""

from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from swift.arguments import RLHFArguments
from swift.infer_engine import RequestConfig, TransformersEngine

from swift_ext.bridge.datasets.rewards import REFERENCE, metric_reward
from swift_ext.bridge.templates.encoded import row_plan
from swift_ext.bridge.training.completions import CompletionTemplate, PlannedSample
from swift_ext.bridge.training.grpo_arguments import check_grpo
from swift_ext.bridge.training.preference import PairCollator
from swift_ext.bridge.training.prompts import PromptTemplate
from swift_ext.bridge.training.rollouts import roll_out
from swift_ext.errors import RowError, SetupError
from swift_ext.modeling.loss import Scoring
from swift_ext.runner.media import MediaLoader, MediaStore
from swift_ext.runner.prefixes import Tokens, common_start
from tests.support import ANSWERING, FRAMES, QWEN, WIDE, assert_same, chat, forward, load, mixed_rows, template_for

KEYE = "keye_vl"


def sample(model, template, prompts, counts, share=True, **options):
    """The choices of `counts` completions for each prompt, under one seed."""
    repeated = [prompt for prompt, count in zip(prompts, counts, strict=True) for _ in range(count)]
    request = RequestConfig(**{"max_tokens": 4, "temperature": 1.0, "top_k": -1, "top_p": 1.0, **options})
    engine = TransformersEngine(model, template=template)
    torch.manual_seed(0)
    outputs = roll_out(engine, model.eval(), repeated, request, MediaStore(MediaLoader(template.preparer)), share)
    return [output.response.choices[0] for output in outputs]


def scored(model, template, batch):
    return forward(model, template, {**batch, "labels": None}, scoring=Scoring()).logps


def from_full_logits(model, template, batch):
    logits, wanted = forward(model, template, batch).logits[:, :-1], batch["labels"][:, 1:]
    return logits[wanted >= 0].log_softmax(-1).gather(1, wanted[wanted >= 0][:, None])[:, 0]


@pytest.mark.parametrize("family", [*ANSWERING, *QWEN])
def test_rollouts_and_their_scores_are_those_of_separate_rows(family):
    model, processor = load(family)
    template = template_for(processor)
    prompter, counts = PromptTemplate.of(template, ()), [2, 3, 1, 2]
    prompts = [prompter.prompt(row, index) for index, row in enumerate(mixed_rows(family))]
    repeated = [prompt for prompt, count in zip(prompts, counts, strict=True) for _ in range(count)]

    completions = [choice.token_ids for choice in sample(model, prompter, prompts, counts)]
    assert completions == [choice.token_ids for choice in sample(model, prompter, prompts, counts, share=False)]

    # A media pad token in the middle of a completion, and a completion that is only an end token.
    completions[2].insert(1, template.preparer.pad_ids[0])
    completions[3] = [template.tokenizer.pad_token_id]
    samples = [
        PlannedSample([], planned=p, response_token_ids=ids) for p, ids in zip(repeated, completions, strict=True)
    ]
    batches = []
    for shares in (True, False):
        batcher = CompletionTemplate.of(
            template, MediaStore(MediaLoader(template.preparer), tower_outputs=None), shares, one_reply=True
        )
        batches.append(batcher.data_collator([batcher.encode(each.to_template_dict()) for each in samples]))
    shared, plain = batches
    assert [row[row >= 0].tolist() for row in shared["labels"]] == completions
    assert shared["layout"].slots <= sum(len(prompt.plan) for prompt in prompts) + sum(map(len, completions))
    with torch.no_grad():
        assert_same(scored(model, template, shared), from_full_logits(model, template, plain), 3e-5)


def test_rollouts_ignore_the_checkpoints_sampling_and_keep_every_sampled_token():
    model, processor = load(KEYE)
    model.generation_config.update(do_sample=True, top_k=1, min_p=0.99, suppress_tokens=list(range(200)))
    prompter = PromptTemplate.of(template_for(processor), ())
    prompts = [prompter.prompt(chat("Hi"), 0)]
    choices = sample(model, prompter, prompts, [1500], max_tokens=2, temperature=50.0)

    first = Counter(choice.token_ids[0] for choice in choices)
    assert len(first) > 200
    pad = prompter.tokenizer.pad_token_id
    empty = [choice for choice in choices if choice.token_ids == [pad]]
    assert len(empty) == first[pad] > 0
    assert {(choice.message.content, choice.finish_reason) for choice in empty} == {("", "stop")}
    assert (
        len({choice.token_ids[0] for choice in sample(model, prompter, prompts, [50], top_k=2, temperature=50.0)}) == 2
    )


@pytest.mark.parametrize("family", [*ANSWERING, *QWEN])
def test_pairs_score_as_separate_rows(family):
    model, processor = load(family)
    rows = [{**row, "rejected_response": "Not so."} for row in mixed_rows(family)]
    rows.append({**chat("Is <image> first?", "Yes.", images=[FRAMES[0]]), "rejected_images": [FRAMES[1]]})
    rows[-1]["rejected_response"] = "Yes. Quite."
    template = template_for(processor, mode="rlhf")
    encoded = [template.encode(row) for row in rows]
    sides = zip(*(template._fetch_inputs_startswith(encoded, side) for side in ("chosen_", "rejected_")), strict=True)
    plain = template._data_collator([row for pair in sides for row in pair])
    shared = PairCollator(template)([template.encode(row) for row in rows])
    assert len(shared["media"].items) == len(plain["media"].items) / 2 + 1
    with torch.no_grad():
        assert_same(scored(model, template, shared), from_full_logits(model, template, plain), 3e-5)


def test_a_common_prefix_ends_before_other_media_and_leaves_each_row_a_token():
    template = template_for(KEYE)
    first, second = (row_plan(template.plan(chat("Is <image> it?", "Yes.", images=[each]))) for each in FRAMES[:2])
    assert first.ids == second.ids
    assert common_start([Tokens.of(first), Tokens.of(second)]) == first.spans[0].start
    assert common_start([Tokens.of(first), Tokens.of(first)]) == len(first) - 1


BOXED = {
    **chat("<image>Find <ref-object>.", "<bbox>", images=[WIDE]),
    "objects": {"ref": ["it"], "bbox": [[0, 0, 0.5, 1]]},
}
BOXED["objects"]["bbox_type"] = "norm1"


@pytest.mark.parametrize(
    "name, row, completions, rewards",
    [
        ("exact", chat("Which?", solution="7"), ["7", "1", ""], [1, 0, 0]),
        ("exact", chat("Which?", "1", solution="7"), ["<think>1</think>7", "1"], [1, 0]),
        ("anls", chat("Where?", "cafe"), ["cafe", "cafx", "moon"], [1, 0.75, 0]),
        ("cer", chat("Where?", "cafe"), ["cafe", "cafx", "a long way off"], [1, 0.75, 0]),
        ("json", chat("Read.", '{"a": 1, "b": 2}'), ['{"b": 2, "a": 1}', '{"a": 1}', "no"], [1, 0.5, 0]),
        ("iou", BOXED, ["(0,0),(500,1000)", "(0,0),(1000,1000)", "none"], [1, 0.5, 0]),
    ],
)
def test_metrics_reward_against_the_rows_solution_reply_or_boxes(name, row, completions, rewards):
    prompt = PromptTemplate.of(template_for(KEYE), [name]).prompt(row, 0)
    references = {REFERENCE: [prompt.reference] * len(completions)}
    assert metric_reward(name)(completions, **references) == pytest.approx(rewards)


@pytest.mark.parametrize(
    "reward, row, cause",
    [
        ("exact", chat("Which?"), "no_reference"),
        ("json", chat("Which?", "No JSON."), "no_reference"),
        ("format", {"messages": [{"role": "assistant", "content": "7"}]}, "malformed_row"),
    ],
)
def test_a_row_that_can_earn_no_reward_is_refused(reward, row, cause):
    with pytest.raises(RowError, match=cause):
        PromptTemplate.of(template_for(KEYE), [reward]).plan(row)


@pytest.mark.parametrize(
    "flags, message",
    [
        ({"streaming": True}, "--streaming is not"),
        ({"packing": True}, "--packing is not"),
        ({"temperature": 0}, "--temperature 0 is not"),
        ({"ds3_gather_for_generation": False}, "--ds3_gather_for_generation false is not"),
        ({"reward_funcs": ["exact", "exakt"]}, "no reward 'exakt'. Choose from exact, anls"),
    ],
)
def test_options_that_grpo_cannot_honour_are_refused_by_name(flags, message):
    defaults = {name: getattr(RLHFArguments, name, []) for name in RLHFArguments.__dataclass_fields__}
    check_grpo(SimpleNamespace(**defaults))
    with pytest.raises(SetupError, match=message):
        check_grpo(SimpleNamespace(**{**defaults, **flags}))
