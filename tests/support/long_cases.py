"""This module lists the cases that run only with `scripts/test --all`, to keep CI under 20 minutes.

Each is slow, and has a sibling that takes the same path on another store, layout or seed. An entry
is a glob over a test's name, in which `?` stands for the brackets around a case's id.
"""

from fnmatch import fnmatchcase

LONG = (
    "test_damage_is_refused_or_borne_and_the_sound_files_stay?ckpt?",
    "test_any_placements_give_the_shard_that_torch_cuts",
    "test_a_rank_killed_at_seeded_points_leaves_old_new_or_an_error?single-*",
    "test_a_rank_killed_at_seeded_points_leaves_old_new_or_an_error?fresh-*",
    "test_a_save_that_starts_and_fails_during_anothers_commit_costs_nothing?same-*",
    "test_of_two_racing_saves_at_most_one_commits?config-gcs?",
    "test_of_two_racing_saves_at_most_one_commits?fresh-minio?",
    "test_a_sharded_model_opens_in_transformers_bit_for_bit?moto-*",
    "test_it_tells_what_each_rank_of_fsdp2_then_does?moto?",
    "test_installed_elsewhere_with_no_extras_it_loads_plain_tensors?git?",
    "test_ranks_resume_exactly_at_their_layout_and_closely_at_another?llama-saving0-*",
    "test_a_run_that_dies_before_any_change_to_its_folder_resumes?sequential_only-*",
    "test_a_run_in_a_bucket_is_saved_pruned_and_resumed?azure?",
    "test_a_run_in_a_bucket_is_saved_pruned_and_resumed?gcs?",
    "test_a_killed_run_resumes_at_another_layout_on_the_same_curve?train_fsdp2*",
    "test_a_killed_run_resumes_at_another_layout_on_the_same_curve?train_megatron on [23]*",
    "test_a_run_goes_from_fsdp2_to_megatron_and_back?qwen3_next-*",
    "test_at_the_same_layout_the_losses_are_those_of_an_unbroken_run?MTP?",
    "test_at_the_same_layout_the_losses_are_those_of_an_unbroken_run?Gated DeltaNet?",
    "test_at_the_same_layout_the_losses_are_those_of_an_unbroken_run?from scratch?",
    "test_at_the_same_layout_the_losses_are_those_of_an_unbroken_run?offloaded, *",
    "test_load_then_save_gives_the_source_back?qwen3_moe, *factory*",
    "test_load_then_save_gives_the_source_back?qwen2, *",
    "test_load_then_save_gives_the_source_back?mistral, *",
    "test_an_fp8_model_has_the_logits_of_its_dequantized_copy?DeepSeek-V3, rotary halves?",
    "test_real_ranks_write_the_same_bytes_to_a_disk_and_a_bucket?from_fsdp-gcs?",
    "test_all_that_a_conversion_or_a_load_allocates_fits_in_the_budget?10-*[4l]?",
    "test_ranks_resume_exactly_at_their_layout_and_closely_at_another?llama-saving1-*",
    "test_a_sharded_model_opens_in_transformers_bit_for_bit?minio-FSDP2-*",
    "test_a_sharded_model_opens_in_transformers_bit_for_bit?gcs-Megatron*",
    "test_scales_in_another_file_and_on_a_remote_store?moto?",
    "test_megatron_needs_no_transformers?old?",
    "test_after_a_training_step_transformers_gives_megatrons_logits?qwen[23]?",
    "test_load_then_save_gives_the_source_back?llama, tied on one stage?",
    "test_load_then_save_gives_the_source_back?qwen3, singleton shards?",
    "test_load_then_save_gives_the_source_back?deepseek_v3, [nr]*",
    "test_a_save_that_is_overtaken_at_any_step_changes_nothing_more?fresh-gcsfuse?",
    "test_a_run_resumes_with_the_moments_of_a_table_in_parts*",
    "test_of_two_racing_saves_at_most_one_commits?config-minio?",
    "test_an_expert_stack_larger_than_the_budget_streams?False?",
    "test_ranks_share_a_conversion_to_a_bucket_and_back?gcs?",
    "test_a_longer_outage_is_waited_for_only_once_and_loses_nothing?silence-*",
    "test_megatron_loads_ours_and_gives_transformers_logits?2?",
)


def is_long(name):
    return any(fnmatchcase(name, pattern) for pattern in LONG)
