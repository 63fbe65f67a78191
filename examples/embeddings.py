"""An embedding client. Callers await one text each, and the API sees batches that stay within its limits.

    OPENAI_API_KEY=... python examples/embeddings.py < sentences.txt

OPENAI_BASE_URL chooses another compatible server. A 429 or an outage is retried, obeying Retry-After, and a
text that the API refuses fails only its own caller.
"""

import asyncio
import sys

from openai import AsyncOpenAI, BadRequestError

from forebay import Rate, batched

client = AsyncOpenAI(max_retries=0)  # `batched` retries, and counts that against the rate


def tokens(text):
    """An estimate that is high for English. Use the model's tokenizer to get closer to the limit."""
    return len(text.encode()) // 3 + 1


@batched(batch_size=256, concurrency=4, size=tokens, rate=Rate(calls=10, size=20_000, per=1), timeout=None)
async def embed(texts: list[str]) -> list[list[float]]:
    reply = await client.embeddings.create(model="text-embedding-3-small", input=texts)
    return [each.embedding for each in sorted(reply.data, key=lambda each: each.index)]


async def describe(text):
    try:
        return await embed(text)
    except BadRequestError:
        return "refused"


async def main():
    async with client:
        lines = await asyncio.gather(*map(describe, sys.stdin.read().splitlines()))
    print(*lines, sep="\n")


if __name__ == "__main__":
    asyncio.run(main())
