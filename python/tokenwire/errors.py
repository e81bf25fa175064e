"""What the client raises. A failure to reach the server stays httpx2's own exception."""

import httpx2


class TokenwireError(Exception):
    """The base of this package's errors. All survive pickling, since ranks and Ray actors pass them on."""


class ServerError(TokenwireError):
    """A refusal or failure, in the server's words."""

    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(status, message, code, param)
        self.status = status
        self.message = message
        self.code = code
        self.param = param

    def __str__(self) -> str:
        return f"{self.message} (HTTP {self.status})"

    @classmethod
    def from_reply(cls, reply: httpx2.Response) -> "ServerError":
        try:
            error = reply.json()["error"]
            return cls(reply.status_code, error["message"], error.get("code"), error.get("param"))
        except (ValueError, KeyError, TypeError):
            # A proxy in front of the gateway answers in a shape of its own.
            return cls(reply.status_code, reply.text or reply.reason_phrase)


class LostSessionsError(TokenwireError):
    """The store may have lost part of these sessions. Training on the rest would favour the episodes that it kept."""

    def __init__(self, ids: list[str]) -> None:
        super().__init__(ids)
        self.ids = ids

    def __str__(self) -> str:
        return f"The store has lost some or all of {len(self.ids)} of the sessions, among them {self.ids[0]!r}."
