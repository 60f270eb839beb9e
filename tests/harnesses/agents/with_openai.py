"""A loop on the OpenAI SDK that gives up on a request after a minute, and doesn't try again."""

import json
import subprocess
import sys

from openai import OpenAI

SCHEMA = {"type": "object", "properties": {"command": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "bash", "description": "Run a command.", "parameters": SCHEMA}}]

client, messages = OpenAI(timeout=60, max_retries=0), [{"role": "user", "content": sys.argv[-1]}]
while (
    reply := client.chat.completions.create(model="policy", messages=messages, tools=TOOLS).choices[0].message
).tool_calls:
    messages.append(reply)
    for call in reply.tool_calls:
        output = subprocess.getoutput(json.loads(call.function.arguments)["command"])
        messages.append({"role": "tool", "tool_call_id": call.id, "content": output})
print(reply.content)
