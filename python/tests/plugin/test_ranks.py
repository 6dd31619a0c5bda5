"""Two ranks over gloo, whose shards' rows are not aligned, against the whole stock layer."""

import host  # noqa: F401

# isort: split
import torch
from models import join_ranks, leave_ranks, make_config, make_mixer
from runner import TOLERANCE, Runner, kernels_of, serve, whole_texts

import ferromamba


def run_rank(rank, folder, expected):
    join_ranks(rank, 2, folder)
    for groups, texts in expected.items():
        config = make_config(ranks=2)
        runner = Runner(config, make_mixer(config, groups=groups))
        kernels = kernels_of(lambda runner=runner: serve(runner))
        ferromamba.synchronize()
        assert runner.error(texts) < TOLERANCE
        assert {"conv_prefill_shard", "replay_128_f32"} <= kernels
        assert not any("general" in name for name in kernels)
        # One group's mean is over both ranks, so that norm stays vLLM's.
        assert ("gated_norm_shard" in kernels) == (groups == 2)
    leave_ranks()


def test_shards_of_one_group_and_of_two(tmp_path):
    # Two groups are the default, whose texts the other tests have cached.
    expected = {1: whole_texts(groups=1), 2: whole_texts()}
    torch.multiprocessing.spawn(run_rank, (tmp_path, expected), 2)
