"""A client for the Tokenwire rollout server. Only pushing weights and fetching tensors need torch."""

from .client import AsyncClient, Client
from .errors import LostSessionsError, ServerError, TokenwireError
from .records import Probe, Sample, Scores, Span

__all__ = [
    "AsyncClient",
    "Client",
    "LostSessionsError",
    "Probe",
    "Sample",
    "Scores",
    "ServerError",
    "Span",
    "TokenwireError",
]
