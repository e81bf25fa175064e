"""The official Python SDK, as its users call it. Each function returns what the SDK handed back."""

from typing import Literal

import openai
import pydantic

IDS = {"return_token_ids": True}


class Verdict(pydantic.BaseModel):
    fruit: Literal["apple", "pear"]
    ripe: bool


def connect(url, **options):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, **options)


def strict_chat(url, **request):
    """Raises on a reply that does not fit the SDK's own types."""
    return connect(url, _strict_response_validation=True).chat.completions.create(**request).to_dict()


def models(url):
    return [model.id for model in connect(url).models.list()]


def chat(url, **request):
    create = connect(url).chat.completions.create
    chunks = [chunk.to_dict() for chunk in create(**request, stream=True, extra_body=IDS)]
    return {"reply": create(**request, extra_body=IDS).to_dict(), "chunks": chunks}


def completion(url, **request):
    create = connect(url).completions.create
    chunks = [chunk.to_dict() for chunk in create(**request, stream=True, extra_body=IDS)]
    return {"reply": create(**request, extra_body=IDS).to_dict(), "chunks": chunks}


def refusal(url, **request):
    try:
        connect(url).chat.completions.create(**request)
    except openai.APIStatusError as error:
        return {"exception": type(error).__name__, "message": error.message}


def chat_stream(url, **request):
    with connect(url).chat.completions.stream(**request, extra_body=IDS) as stream:
        ids = [
            token
            for event in stream
            if event.type == "chunk"
            for choice in event.chunk.choices
            for token in getattr(choice, "token_ids", [])
        ]
        return {"ids": ids, "message": stream.get_final_completion().choices[0].message.to_dict(warnings=False)}


def chat_parse(url, **request):
    reply = connect(url).chat.completions.parse(**request, response_format=Verdict)
    return reply.choices[0].message.parsed.model_dump()


def response_stream(url, stop, **request):
    responses = connect(url).responses
    request["extra_body"] = IDS | {"stop": stop}
    # The stream() helper rebuilds delta events without their extra fields, so their IDs need plain iteration.
    ids = [token for event in responses.create(**request, stream=True) for token in getattr(event, "token_ids", [])]
    with responses.stream(**request) as stream:
        text = "".join(event.delta for event in stream if event.type == "response.output_text.delta")
        return {"ids": ids, "text": text, "response": stream.get_final_response().to_dict(warnings=False)}


def response_parse(url, **request):
    return connect(url).responses.parse(**request, text_format=Verdict).output_parsed.model_dump()


def response_items(url, **request):
    """The stream helper's output. Raises on an event that does not fit the SDK's own types."""
    with connect(url).responses.stream(**request) as stream:
        output = stream.get_final_response().output
    events = pydantic.TypeAdapter(openai.types.responses.ResponseStreamEvent)
    for event in connect(url).responses.create(**request, stream=True):
        events.validate_python(event.to_dict())
    return [{"class": type(item).__name__, **item.to_dict()} for item in output]


def socket_episode(url, **request):
    """Two turns on a socket, a compaction, and a turn after it. Raises on what does not fit the SDK's own types."""
    responses = connect(url).responses
    events = pydantic.TypeAdapter(openai.types.responses.ResponsesServerEvent)
    history = []
    with responses.connect() as socket:

        def turn(**fields):
            socket.send({"type": "response.create", "store": False, **request, **IDS, **fields})
            for event in socket:
                events.validate_python(event.to_dict())
                if event.type in ("response.completed", "response.incomplete", "error"):
                    return event.response.to_dict()

        previous = None
        for content in ("Name a fruit.", "And another?"):
            question = {"role": "user", "content": content}
            response = turn(input=[question], previous_response_id=previous)
            history += [question, *response["output"]]
            previous = response["id"]
        compacted = responses.compact(model=request["model"], input=history, extra_body=request | IDS).to_dict()
        openai.types.responses.ResponseCompactionItem.model_validate(compacted["output"][-1])
        return [compacted, turn(input=[*compacted["output"], {"role": "user", "content": "Go on."}])]
