"""The conversations that the benchmarks store: generated from a seed, or read from a file."""

import itertools
import json
import random


class Corpus:
    """Conversations of OpenAI chat messages."""

    def __init__(self, conversations):
        self.conversations = conversations
        # A long session does not repeat its system prompt.
        self.pool = [message for chat in conversations for message in chat if message["role"] != "system"]

    @classmethod
    def read(cls, path):
        with open(path, encoding="utf-8-sig") as lines:
            return cls([json.loads(line)["messages"] for line in lines if line.strip()])

    @classmethod
    def generate(cls, seed=1):
        """Sizes follow real agent chats: a median near 230 bytes, 1.2 KB at p90, 6 KB at p99, 50 KB at most."""
        rng = random.Random(seed)
        words = ["".join(rng.choices("etaoinshrdlucmfwyp", k=rng.randint(2, 9))) for _ in range(5000)]
        weights = list(itertools.accumulate(1 / rank for rank in range(1, len(words) + 1)))

        def text(median):
            size = min(50_000, int(rng.lognormvariate(0, 1.3) * median) + 8)
            lines = [" ".join(rng.choices(words, cum_weights=weights, k=14)) for _ in range(size // 70 + 1)]
            return "\n".join(lines)[:size]

        def turn():
            call_id, arguments = f"call_{rng.getrandbits(96):024x}", json.dumps({"query": text(30)})
            call = {"id": call_id, "type": "function", "function": {"name": "lookup", "arguments": arguments}}
            return [
                {"role": "user", "content": text(110)},
                {"role": "assistant", "content": None, "tool_calls": [call]},
                {"role": "tool", "tool_call_id": call_id, "name": "lookup", "content": text(450)},
                {"role": "assistant", "content": text(220)},
            ]

        return cls(
            [
                [{"role": "system", "content": text(400)}, *(m for _ in range(rng.randint(3, 12)) for m in turn())]
                for _ in range(120)
            ]
        )

    def messages(self, count):
        return list(itertools.islice(itertools.cycle(self.pool), count))

    def turns(self):
        """Endless batches of four messages."""
        pool = itertools.cycle(self.pool)
        while True:
            yield list(itertools.islice(pool, 4))

    def exchanges(self):
        """Endless turns that begin with a user's message and have each call's result."""
        starts = [index for index, message in enumerate(self.pool) if message["role"] == "user"]
        whole = [self.pool[start:end] for start, end in itertools.pairwise(starts) if 2 <= end - start <= 10]
        return itertools.cycle(whole)

    def fill(self, chat, count):
        """Append `count` messages to a session, and return it."""
        messages = self.messages(count)
        for start in range(0, count, 1000):
            chat.append(messages[start : start + 1000])
        return chat
