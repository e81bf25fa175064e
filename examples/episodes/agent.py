"""An ordinary agent on the OpenAI SDK. It knows nothing of Tokenwire, of tokens or of training."""

import json
from collections.abc import Callable

from openai import AsyncOpenAI

BOXES = ["red", "green", "blue", "black"]
OPEN_BOX = {
    "type": "function",
    "function": {
        "name": "open",
        "strict": True,
        "parameters": {
            "type": "object",
            "properties": {"box": {"enum": BOXES}},
            "required": ["box"],
            "additionalProperties": False,
        },
    },
}


async def answer(client: AsyncOpenAI, question: str, open_box: Callable[..., str]) -> str:
    """Opens one box, and answers from what was in it."""
    messages = [{"role": "user", "content": question}]
    request = {"model": "default", "tools": [OPEN_BOX], "temperature": 0}

    reply = await client.chat.completions.create(
        messages=messages, tool_choice="required", parallel_tool_calls=False, max_tokens=80, **request
    )
    message = reply.choices[0].message
    if reply.choices[0].finish_reason != "tool_calls":
        return ""
    [call] = message.tool_calls
    found = open_box(**json.loads(call.function.arguments))
    messages += [message, {"role": "tool", "tool_call_id": call.id, "content": found}]

    reply = await client.chat.completions.create(messages=messages, tool_choice="none", max_tokens=10, **request)
    return reply.choices[0].message.content or ""
