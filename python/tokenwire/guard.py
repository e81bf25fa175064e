"""The labels that a client has pushed, by which it notices a server that has gone back to other weights."""

from collections.abc import Awaitable


class Guard:
    """Labels are kept by the name that a request gives: an adapter's, or None for the base."""

    def __init__(self, enabled: bool) -> None:
        self.enabled = enabled
        self.labels: dict[str | None, str] = {}
        self._pushes: list[str | None] = []

    def fields(self, name: str | None) -> dict[str, str]:
        """Labels that count may go up, as when another process pushes too."""
        label = self.labels.get(name) if self.enabled else None
        if label is None:
            return {}
        return {"min_weight_version" if _counts(label) else "weight_version": label}

    def for_sessions(self, model: str) -> dict[str, str] | None:
        """The least label by name, since the agent may choose any. A session outlasts pushes, so labels must count."""
        least = {name or model: label for name, label in list(self.labels.items()) if _counts(label)}
        return least if least and self.enabled else None

    def is_pushing(self, name: str | None) -> bool:
        return name in self._pushes

    async def keep(self, name: str | None, push: Awaitable[str]) -> str:
        """Runs a push, and keeps its label."""
        self._pushes.append(name)
        try:
            label = self.labels[name] = await push
        finally:
            self._pushes.remove(name)
        return label


def _counts(label: str) -> bool:
    return label.isascii() and label.isdigit()
