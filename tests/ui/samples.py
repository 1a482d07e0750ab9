"""Stores for the viewer's tests."""

import base64
import json
from urllib.parse import urlencode

import tlstore
from tests.messages import assistant, call, result, user

KEY = "ghp_" + "a1B2c3D4e5F6" * 3
PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNkYPhfDwAChwGA60e6kgAAAABJRU5ErkJggg=="
)


def media(media_type, data, kind="image"):
    source = {"type": "base64", "media_type": media_type, "data": base64.b64encode(data).decode()}
    return {"type": kind, "source": source}


def everywhere(repo, text, name):
    """Put `text` in each place that a screen shows, and the shorter `name` in each that takes an id.

    Returns the addresses of those screens.
    """
    repo.create(name, model=name)
    repo.create(f"{name}/child", parent_id=name)
    repo.rename(name, text)
    chat = repo.durable(name)
    thought = assistant([{"type": "thinking", "thinking": text, "signature": "s"}])
    odd = [{"role": name, "content": text}, {"role": "system", "content": text}, {"unknown": text}, thought]
    calls = [call("c", name, json.dumps({"a": text})), result("c", text)]
    ids = chat.append([tlstore.Message(user(f"needle {text}"), id=name), *odd, *calls, assistant(text)]).entry_ids
    repo.branch(name, before=ids[-1])
    chat.annotate(chat.append([assistant(text)]).entry_ids[0], {"note": text})
    chat.finalize_turn(name, [], outcome=tlstore.TurnOutcome.ERROR)
    chat.append_draft(f"{name}2", f"{text} and so on.")
    repo.questions.ask(name, name, {"ask": text})
    repo.inbox.deliver(name, user(text))
    repo.queue.assign(name, queue=name)
    repo.queue.park(name, text)
    repo.usage.append(name, {name: 1})
    queries = [("", {}), ("", {"q": "needle"}), ("", {"parent": name}), ("queue", {}), ("usage", {"id": name})]
    queries += [("session", {"id": name}), ("session", {"id": name, "around": ids[-1]})]
    queries += [("session", {"id": f"{name}?"}), ("text", {"id": name, "entry": ids[-2], "text": 1})]
    return [f"{screen}?{urlencode(parameters)}" for screen, parameters in queries]
