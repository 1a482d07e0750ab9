"""Stands in for the Claude CLI: one scripted turn with a tool call, whose answer shows what was resumed."""

import json
import os
import sys
import uuid
from pathlib import Path

SESSION = "11111111-1111-4111-8111-111111111111"
project = Path(os.environ["CLAUDE_CONFIG_DIR"], "projects", os.environ["PROJECT_KEY"])
transcript, subagent = project / f"{SESSION}.jsonl", project / SESSION / "subagents" / "agent-1.jsonl"


def send(**frame):
    print(json.dumps(frame), flush=True)


def read(file):
    return [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []


def turn(prompt):
    resumed = {"main": read(transcript), "subagent": read(subagent)}
    entries, parent = [], resumed["main"][-1]["uuid"] if resumed["main"] else None
    for role, content in (
        ("user", prompt),
        ("assistant", [{"type": "tool_use", "id": "t1", "name": "weather", "input": {"city": "Oslo"}}]),
        ("user", [{"type": "tool_result", "tool_use_id": "t1", "content": "drizzle"}]),
        ("assistant", [{"type": "text", "text": "Wet."}]),
    ):
        entry = {"type": role, "uuid": str(uuid.uuid4()), "parentUuid": parent, "sessionId": SESSION}
        entries.append({**entry, "message": {"role": role, "content": content}})
        parent = entry["uuid"]
    for file, batch in ((transcript, entries[:3]), (subagent, entries[:1]), (transcript, entries[1:])):
        send(type="transcript_mirror", filePath=str(file), entries=batch)
    totals = {"duration_ms": 1, "duration_api_ms": 1, "num_turns": 1}
    send(type="result", subtype="success", is_error=False, session_id=SESSION, result=json.dumps(resumed), **totals)


for line in sys.stdin:
    frame = json.loads(line)
    if frame["type"] == "control_request":
        reply = {"subtype": "success", "request_id": frame["request_id"], "response": {}}
        send(type="control_response", response=reply)
    elif frame["type"] == "user":
        turn(frame["message"]["content"])
        break
