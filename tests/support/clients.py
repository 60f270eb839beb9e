"""One conversation through each API's real SDK, replayed as a plain client would replay it."""

import json
from dataclasses import dataclass

from openai.lib.streaming.chat import ChatCompletionStreamState

from tests.support.rig import TOOLS

FUNCTION = TOOLS[0]["function"]


@dataclass
class Said:
    reasoning: str
    text: str
    calls: list[tuple[str, dict]]
    was_cut: bool
    usage: tuple[int, int]


class Client:
    """`on_text` is called with each piece of streamed text."""

    def __init__(self, agent, stream, on_text=lambda piece: None):
        self.agent, self.stream, self.on_text = agent, stream, on_text
        self.history, self.call_ids = [], []

    def tell(self, text):
        self.history.append({"role": "user", "content": text})
        return self


class Chat(Client):
    async def ask(self, limit=500, **options):
        messages = [{"role": "system", "content": "Be brief."}, *self.history]
        request = {"model": "policy", "messages": messages, "tools": TOOLS, "max_tokens": limit, **options}
        if self.stream:
            reply = await self._accumulate(request)
        else:
            reply = await self.agent.openai.chat.completions.create(**request)
        message = reply.choices[0].message
        calls = message.tool_calls or []
        self.history.append(message.model_dump(exclude_none=True))
        self.call_ids = [call.id for call in calls]
        return Said(
            getattr(message, "reasoning_content", ""),
            message.content or "",
            [(call.function.name, json.loads(call.function.arguments)) for call in calls],
            reply.choices[0].finish_reason == "length",
            (reply.usage.prompt_tokens, reply.usage.completion_tokens),
        )

    async def _accumulate(self, request):
        state = ChatCompletionStreamState()
        usage = {"stream": True, "stream_options": {"include_usage": True}}
        async for chunk in await self.agent.openai.chat.completions.create(**request, **usage):
            state.handle_chunk(chunk)
            if chunk.choices and chunk.choices[0].delta.content:
                self.on_text(chunk.choices[0].delta.content)
        return state.current_completion_snapshot

    def answer(self, text):
        self.history += [{"role": "tool", "tool_call_id": id, "content": text} for id in self.call_ids]
        return self


class Responses(Client):
    async def ask(self, limit=500, **options):
        request = {"model": "policy", "instructions": "Be brief.", "input": self.history, "max_output_tokens": limit}
        request |= {"tools": [{"type": "function", **FUNCTION}], **options}
        reply = await (self._accumulate(request) if self.stream else self.agent.openai.responses.create(**request))
        self.history += [item.model_dump(exclude_none=True) for item in reply.output]
        calls = [item for item in reply.output if item.type == "function_call"]
        self.call_ids = [call.call_id for call in calls]
        return Said(
            "".join(part.text for item in reply.output if item.type == "reasoning" for part in item.content),
            reply.output_text,
            [(call.name, json.loads(call.arguments)) for call in calls],
            reply.status == "incomplete",
            (reply.usage.input_tokens, reply.usage.output_tokens),
        )

    async def _accumulate(self, request):
        events = []
        async with self.agent.openai.responses.stream(**request) as stream:
            async for event in stream:
                events.append(event)
                if event.type == "response.output_text.delta" and event.delta:
                    self.on_text(event.delta)
        response = events[-1].response
        if response.error:
            raise RuntimeError(response.error.message)
        assert [event.sequence_number for event in events] == list(range(len(events)))
        done = [event for event in events if event.type == "response.output_item.done"]
        assert [(e.output_index, e.item.id) for e in done] == [(n, item.id) for n, item in enumerate(response.output)]
        assert "".join(e.delta for e in events if e.type == "response.output_text.delta") == response.output_text
        return response

    def answer(self, text):
        self.history += [{"type": "function_call_output", "call_id": id, "output": text} for id in self.call_ids]
        return self


class Messages(Client):
    def request(self):
        tool = {
            "name": FUNCTION["name"],
            "description": FUNCTION["description"],
            "input_schema": FUNCTION["parameters"],
        }
        return {"model": "policy", "system": "Be brief.", "messages": self.history, "tools": [tool]}

    async def ask(self, limit=500, **options):
        request = self.request() | {"max_tokens": limit, **options}
        if self.stream:
            async with self.agent.anthropic.messages.stream(**request) as stream:
                async for piece in stream.text_stream:
                    self.on_text(piece)
                reply = await stream.get_final_message()
        else:
            reply = await self.agent.anthropic.messages.create(**request)
        self.history.append({"role": "assistant", "content": [b.model_dump(exclude_none=True) for b in reply.content]})
        calls = [block for block in reply.content if block.type == "tool_use"]
        self.call_ids = [call.id for call in calls]
        return Said(
            "".join(block.thinking for block in reply.content if block.type == "thinking"),
            "".join(block.text for block in reply.content if block.type == "text"),
            [(call.name, call.input) for call in calls],
            reply.stop_reason == "max_tokens",
            (reply.usage.input_tokens, reply.usage.output_tokens),
        )

    def answer(self, text):
        return self.tell([{"type": "tool_result", "tool_use_id": id, "content": text} for id in self.call_ids])


CLIENTS = [Chat, Responses, Messages]
