"""A resume ends as an optimizer's own `load_state_dict` does."""

import torch

import dcp_hf
from tests.support.training import build, moments, run, state_for


def test_a_hook_that_narrows_the_loaded_moments_is_run(saved, tmp_path):
    source = saved("llama").path
    run(tmp_path, source, first := state_for(build(source)), 1, saves=[1])

    def narrow(optimizer):
        for state in optimizer.state.values():
            state["exp_avg"] = state["exp_avg"].bfloat16()

    second = state_for(build(source))
    second["optimizer"].register_load_state_dict_post_hook(narrow)
    with dcp_hf.Checkpointer(tmp_path) as checkpoints:
        checkpoints.load(second)

    expected = {name: each.bfloat16() for name, each in moments(first, "exp_avg").items()}
    torch.testing.assert_close(moments(second, "exp_avg"), expected, rtol=0, atol=0)
