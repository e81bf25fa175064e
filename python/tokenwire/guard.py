"""The labels that a client has pushed, by which it notices a server that has gone back to other weights."""

from collections.abc import Awaitable


class Guard:
    """Labels are kept by the name that a request gives: an adapter's, or None for the base."""

    def __init__(self, enabled: bool) -> None:
        self.enabled = enabled
        self.labels: dict[str | None, str] = {}
        self._pushes: list[str | None] = []

    def fields(self, model: str, adapter: str | None) -> dict[str, str | dict[str, str]]:
        """Labels that count may go up, as when another process pushes too. They also guard an adapter's base."""
        labels = {name: label for name in (None, adapter) if self.enabled and (label := self.labels.get(name))}
        fields: dict[str, str | dict[str, str]] = {}
        if least := _least(model, labels):
            fields["min_weight_version"] = least
        if adapter in labels and not _counts(labels[adapter]):
            fields["weight_version"] = labels[adapter]
        return fields

    def for_sessions(self, model: str) -> dict[str, str] | None:
        """The least label by name, since the agent may choose any. A session outlasts pushes, so labels must count."""
        return (_least(model, self.labels.copy()) or None) if self.enabled else None

    def is_pushing(self, adapter: str | None) -> bool:
        return adapter in self._pushes or None in self._pushes

    async def keep(self, name: str | None, push: Awaitable[str]) -> str:
        """Runs a push, and keeps its label."""
        self._pushes.append(name)
        try:
            label = self.labels[name] = await push
        finally:
            self._pushes.remove(name)
        return label


def _least(model: str, labels: dict[str | None, str]) -> dict[str, str]:
    return {name or model: label for name, label in labels.items() if _counts(label)}


def _counts(label: str) -> bool:
    return label.isascii() and label.isdigit()
