"""Plain torch in place of the CPU kernels that vLLM's wheel lacks. install.py makes this a plugin of vLLM's.

They cover what the tests ask for: no sliding windows, draft tokens or logit biases. In the runner's bookkeeping,
`slots` gives each request of the batch its row in the persistent state, and `starts` where its tokens begin.
"""

import gc
import inspect
import os
from itertools import pairwise

import torch
import torch.nn.functional as F


def install():
    from vllm import _cpu_ops
    from vllm.model_executor.custom_op import CustomOp
    from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention
    from vllm.model_executor.models import registry
    from vllm.platforms import CpuArchEnum
    from vllm.platforms.cpu import CpuPlatform
    from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend
    from vllm.v1.engine.logprobs import LogprobsProcessor

    # On x86 vLLM demands triton-cpu. Elsewhere it has a runner that needs only the functions below.
    CpuPlatform.get_cpu_architecture = classmethod(lambda _: CpuArchEnum.OTHER)
    CustomOp.dispatch_forward = lambda self, compile_native: self.forward_native
    CPUAttentionBackend.get_supported_head_sizes = classmethod(lambda _: [])
    # Each of these would cost more than a test: a process to inspect a model class, many collections of garbage, and
    # the text of every token of the vocabulary at every place.
    registry._run_in_subprocess = lambda look: look()
    decode = LogprobsProcessor._decode_rows
    LogprobsProcessor._decode_rows = lambda self, ids, context: (
        decode(self, ids, context) if ids.size < 100 else [""] * ids.size
    )
    gc.collect = lambda generation=2: 0
    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    torch.ops._C.compute_slot_mapping_kernel_impl = slots_without_cache
    gdn_attention.register_cpu_gdn_attention_ops = lambda: None
    torch.ops.vllm.cpu_gdn_attention_core = gated_delta_net
    for name, kernel in globals().items():
        if name.startswith("cpu_") or name.endswith("_cpu"):
            setattr(_cpu_ops, name, kernel)


def requests(slots, starts):
    """Each request's place in the batch, its slot, and the start and end of its tokens."""
    for index, (slot, (start, end)) in enumerate(zip(slots.tolist(), pairwise(starts.tolist()), strict=False)):
        yield index, slot, start, end


def cpu_attn_get_scheduler_metadata(**_):
    return None


def cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, places, isa, **_):
    """The caches are `[blocks, heads, block size, head size]`."""
    used = (places >= 0).nonzero()[:, 0]
    size = key_cache.shape[2]
    for cache, new in ((key_cache, key), (value_cache, value)):
        cache[places[used] // size, :, places[used] % size] = new[used]


def cpu_attention_with_kv_cache(
    query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, causal, block_table, sliding_window, **_
):
    assert sliding_window == -1
    for index, length, start, end in requests(seq_lens, query_start_loc):
        blocks = block_table[index, : -(-length // key_cache.shape[2])].long()
        key, value = (cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length] for cache in (key_cache, value_cache))
        mask = torch.ones(end - start, length, dtype=torch.bool).tril(length - (end - start)) if causal else None
        heads = query[start:end].transpose(0, 1)
        attended = F.scaled_dot_product_attention(heads, key, value, mask, scale=scale, enable_gqa=True)
        output[start:end] = attended.transpose(0, 1)


def gated_delta_net(mixed, beta, decay, output, layer_name):
    """The convolution and the recurrence of a linear-attention layer."""
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule
    from vllm.forward_context import get_forward_context
    from vllm.utils.torch_utils import _resolve_layer_name

    context = get_forward_context()
    layer = context.no_compile_layers[_resolve_layer_name(layer_name)]
    batch, (histories, states) = context.attn_metadata[layer.prefix], layer.kv_cache
    decay = -layer.A_log.exp() * F.softplus(decay + layer.dt_bias)
    for index, slot, start, end in requests(batch.non_spec_state_indices_tensor, batch.non_spec_query_start_loc):
        if index >= batch.num_decodes and not batch.has_initial_state[index]:
            histories[slot] = states[slot] = 0
        window = torch.cat([histories[slot], mixed[start:end]])
        histories[slot] = window[end - start :]
        convolved = F.silu(F.conv1d(window.T, layer.conv1d.weight, groups=window.shape[1])).T
        query, key, value = layer.rearrange_mixed_qkv(convolved.contiguous())
        query, key = (each.repeat_interleave(value.shape[2] // key.shape[2], dim=2) for each in (query, key))
        gates = {"g": decay[None, start:end], "beta": beta[None, start:end].sigmoid()}
        options = {"initial_state": states[slot].mT[None], "output_final_state": True, "use_qk_l2norm_in_kernel": True}
        # Its wrapper would call flash-linear-attention, which needs a GPU.
        attended, state = inspect.unwrap(torch_chunk_gated_delta_rule)(query, key, value, **gates, **options)
        output[start:end], states[slot] = attended[0], state[0].mT


def slots_without_cache(starts, positions, block_table, places, block_size):
    compute_slot_mapping_cpu(
        block_table, places, torch.arange(len(starts) - 1), starts, positions, block_size, True, -1
    )


def compute_slot_mapping_cpu(block_table, places, slots, starts, positions, block_size, enabled, unused):
    places.fill_(unused)
    for _, slot, start, end in requests(slots, starts) if enabled else ():
        at = positions[start:end]
        places[start:end] = block_table[slot, at // block_size] * block_size + at % block_size


def gather_block_table_cpu(block_table, output, slots, block_counts, padded):
    for index, slot in enumerate(slots.tolist()):
        output[index, : block_counts[slot]] = block_table[slot, : block_counts[slot]]


def prepare_prefill_inputs_cpu(input_ids, next_tokens, slots, starts, all_ids, prompt_lengths, computed):
    for _, slot, start, end in requests(slots, starts):
        if computed[slot] < prompt_lengths[slot]:
            input_ids[start:end] = all_ids[slot, computed[slot] :][: end - start]


def prepare_pos_seq_lens_cpu(slots, starts, computed, positions, lengths):
    lengths.zero_()
    for index, slot, start, end in requests(slots, starts):
        positions[start:end] = computed[slot] + torch.arange(end - start)
        lengths[index] = computed[slot] + end - start


def prepare_mrope_positions_cpu(positions, of_prompts, deltas, slots, starts, prompt_lengths, computed):
    axes = len(positions)
    for _, slot, start, end in requests(slots, starts):
        at = computed[slot] + torch.arange(end - start)
        in_prompt = computed[slot] < prompt_lengths[slot]
        positions[:, start:end] = of_prompts[slot * axes : (slot + 1) * axes, at] if in_prompt else at + deltas[slot]
    if os.environ.get("STAND_IN_FAULT") == "positions":
        positions[1:] = positions[0]


def combine_sampled_and_draft_tokens_cpu(input_ids, slots, last_sampled, starts, lengths, prompt_lengths, *_):
    for index, slot, _, end in requests(slots, starts):
        if lengths[index] > prompt_lengths[slot]:
            input_ids[end - 1] = last_sampled[slot]
    return starts[1 : len(slots) + 1].long() - 1


def get_prompt_logprobs_token_ids_cpu(count, starts, slots, computed, all_ids):
    ids = torch.zeros(count, dtype=torch.long)
    for _, slot, start, end in requests(slots, starts):
        ids[start:end] = all_ids[slot, computed[slot] + 1 :][: end - start]
    return ids


def post_update_cpu(slots, computed, last_sampled, counts, sampled, sampled_counts, rejected, starts, all_ids, totals):
    for index, slot, start, end in requests(slots, starts):
        if slot < 0:
            continue
        for token in sampled[index, : sampled_counts[index]].tolist():
            last_sampled[slot] = all_ids[slot, totals[slot]] = token
            totals[slot] += 1
            if counts is not None:
                counts[slot, token] += 1
        computed[slot] += end - start - rejected[index]


def gumbel_sample_cpu(logits, slots, temperatures, seeds, positions, apply_temperature, *_):
    temperature = temperatures[slots, None]
    noise = -torch.empty_like(logits).exponential_().log()
    return (logits + noise * (temperature if apply_temperature else temperature > 0)).argmax(-1)


def apply_logit_bias_cpu(logits, slots, positions, allowed_counts, allowed_ids, counts, token_ids, biases, *_):
    for row, slot in enumerate(slots.tolist()):
        logits[row, token_ids[slot, : counts[slot]].long()] += biases[slot, : counts[slot]]
        if len(allowed := allowed_ids[slot, : allowed_counts[slot]].long()):
            logits[row] = torch.full_like(logits[row], -torch.inf).index_copy(0, allowed, logits[row, allowed])
