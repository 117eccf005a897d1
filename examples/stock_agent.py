"""An agent that knows only the `openai` client. It has a model name an item, looks it up, and asks for the count."""

import re

from openai import AsyncOpenAI

RULES = "You run a store."


async def count_stock(openai: AsyncOpenAI, model: str, item: str, stock: dict[str, int]) -> int | None:
    """The model's answer to how many there are of `item`, if it gives a number."""
    messages = [
        {"role": "system", "content": RULES},
        {"role": "user", "content": f"How many {item} do we have? Name the item to look up."},
    ]
    reply = (
        (await openai.chat.completions.create(model=model, messages=messages, max_tokens=8))
        .choices[0]
        .message
    )
    named = next(
        (word for word in re.findall("[a-z]+", (reply.content or "").lower()) if word in stock), None
    )
    found = f"Stock of {named}: {stock[named]}." if named else "No such item."
    messages += [reply, {"role": "user", "content": f"{found} So how many?"}]
    reply = (
        (await openai.chat.completions.create(model=model, messages=messages, max_tokens=8))
        .choices[0]
        .message
    )
    return int(number[0]) if (number := re.search(r"\d+", reply.content or "")) else None
