"""Runs a function on two ranks, which meet through a file and talk over loopback."""

import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor

import torch.distributed as dist


def on_two_ranks(function, *args):
    # Forked, to save importing everything twice more.
    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(2, context) as pool:
        ranks = [pool.submit(_as_rank, rank, folder, function, args) for rank in range(2)]
        return [rank.result() for rank in ranks]


def _as_rank(rank, folder, function, args):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1", ACCELERATE_USE_CPU="true")
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    try:
        return function(*args)
    finally:
        dist.destroy_process_group()
