"""A FastAPI service that takes messages and reminders, and answers them with a worker in the same process.

    python examples/web_service.py service.db 8000
    curl localhost:8000/chats/ada --json '{"text": "Hello", "id": "1"}'
    curl localhost:8000/chats/ada

A request only delivers its message, so it returns at once, and a restart loses nothing.
"""

import asyncio
import contextlib
import sys
import time

import uvicorn
from fastapi import FastAPI, HTTPException
from pydantic import BaseModel

import tlstore


class Input(BaseModel):
    text: str
    id: str  # A client that retries with the same id is answered once.
    delay: float = 0


async def model(history):
    """Stands in for a provider."""
    await asyncio.sleep(0.05)
    return {"role": "assistant", "content": f"You said: {history[-1]['content']}"}


async def answer(run):
    session = await run.load(run.id)
    await run.inbox.admit(session)
    if session.messages and session.messages[-1].role == "user":
        session.messages.append(await model(session.read_messages()))
    await run.finalize(session)


@contextlib.asynccontextmanager
async def lifespan(app):
    async with tlstore.aio.open(app.state.path) as repo, asyncio.TaskGroup() as tasks:
        app.state.repo, worker = repo, tlstore.Worker(repo, answer, concurrency=16)
        tasks.create_task(worker.serve())
        yield
        worker.stop()


app = FastAPI(lifespan=lifespan)


@app.post("/chats/{chat}", status_code=202)
async def send(chat: str, input: Input):
    repo, message = app.state.repo, {"role": "user", "content": input.text}
    try:
        await repo.durable(chat)
        await repo.inbox.deliver(chat, message, message_id=input.id, at=time.time() + input.delay)
    except tlstore.InboxFull as error:
        raise HTTPException(429, str(error)) from None
    except (tlstore.InvalidInput, tlstore.Conflict) as error:
        raise HTTPException(400, str(error)) from None


@app.get("/chats/{chat}")
async def read(chat: str):
    if (session := await app.state.repo.load(chat)) is None:
        raise HTTPException(404)
    return session.read_messages()


@app.get("/queue")
async def queue():
    return [entry._asdict() for entry in await app.state.repo.queue.list()]


if __name__ == "__main__":
    app.state.path = sys.argv[1]
    uvicorn.run(app, port=int(sys.argv[2]))
