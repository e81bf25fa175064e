"""What transformers and jinja2 make of templates. A failure is None."""

import json

from transformers.utils.chat_template_utils import _compile_jinja_template

from reference_tokenizer import load


def attempt(render, *args, **keywords):
    try:
        return render(*args, **keywords)
    except Exception:
        return None


def render_sources(sources, variables):
    return [attempt(lambda text: _compile_jinja_template(text).render(json.loads(variables)), text) for text in sources]


def render_chats(model, file, bodies):
    """Each body is a chat request as JSON text, and is prepared as docs/api.md says."""
    with open(file, encoding="utf-8") as handle:
        template = handle.read()
    prompts = []
    for request in map(json.loads, bodies):
        for message in request["messages"]:
            message["content"] = message["content"] or ""
            for call in message.get("tool_calls", []):
                # DeepSeek's templates fail unless the arguments stay text.
                if "+ tool['function']['arguments'] +" not in template or "is string" in template:
                    call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        continues = request.get("continue_final_message", False)
        prompt = attempt(
            load(model).apply_chat_template,
            request["messages"],
            chat_template=template,
            tools=request.get("tools"),
            add_generation_prompt=request.get("add_generation_prompt", not continues),
            continue_final_message=continues,
            tokenize=False,
            **request.get("chat_template_kwargs", {}),
        )
        prompts.append(prompt)
    return prompts
