"""Has plain torch modules in place of Transformer Engine's grouped linear layers.

They have its parameter names, `weight0`, `weight1` and so on, and its checkpoint keys.
"""

import torch
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import set_tensor_model_parallel_attributes


class GroupedLinear(torch.nn.Module):
    split = None

    def __init__(self, num_gemms, input_size, output_size, *, config, bias, **options):
        super().__init__()
        self.config, self.num_gemms, self.use_bias = config, num_gemms, bias
        self.groups = (
            options.get("pg_collection") or ProcessGroupCollection.use_mpu_process_groups()
        )
        shape = [output_size, input_size]
        shape[self.split] //= self.groups.expt_tp.size()
        for kind, size in {"weight": shape, **({"bias": shape[:1]} if bias else {})}.items():
            for number in range(num_gemms):
                tensor = torch.nn.Parameter(torch.zeros(size, dtype=config.params_dtype))
                tensor.allreduce = False
                set_tensor_model_parallel_attributes(tensor, True, self.split, 1)
                self.register_parameter(f"{kind}{number}", tensor)

    def forward(self, hidden, counts, **_):
        weights = (getattr(self, f"weight{number}") for number in range(self.num_gemms))
        pairs = zip(hidden.split(counts), weights, strict=True)
        biases = self.use_bias and [getattr(self, f"bias{n}") for n in range(self.num_gemms)]
        return torch.cat([rows @ weight.T for rows, weight in pairs]), biases or None

    def sharded_state_dict(self, prefix="", sharded_offsets=(), metadata=None):
        return self._sharded_state_dict_grouped(None, prefix, sharded_offsets, metadata)

    # mcore-bridge replaces the method above with one that calls this.
    def _sharded_state_dict_grouped(self, _, prefix, sharded_offsets, metadata):
        ep, tp, found = self.groups.ep, self.groups.expt_tp, {}
        singly = (metadata or {}).get("singleton_local_shards")
        for name, tensor in self.named_parameters():
            kind = name.rstrip("0123456789")
            expert = ep.rank() * self.num_gemms + int(name[len(kind) :])
            stack = (len(sharded_offsets), expert, ep.size() * self.num_gemms)
            before = (*sharded_offsets, *([] if singly else [stack]))
            is_split = self.split < tensor.ndim
            found[prefix + name] = ShardedTensor.from_rank_offsets(
                f"{expert}." * bool(singly) + prefix + kind,
                tensor,
                *before,
                *[(len(before) + self.split, tp.rank(), tp.size())] * is_split,
                replica_id=(0, 0 if is_split else tp.rank(), self.groups.expt_dp.rank()),
                prepend_axis_num=len(before),
            )
        return found


class TEColumnParallelGroupedLinear(GroupedLinear):
    split = 0


class TERowParallelGroupedLinear(GroupedLinear):
    split = 1
