#!/usr/bin/env bash
# Trains with ZeRO-3 across machines. Run it on each, with NODE_RANK counting from 0:
#
#   NNODES=2 NODE_RANK=0 MASTER_ADDR=first-machine examples/multi_node.sh --dataset yours.jsonl
#
# Every machine must see the model, the dataset, the media and output_dir at the same paths.
# Flags are passed on to `swift-ext sft`.
set -euo pipefail

export NNODES="${NNODES:?Set it to the number of machines.}"
export NODE_RANK="${NODE_RANK:?Set it to the number of this machine, from 0.}"
export MASTER_ADDR="${MASTER_ADDR:?Set it to the address of machine 0.}"
export MASTER_PORT="${MASTER_PORT:-29500}"
export NPROC_PER_NODE="${NPROC_PER_NODE:-8}"

exec swift-ext sft "$(dirname "$0")/../configs/keye_vl_zero3.yaml" "$@"
