"""This package sends a model's weights from one set of ranks to another, with no files.

The sending side is planned as a save (`sending.py`), and the receiving side as a load
(`receiving.py`). Both plans refer to windows of Hugging Face tensors, so neither side needs to know
the other's layout. The coordinator is the lowest rank that sends. It merges the ranks' `SendPlan`s
into a `GlobalSendPlan` (`global_plan.py`), which makes the checks of a save and tells which ranks
hold each part of each tensor.

`export_weights` (`export.py`) plans at each call:

1. Each sender makes its `SendPlan`, and the coordinator makes the `GlobalSendPlan`.
2. The coordinator groups the tensors into buckets, and picks each part's sender (`buckets.py`).
3. For each bucket, every sender packs its parts into one message. The receivers assemble whole
   tensors from the messages.

A `Resharder` (`resharder.py`) plans once, and keeps no tensor of either model:

1. Each sender makes its `SendPlan`, and the coordinator makes the `GlobalSendPlan`.
2. Each receiver plans a load of the checkpoint that a save would give. That is its `ReceivePlan`.
3. The coordinator intersects the two sides' windows (`overlaps.py`), cuts the overlaps into
   `Transfer`s, and schedules those in rounds (`routes.py`).
4. At each `sync`, a rank finds its tensors in the state dicts that it is given (`state.py`), and
   runs its rounds with point-to-point messages (`rounds.py`).

Before any weight is sent, both compare replicas, exchange the LoRA factors that a merge needs, and
check tied weights (`ties.py`). The collectives are those of `collectives/`.

With `quantize`, a weight's stored tensors take its place in the `GlobalSendPlan`. The rank that
holds a shard computes its part of those as they are sent (`quantized.py`), as it would in a save.

The memory for tensor data does not grow with the number of tensors:

- An export needs about twice `bucket_size`: once for a bucket's messages, and once for its tensors.
  A tensor that is larger has a bucket to itself, and needs twice its own size.
- A `Resharder` has one buffer for a round, of at most half of `memory_budget`. The other half is
  left for casts, which handle one transfer of at most an eighth of the budget at a time.
- Quantizing takes a quarter of a `Resharder`'s budget, and up to 60 MB in an export.
- Outside these bounds are the LoRA factors of a merge, and the staging buffers of two tensors on
  the sending side and of one on the receiving side.
"""
