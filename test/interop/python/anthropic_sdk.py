"""Anthropic's official Python SDK, as its users call it. Each function returns what the SDK handed back."""

from typing import Literal

import anthropic
import pydantic

IDS = {"return_token_ids": True}


class Verdict(pydantic.BaseModel):
    fruit: Literal["apple", "pear"]


def connect(url, **options):
    return anthropic.Anthropic(base_url=url, api_key="none", max_retries=0, **options)


def message(url, extra=None, **request):
    """Raises on a reply or an event that does not fit the SDK's own types."""
    messages = connect(url, _strict_response_validation=True).messages
    request["extra_body"] = IDS | (extra or {})
    with messages.stream(**request) as stream:
        sglext = [event.sglext for event in stream if event.type == "message_delta"]
        streamed = stream.get_final_message().to_dict() | {"sglext": sglext[0]}
    return [messages.create(**request).to_dict(), streamed]


def count(url, **request):
    return connect(url).messages.count_tokens(**request).input_tokens


def parse(url, **request):
    return connect(url).messages.parse(**request, output_format=Verdict).parsed_output.fruit


def run_tools(url, **request):
    cities = []

    @anthropic.beta_tool
    def weather(city: str) -> str:
        """Tells the weather in a city."""
        cities.append(city)
        return "rain"

    last = connect(url).beta.messages.tool_runner(**request, tools=[weather]).until_done()
    return {"cities": cities, "text": last.content[0].text}


def refusal(url, **request):
    try:
        connect(url).messages.create(**request)
    except anthropic.APIStatusError as error:
        return {"exception": type(error).__name__, "body": error.body}
