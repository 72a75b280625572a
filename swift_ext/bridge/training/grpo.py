"""GRPO for our models: planned prompts, on-policy rollouts, and with sharing each prompt computed once.

A *group* is the completions of one row. Rewards, advantages and the loss stay ms-swift's.
"""

from __future__ import annotations

import copy
import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from itertools import groupby, product

from accelerate.utils import gather_object
from datasets import Dataset
from peft import get_peft_model_state_dict
from swift.infer_engine import RequestConfig
from swift.infer_engine.protocol import RolloutInferRequest, RolloutOutput
from swift.rl_core.data import GRPOBatch
from swift.rlhf_trainers import GRPOConfig
from swift.template import Messages
from torch import Tensor, nn
from trl.trainer.utils import RepeatSampler, disable_dropout_in_model

from swift_ext.bridge.datasets.planned import survey_of
from swift_ext.bridge.datasets.rewards import is_metric, metric_reward
from swift_ext.bridge.datasets.skipping import skipped_on_all_ranks
from swift_ext.bridge.patches import family_of
from swift_ext.bridge.serving.vllm_backend import refuse_dropped
from swift_ext.bridge.templates.chat import ChatTemplate
from swift_ext.bridge.training.completions import CompletionTemplate, PlannedSample
from swift_ext.bridge.training.prompts import INDEX, GroupPrompt, Prompts, PromptTemplate, Row
from swift_ext.bridge.training.rollouts import roll_out
from swift_ext.bridge.training.sharing import Sharing
from swift_ext.errors import RowError, SetupError
from swift_ext.modeling.loss import Scoring
from swift_ext.runner.collate import Batch
from swift_ext.runner.logprobs import score_rows
from swift_ext.runner.media import MediaLoader, MediaStore
from swift_ext.swapping import swapped

logger = logging.getLogger("swift_ext")

MOST_STAND_INS = 100
FLAT_BATCHES = 10
"""After this many batches in a row without any advantage, the run says that it learns nothing."""


class _EpochSampler(RepeatSampler):
    """trl's order depends on how many epochs this process has run, so a resumed run would repeat the first."""

    def set_epoch(self, epoch: int) -> None:
        if self.shuffle:
            self.generator.manual_seed(self.seed + epoch * 1_000_003)


class Grpo(Sharing):
    """For ms-swift's `GRPOTrainer`."""

    def __init__(
        self,
        *arguments: object,
        args: GRPOConfig,
        template: ChatTemplate,
        train_dataset: Dataset,
        eval_dataset: Dataset | None = None,
        **keywords: object,
    ) -> None:
        teacher = keywords.get("teacher_model")
        if teacher is not None and family_of(teacher) is not template.family:
            raise SetupError(f"--teacher_model must be a {template.family.name} model too, to read the same batches.")
        self._prompter = PromptTemplate.of(template, [*self.job.args.reward_funcs, *(self.job.args.reward_model or ())])
        self._skipped = skipped_on_all_ranks(self.job)
        self._media = MediaLoader(template.preparer)
        splits = self._plan(args, train_dataset, eval_dataset)
        super().__init__(*arguments, args=args, template=template, **splits, **keywords)
        if self.rollout_enable_lora:
            remedy = "Leave out --vllm_enable_lora, and vLLM is sent merged weights."
            refuse_dropped(get_peft_model_state_dict(self.model), template.family, "this job's adapter", remedy)
        columns = {*train_dataset.column_names, *(eval_dataset.column_names if eval_dataset else ())}
        obstacles = {
            "a teacher scores each completion": self._has_teacher_explicit()
            or {"teacher_prompt", "teacher_images"} & columns,
            "the rollout server's scheduler may split a completion": self.enable_server_multi_turn,
            "--use_logits_to_keep false asks for full logits": self.job.args.use_logits_to_keep is False,
        }
        self.decide_sharing(template, "all completions of a group", obstacles)
        if self.shares and args.per_device_train_batch_size % args.num_generations:
            logger.warning(
                "Groups are cut, and each part computes its prompt again. For the full saving, make "
                "--per_device_train_batch_size a multiple of --num_generations (%d).",
                args.num_generations,
            )
        self._multi_turn = bool(self.multi_turn_scheduler or self.enable_server_multi_turn)
        self._batcher = CompletionTemplate.of(template, MediaStore(self._media), False, False)
        self._skipping_old = False
        self._last_scored: GRPOBatch | None = None
        self._flat_batches = 0
        self._switch_off_dropout()

    def _switch_off_dropout(self) -> None:
        """With dropout, the policy that is scored would differ from the one that sampled, and from pass to pass."""
        if self.job.tuner == "lora" and self.job.args.lora_dropout:
            logger.info("GRPO trains without dropout, so --lora_dropout has no effect.")
        disable_dropout_in_model(self.model)
        # Attention holds its rate as a plain number.
        for module, name in product(self.model.modules(), ("dropout", "attention_dropout")):
            if isinstance(getattr(module, name, None), float):
                setattr(module, name, 0.0)

    def _plan(self, args: GRPOConfig, training: Dataset, validation: Dataset | None) -> dict[str, Prompts | None]:
        job, held_out = self.job, None
        train = Prompts(self._prompter, training, survey_of(job, "training"), self._media)
        flags = "--per_device_train_batch_size or --gradient_accumulation_steps"
        train.require_batch(args.generation_batch_size // args.num_generations, "training", flags)
        if validation and args.eval_strategy != "no":
            held_out = Prompts(self._prompter, validation, survey_of(job, "validation"), self._media)
            size = (
                args.per_device_eval_batch_size * args.world_size // (args.num_generations_eval or args.num_generations)
            )
            held_out.require_batch(size, "validation", "--per_device_eval_batch_size")
        return {"train_dataset": train, "eval_dataset": held_out}

    def _prepare_rewards(self, reward_funcs: Sequence[str | Callable[..., object]], *arguments: object) -> None:
        functions = [metric_reward(str(each)) if is_metric(each) else each for each in reward_funcs]
        super()._prepare_rewards(functions, *arguments)

    def _get_train_sampler(self, *arguments: object) -> RepeatSampler:
        stock = super()._get_train_sampler(*arguments)
        sizes = stock.mini_repeat_count, stock.batch_size, stock.repeat_count
        return _EpochSampler(stock.data_source, *sizes, stock.shuffle, stock.seed)

    def _prepare_inputs(self, inputs: list[Row]) -> Batch:
        prepared = super()._prepare_inputs(inputs)
        if self.model.training:
            self.count_batch(prepared["model_inputs"])
        return prepared

    def _generate_and_score_completions(self, inputs: list[Row]) -> list[Batch]:
        one_reply = not self._multi_turn and self.template.loss_scale.base_strategy == "last_round"
        media = MediaStore(self._media, tower_outputs=self.tower_outputs())
        batcher = CompletionTemplate.of(self.template, media, self.shares, one_reply)
        with swapped(self, "_batcher", batcher):
            return super()._generate_and_score_completions(inputs)

    def resample_encode_failed_inputs(self, inputs: list[Row], *arguments: object, **keywords: object) -> list[Row]:
        """Rows are planned already. ms-swift would put a different row in for each copy of one, and so mix groups."""
        return inputs

    def to_samples(self, rows: list[Row]) -> list[PlannedSample]:
        """Plan and decode each row once. Where that fails, the next row stands in for its whole group, on all ranks."""
        dataset = self.train_dataset if self.model.training else self.eval_dataset
        prompts: dict[int, GroupPrompt | RowError] = {}
        for _ in range(min(len(dataset), MOST_STAND_INS)):
            fresh = {row[INDEX]: row for row in rows if row[INDEX] not in prompts}
            with ThreadPoolExecutor() as pool:
                prompts.update(zip(fresh, pool.map(self._open, fresh.values()), strict=True))
            own = [(index, prompts[index]) for index in {row[INDEX] for row in rows}]
            failed = dict(gather_object([each for each in own if isinstance(each[1], RowError)]))
            if not failed:
                return [self._sample(row, prompts[row[INDEX]]) for row in rows]
            for _, error in sorted(failed.items()):
                self._skipped.skip(error, "replaced, for its whole group, by the next one")
            rows = [dataset[(row[INDEX] + 1) % len(dataset)] if row[INDEX] in failed else row for row in rows]
        raise SetupError(f"Too many rows in a row cannot be trained on. {self._skipped.path} says why.")

    def _sample(self, row: Row, prompt: GroupPrompt | RowError) -> PlannedSample:
        """vLLM and schedulers get the row without its origin, so its paths must lead to its media by themselves."""
        return PlannedSample.from_row({**self.template.anchored(_without_index(row)), "planned": prompt})

    def _open(self, row: Row) -> GroupPrompt | RowError:
        try:
            prompt = self._prompter.prompt(_without_index(row), row[INDEX])
            with self._prompter.adding_origin(row):
                self._batcher.media.load_row(prompt.plan)
        except RowError as error:
            return error
        return prompt

    def _colocate_rollout(self, samples: list[PlannedSample], request_config: RequestConfig) -> list[RolloutOutput]:
        """Rollouts in this process: from transformers, or from vLLM."""
        if self.use_fast_infer:
            if self.shares and not self._multi_turn and self.vllm_tensor_parallel_size == 1:
                return self._roll_out_on_vllm(samples, request_config)
            return super()._colocate_rollout(samples, request_config)
        if self._multi_turn:
            requests: list[RolloutInferRequest] = self.samples2requests(samples)
            planner = PromptTemplate.of(self.template, ())
            prompts = [planner.prompt(asdict(request), index) for index, request in enumerate(requests)]
        else:
            prompts = [sample.planned for sample in samples]
        return self._roll_out(prompts, request_config) if prompts else []

    def _roll_out(self, prompts: list[GroupPrompt], request_config: RequestConfig) -> list[RolloutOutput]:
        self.model.eval()
        base = self.base_of(self.model)
        with self.accelerator.autocast():
            return roll_out(self.engine, base, prompts, request_config, self._batcher.media, self.shares)

    def _roll_out_on_vllm(self, samples: list[PlannedSample], request_config: RequestConfig) -> list[RolloutOutput]:
        """One request for each group. A call has one `n`, and the parts of groups on a rank can differ in size."""
        groups = [list(members) for _, members in groupby(samples, key=lambda sample: sample.planned)]
        by_size = defaultdict(list)
        for group in groups:
            by_size[len(group)].append(group[0])
        answers = {}
        for size, leaders in by_size.items():
            config = copy.copy(request_config)
            config.n = size
            answers[size] = iter(self._engine_infer(self.samples2requests(leaders), config))
        responses = [next(answers[len(group)]).response for group in groups]
        return [
            RolloutOutput(response=replace(each, choices=[choice])) for each in responses for choice in each.choices
        ]

    def _prepare_batch_inputs(self, samples: list[PlannedSample]) -> list[Batch]:
        """The old policy's pass is skipped where it would equal the policy's own, which the loss then takes."""
        reads_old = (self.old_policy() and self.model.training) or (self.kl_in_reward and self.beta)
        with (
            swapped(self, "template", self._batcher),
            swapped(self, "_skipping_old", self.shares and not reads_old),
            swapped(self, "_last_scored", None),
        ):
            return super()._prepare_batch_inputs(samples)

    def _get_per_token_logps_and_entropies_single(
        self, model: nn.Module, model_inputs: Batch, grpo_batch: GRPOBatch, compute_entropy: bool = False
    ) -> tuple[Tensor | None, Tensor | None]:
        if not self.shares:
            return super()._get_per_token_logps_and_entropies_single(model, model_inputs, grpo_batch, compute_entropy)
        # ms-swift scores each new batch under the old policy first.
        if self._skipping_old and grpo_batch is not self._last_scored:
            self._last_scored = grpo_batch
            return None, None
        scores = score_rows(model, model_inputs, Scoring(self.temperature, compute_entropy))
        return scores.logps, scores.entropy if compute_entropy else None

    def _compute_advantages(self, *arguments: object) -> Tensor:
        advantages = super()._compute_advantages(*arguments)
        if self.model.training and self.reward_funcs:
            self._flat_batches = 0 if advantages.any() else self._flat_batches + 1
            if self._flat_batches == FLAT_BATCHES and self.accelerator.is_main_process:
                logger.warning(
                    "In the last %d batches, all completions of each prompt got the same reward, which teaches "
                    "nothing. Read some with --log_completions true. If all are wrong, fine-tune on the answers' "
                    "format first, or use a reward that gives partial credit.",
                    FLAT_BATCHES,
                )
        return advantages

    def get_chunked_inputs(self, *arguments: object, **keywords: object) -> tuple[Batch, GRPOBatch]:
        """ms-swift slices a batch by row when a rollout server returns more samples than it was asked for."""
        raise SetupError("The rollout server's scheduler must return one sample for each request.")

    def _apply_chat_template_to_messages_list(self, messages_list: list[Messages]) -> list[str]:
        """The prompts for `--log_completions`. ms-swift would encode each without its media."""
        return ["\n".join(f"{each['role']}: {each['content']}" for each in messages) for messages in messages_list]


def _without_index(row: Row) -> Row:
    return {name: value for name, value in row.items() if name != INDEX}
