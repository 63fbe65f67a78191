"""An embedding client. Callers await one text each, and the API sees batches that stay within its limits.

    OPENAI_API_KEY=... python examples/embeddings.py < sentences.txt

OPENAI_BASE_URL chooses another compatible server. A 429 or an outage is retried, obeying Retry-After, and a
text that the API refuses fails only its own caller.
"""

import asyncio
import sys

from openai import AsyncOpenAI

from forebay import AsyncBatcher, Rate, Rejected

client = AsyncOpenAI(max_retries=0)  # the batcher retries, and counts that against the rate


async def call_api(texts):
    reply = await client.embeddings.create(model="text-embedding-3-small", input=texts)
    return [each.embedding for each in sorted(reply.data, key=lambda each: each.index)]  # one for each text


def tokens(text):
    """An estimate that is high for English. Use the model's tokenizer to get closer to the limit."""
    return len(text.encode()) // 3 + 1


embeddings = AsyncBatcher(
    call_api,
    batch_size=256,
    concurrency=4,
    size=tokens,
    rate=Rate(calls=10, size=20_000, per=1),
)


async def embed(text):
    return await embeddings.write(text, timeout=None)


async def main():
    texts = sys.stdin.read().splitlines()
    async with client, embeddings:
        vectors = await asyncio.gather(*map(embed, texts), return_exceptions=True)
    for vector in vectors:
        print("refused" if isinstance(vector, Rejected) else vector)


if __name__ == "__main__":
    asyncio.run(main())
