"""Everyday types: the schema that pydantic writes for each, values as it writes them, and its verdict on others."""

import datetime
import decimal
import enum
import ipaddress
import json
import uuid
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, HttpUrl, TypeAdapter, ValidationError


class Colour(enum.Enum):
    RED = "red"
    GREEN = "green"


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = 9


class Dog(BaseModel):
    kind: Literal["dog", "puppy"] = "dog"
    name: str | None = None


class Tree(BaseModel):
    value: float
    children: list["Tree"] = []


def text(**limits):
    return Annotated[str, Field(**limits)]


TYPES = {
    "tagged union": (Annotated[Cat | Dog, Field(discriminator="kind")], [Cat(), Dog(kind="puppy", name="é")]),
    "union": (Cat | Dog | list[int] | None, [Dog(), [1], None]),
    "recursion": (Tree, [Tree(value=1e-7, children=[Tree(value=-2)])]),
    "set of an enum": (set[Colour], [set(), {Colour.RED, Colour.GREEN}]),
    "tuple": (tuple[int, str, bool], [(1, "a", True)]),
    "mapping": (dict[str, Any], [{"a": [None]}]),
    "mapping by an enum": (dict[Colour, int], [{}, {Colour.GREEN: 1}]),
    "prefix": (text(pattern="^a"), ["a", "ab\n\x01🦊"]),
    "search": (text(pattern=r"[0-9]{2}"), ["a12b"]),
    "pattern and length": (text(pattern="^[a-z][a-z0-9_]*$", min_length=2, max_length=300), ["a_", "z" * 300]),
    "probability": (Annotated[float, Field(ge=0, le=1)], [0.1 + 0.2, 1e-30, 1.0]),
    "positive": (Annotated[float, Field(gt=0)], [6.02e23, 1e-12]),
    "multiple": (Annotated[int, Field(ge=0, le=100, multiple_of=5)], [0, 95]),
    "decimal": (decimal.Decimal, [decimal.Decimal("-1.50")]),
    "money": (Annotated[decimal.Decimal, Field(ge=0)], [decimal.Decimal("12.25")]),
    "date": (datetime.date, [datetime.date(2024, 2, 29)]),
    "moment": (datetime.datetime, [datetime.datetime(2026, 1, 2, 3, 4, 5, 678, datetime.UTC)]),
    "duration": (datetime.timedelta, [datetime.timedelta(days=2, hours=1, seconds=5)]),
    "uuid": (uuid.UUID, [uuid.UUID(int=2**100)]),
    "url": (HttpUrl, [HttpUrl(f"https://a.b.c.example.org:18080/{'path/' * 40}?q=a%20b#top")]),
    "ipv6": (ipaddress.IPv6Address, [ipaddress.IPv6Address("1:2:3:4:5::8")]),
    "set of text": (set[str], []),
    "sized mapping": (Annotated[dict[str, int], Field(min_length=1)], []),
    "mapping by a pattern": (dict[text(pattern="^x"), int], []),
}


def cases():
    adapters = {name: (TypeAdapter(annotation), values) for name, (annotation, values) in TYPES.items()}
    return {
        name: {"schema": json.dumps(adapter.json_schema()), "values": [adapter.dump_json(v).decode() for v in values]}
        for name, (adapter, values) in adapters.items()
    }


def rejected(name, texts):
    def fails(each):
        try:
            TypeAdapter(TYPES[name][0]).validate_json(each)
        except ValidationError:
            return True

    return list(filter(fails, texts))
