"""What transformers makes of a model's tokenizer.json and chat template."""

import functools
import json

# AutoTokenizer may rebuild a tokenizer from its own idea of the architecture. This class reads tokenizer.json as it is.
from transformers import PreTrainedTokenizerFast

load = functools.cache(PreTrainedTokenizerFast.from_pretrained)


def encode(model, text, add_special_tokens=True):
    return load(model).encode(text, add_special_tokens=add_special_tokens)


def decode(model, ids, skip_special_tokens=False):
    return load(model).decode(ids, skip_special_tokens=skip_special_tokens)


def chat_prompt(model, body):
    """The prompt IDs for a chat request. The body comes as JSON text, so that its floats and key order survive."""
    request = json.loads(body)
    for message in request["messages"]:
        for call in message.get("tool_calls", []):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    continues = request.get("continue_final_message", False)
    return load(model).apply_chat_template(
        request["messages"],
        tools=request.get("tools"),
        add_generation_prompt=not continues,
        continue_final_message=continues,
        return_dict=False,
        **request.get("chat_template_kwargs", {}),
    )
