"""An agent with one tool. It knows nothing of tokens or trainers, and runs unchanged under each."""

import ast
import json
import operator
import re

from openai import AsyncOpenAI

MAX_TURNS = 6
OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}
CALCULATE = {
    "name": "calculate",
    "description": "Work out an expression of numbers, brackets and + - * /.",
    "parameters": {"type": "object", "properties": {"expression": {"type": "string"}}, "required": ["expression"]},
}


async def agent(session, task):
    """The reward is 1 if the last number of the final reply is the task's label."""
    messages, tools = list(task["prompt"]), [{"type": "function", "function": CALCULATE}]
    async with AsyncOpenAI(base_url=session.base_url, api_key=session.api_key) as client:
        for _ in range(MAX_TURNS):
            answer = await client.chat.completions.create(model="policy", messages=messages, tools=tools)
            reply = answer.choices[0].message
            if not reply.tool_calls:
                return float(re.findall(r"-?\d+(?:\.\d+)?", reply.content or "")[-1:] == [str(task["label"])])
            messages.append(reply)
            for call in reply.tool_calls:
                messages.append(
                    {"role": "tool", "tool_call_id": call.id, "content": calculate(call.function.arguments)}
                )
    return 0.0


def calculate(arguments):
    """A bad call is the policy's doing, so it gets an answer. Raising would abort the session, unscored."""
    try:
        return f"{evaluate(ast.parse(json.loads(arguments)['expression'], mode='eval').body):.12g}"
    except Exception as error:
        return f"Error: {error!r}"


def evaluate(node):
    match node:
        case ast.Constant(int() | float() as number):
            return number
        case ast.UnaryOp(ast.USub(), operand):
            return -evaluate(operand)
        case ast.BinOp(left, op, right) if type(op) in OPERATORS:
            return OPERATORS[type(op)](evaluate(left), evaluate(right))
    raise ValueError("only numbers, brackets and + - * / are allowed")
