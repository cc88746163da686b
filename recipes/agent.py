"""Answer a question with a tool, through the OpenAI client: the model calls it, and then answers.

Serve agent.yaml, install openai, and run `python agent.py "YOUR QUESTION"`.
"""

import json
import os
import sys
from typing import Any

from openai import OpenAI

BASE_URL = os.environ.get("FMA_URL", "http://127.0.0.1:8000") + "/v1"
API_KEY = os.environ.get("FMA_API_KEY", "none")
TEMPERATURES = {"Lisbon": 23, "Oslo": 7, "Paris": 16}
TOOL: Any = {
    "name": "get_temperature",
    "description": "Get the temperature in a city.",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string", "enum": list(TEMPERATURES)}},
        "required": ["city"],
        "additionalProperties": False,
    },
    "strict": True,
}


def get_temperature(city: str) -> str:
    return f"The temperature in {city} is {TEMPERATURES[city]} degrees."


def main(question: str) -> None:
    client = OpenAI(base_url=BASE_URL, api_key=API_KEY)
    messages: list[Any] = [{"role": "user", "content": question}]
    # This model is too small to decide when to call a tool, so it is told. With a model that was
    # trained for tools, send "auto" in every round.
    tool_choices: list[Any] = [{"type": "function", "function": {"name": TOOL["name"]}}, "none"]
    for tool_choice in tool_choices:
        response = client.chat.completions.create(
            model="agent",
            messages=messages,
            tools=[{"type": "function", "function": TOOL}],
            tool_choice=tool_choice,
            temperature=0,
            max_completion_tokens=60,
        )
        reply = response.choices[0].message
        if not reply.tool_calls:
            print("Answer:", reply.content)
            return
        messages.append(reply)
        for call in reply.tool_calls:
            assert call.type == "function"
            print("Call:", call.function.name, call.function.arguments)
            result = get_temperature(**json.loads(call.function.arguments))
            print("Result:", result)
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


if __name__ == "__main__":
    main(" ".join(sys.argv[1:]) or "What is the temperature in Oslo?")
