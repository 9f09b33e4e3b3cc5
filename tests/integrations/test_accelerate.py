"""`prepare` with an `Accelerator`. One job runs all the checks of accelerate_on_two_ranks.py."""

import pytest

from support import TESTS, torchrun

CHECKS = [
    "a_scheduler_follows_the_loader_that_is_trained_from",
    "metrics_count_each_sample_once",
    "metrics_of_other_shapes",
    "metrics_leave_out_the_filler_of_a_skipped_row",
    "a_shuffle_resumes_at_the_end_of_an_epoch",
    "the_option_for_stateful_loaders_saves_ours",
    "a_stream_that_shuffles_gives_each_sample_once",
    "a_stream_resumes_in_any_epoch",
    "sharded_data_is_not_sharded_again",
    "accelerates_own_prepare_refuses_our_loaders",
    "prefetch_of_a_prepared_loader_keeps_the_last_batch_last",
    "prefetch_is_rolled_back_however_far_each_rank_has_read",
]


@pytest.mark.slow
def test_on_two_ranks():
    output = torchrun(2, TESTS / "integrations" / "accelerate_on_two_ranks.py", *CHECKS)
    assert all(f"rank {rank} passed {name}" in output for rank in range(2) for name in CHECKS), output
