#!/usr/bin/env bash
# Continues the pretraining of a Hugging Face model with Megatron-LM's own pretrain_gpt.py:
#
#     examples/megatron_lm.sh ~/Megatron-LM Qwen/Qwen3-0.6B data/text_document run [more flags]
#
# The model's flags and its tokenizer come from the model. The same command resumes the run.
set -euo pipefail
checkout=$1 model=$2 data=$3 run=$4

exec torchrun --nproc-per-node "${RANKS:-gpu}" \
  -m dcp_hf.integrations.megatron_lm "$checkout/pretrain_gpt.py" \
  --load "$model" --save "$run" --save-interval 100 --save-retain-interval 500 --async-save \
  --data-path "$data" --split 99,1,0 --seq-length 4096 --eval-interval 500 --eval-iters 10 \
  --micro-batch-size 1 --global-batch-size 64 --train-iters 1000 --lr 1e-5 \
  --bf16 --use-distributed-optimizer "${@:5}"
