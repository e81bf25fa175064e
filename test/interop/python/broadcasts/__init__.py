"""Trainers' own clients broadcast to mock engines' ranks, over gloo in place of NCCL."""

from .gloo_ranks import start_ranks  # noqa: F401
from .trainers import *  # noqa: F403
