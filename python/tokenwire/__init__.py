"""A client for the Tokenwire rollout server. Only pushing weights and fetching tensors need torch."""

from .client import AsyncClient, Client
from .errors import LostSessionsError, ServerError, TokenwireError
from .records import Sample, Span

__all__ = ["AsyncClient", "Client", "LostSessionsError", "Sample", "ServerError", "Span", "TokenwireError"]
