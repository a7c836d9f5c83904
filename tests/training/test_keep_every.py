"""Steps that outlast `keep`."""

import torch

import dcp_hf


def test_multiples_are_kept_besides_the_latest_steps(tmp_path):
    state = {"model": torch.nn.Linear(2, 2)}
    with dcp_hf.Checkpointer(tmp_path, keep=2, keep_every=3) as checkpoints:
        for step in range(1, 9):
            checkpoints.save(step, state)
        assert checkpoints.steps() == [3, 6, 7, 8]
        assert not checkpoints.is_saving
