"""A tool loop in the OpenAI Agents SDK."""

from typing import Literal

import agents
import openai


async def tool_loop(url, model, api, streamed):
    """Forces a first call. The SDK then runs the tool, sends its result and lets the model answer."""
    cities = []

    @agents.function_tool
    def weather(city: Literal["Paris", "Zürich"]) -> str:
        """Tells the weather in a city."""
        cities.append(city)
        return "It is sunny."

    adapter = {"responses": agents.OpenAIResponsesModel, "chat": agents.OpenAIChatCompletionsModel}[api]
    agent = agents.Agent(
        name="Forecaster",
        model=adapter(model, openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)),
        model_settings=agents.ModelSettings(
            tool_choice="weather",
            temperature=0,
            max_tokens=128,
            # The SDK raises on a response that is cut short, and a small model rambles: end at the first full stop.
            extra_body={"stop": ["."]},
        ),
        tools=[weather],
    )
    question = "What is the weather in Paris?"
    if streamed:
        result = agents.Runner.run_streamed(agent, question)
        async for _ in result.stream_events():
            pass
    else:
        result = await agents.Runner.run(agent, question)
    return {"cities": cities, "items": [item.type for item in result.new_items], "answer": result.final_output}
