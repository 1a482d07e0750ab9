import contextlib
import os
import re
import subprocess
import sys
from pathlib import Path

import httpx

import tlstore
from tests.scheduling.test_worker import until
from tests.systems import needs_signals

ROOT = Path(tlstore.__file__).parents[1]


@contextlib.contextmanager
def service(path):
    command = [sys.executable, ROOT / "examples" / "web_service.py", path, "0"]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    with subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, env=environment
    ) as server:
        try:
            url = next(found[0] for line in server.stderr if (found := re.search(r"http://127\.0\.0\.1:\d+", line)))
            with httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
                yield client
            server.terminate()
            assert "shutdown complete" in server.communicate(timeout=60)[1]
        finally:
            server.kill()


@needs_signals
def test_the_web_service_answers_once_and_keeps_a_reminder_across_its_shutdown(path):
    with service(path) as client:
        for body in [{"text": "Hello", "id": "1"}] * 2 + [{"text": "Remind me", "id": "2", "delay": 3600}]:
            assert client.post("/chats/ada", json=body).status_code == 202
        assert client.post("/chats/ada", json={"text": "Other", "id": "1"}).status_code == 400
        until(lambda: [entry["state"] for entry in client.get("/queue").json()] == ["waiting"])
        assert [message["content"] for message in client.get("/chats/ada").json()] == ["Hello", "You said: Hello"]
    with tlstore.open(path) as repo:
        assert [item.message.text for item in repo.inbox.pending("ada")] == ["Remind me"]
