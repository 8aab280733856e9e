#!/usr/bin/env python3
"""Drive `ingot serve` on loopback with the real `openai` and `prometheus_client` packages.

Run it from a built checkout: `python tests/clients.py`.
"""

import json
import unittest
from typing import Any, Literal

import openai
import pydantic
from replica import KEY, Replica, serving

FLAGS = "--enable-auto-tool-choice --tool-call-parser hermes --reasoning-parser qwen3"
CHAT: dict[str, Any] = {"model": "tiny", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 300}


class Weather(pydantic.BaseModel):
    unit: Literal["C", "F"]
    raining: bool


def saying(text: str) -> dict[str, Any]:
    """The fields that make even a random model write exactly `text`."""
    return {"structured_outputs": {"choice": [text]}}


class Clients(unittest.TestCase):
    server: Replica
    client: openai.OpenAI

    @classmethod
    def setUpClass(cls) -> None:
        cls.server = cls.enterClassContext(serving(*FLAGS.split()))
        cls.client = cls.enterClassContext(
            openai.OpenAI(base_url=f"{cls.server.url}/v1", api_key=KEY, max_retries=0)
        )

    def test_models(self) -> None:
        self.assertEqual([model.id for model in self.client.models.list()], ["tiny"])

    def test_completions_whole_and_streamed(self) -> None:
        request: dict[str, Any] = {"model": "tiny", "prompt": "Hi", "seed": 1, "echo": True, "logprobs": 2}
        whole = self.client.completions.create(**request)
        stream = self.client.completions.create(
            **request, stream=True, stream_options={"include_usage": True}
        )
        *chunks, last = stream
        self.assertEqual("".join(chunk.choices[0].text for chunk in chunks), whole.choices[0].text)
        self.assertEqual(last.usage, whole.usage)
        self.assertEqual(len(whole.choices[0].logprobs.token_logprobs), whole.usage.total_tokens)

    def test_chat_whole_and_streamed(self) -> None:
        request: dict[str, Any] = CHAT | {"logprobs": True, "extra_body": saying("<think>Hm.</think>Héllo")}
        whole = self.client.chat.completions.create(**request)
        openai.types.chat.ChatCompletion.model_validate(whole.model_dump())
        with self.client.chat.completions.stream(**request) as stream:
            streamed = stream.get_final_completion()
        for reply in whole, streamed:
            message = reply.choices[0].message.model_dump()
            self.assertEqual(
                [message[key] for key in ("role", "reasoning", "content")], ["assistant", "Hm.", "Héllo"]
            )

    def test_tool_calls_whole_streamed_and_answered(self) -> None:
        arguments = {"unit": "C", "raining": True}
        call = f"<tool_call>{json.dumps({'name': 'Weather', 'arguments': arguments})}</tool_call>"
        request: dict[str, Any] = CHAT | {"tools": [openai.pydantic_function_tool(Weather)]}
        whole = self.client.chat.completions.create(**request, extra_body=saying(call * 2))
        with self.client.chat.completions.stream(**request, extra_body=saying(call * 2)) as stream:
            streamed = stream.get_final_completion()
        for reply in whole, streamed:
            calls = reply.choices[0].message.tool_calls or []
            self.assertEqual(reply.choices[0].finish_reason, "tool_calls")
            self.assertEqual([json.loads(call.function.arguments) for call in calls], [arguments] * 2)

        message = whole.choices[0].message
        answer = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Rain"}
        request["messages"] = [*request["messages"], message, answer]
        self.assertEqual(
            self.client.chat.completions.create(**request, extra_body=saying("Wet"))
            .choices[0]
            .message.content,
            "Wet",
        )

    def test_a_required_call_fits_its_schema(self) -> None:
        tools = [openai.pydantic_function_tool(Weather)]
        reply = self.client.chat.completions.parse(
            **CHAT, tools=tools, tool_choice="required", parallel_tool_calls=False
        )
        [call] = reply.choices[0].message.tool_calls or []
        self.assertIsInstance(call.function.parsed_arguments, Weather)

    def test_a_reply_fits_its_schema(self) -> None:
        reply = self.client.chat.completions.parse(**CHAT, response_format=Weather)
        self.assertIsInstance(reply.choices[0].message.parsed, Weather)

    def test_errors(self) -> None:
        with self.assertRaisesRegex(openai.BadRequestError, "maximum context length"):
            self.client.completions.create(model="tiny", prompt="Hi", max_tokens=10**6)
        with self.assertRaises(openai.NotFoundError):
            self.client.completions.create(model="other", prompt="Hi")
        with self.assertRaises(openai.AuthenticationError):
            self.client.with_options(api_key="wrong").models.list()

    def test_a_failure_in_a_stream_raises(self) -> None:
        no_token_left = saying("Hi") | {"allowed_token_ids": [0]}
        stream = self.client.completions.create(
            model="tiny", prompt="Hi", stream=True, extra_body=no_token_left
        )
        with self.assertRaisesRegex(openai.APIError, "allow no token"):
            list(stream)

    def test_metrics(self) -> None:
        self.client.completions.create(model="tiny", prompt="Hi")
        families = self.server.metrics()
        kinds = {
            "vllm:num_requests_waiting": "gauge",
            "vllm:generation_tokens": "counter",
            "vllm:time_to_first_token_seconds": "histogram",
            "ingot:step_tokens": "histogram",
        }
        self.assertEqual({name: families[name].type for name in kinds}, kinds)
        [generated] = families["vllm:generation_tokens"].samples
        self.assertEqual(generated.labels, {"model_name": "tiny", "engine": "0"})
        self.assertGreater(generated.value, 0)


if __name__ == "__main__":
    # The client calls /v1/completions deprecated, but vLLM's users rely on it.
    unittest.main(warnings="ignore")
