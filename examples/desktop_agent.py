"""A desktop assistant that streams, asks before it acts, takes input mid-run, stops, and survives being killed.

    python examples/desktop_agent.py chat.db

Type a message at any time; one with "delete" in it calls a tool. /help lists the commands, which are in
desktop_window.py, and Ctrl-D quits. Kill it whenever you like, and start it again.
"""

import sys
import threading
import time

from desktop_window import Window

import tlstore

CONTEXT_LIMIT = 12
TOKEN_BUDGET = 8000


def model(history):
    """Stands in for a provider that takes OpenAI chat messages. It yields pieces of text, or one tool call."""
    last = history[-1]
    heard = last["content"] if isinstance(last["content"], str) else "an image"
    if last["role"] == "user" and "delete" in heard:
        function = {"name": "delete_files", "arguments": "{}"}
        yield {"id": f"call-{time.time_ns()}", "type": "function", "function": function}
        return
    for word in f"Noted: {heard}".split():
        time.sleep(0.05)
        yield f"{word} "


def message_from(provider, text, calls):
    """Each provider's reply is stored in its own form."""
    if provider == "anthropic" and not calls:
        thinking = {"type": "thinking", "thinking": "Take a note.", "signature": "c2lnbmVk"}
        return {"role": "assistant", "content": [thinking, {"type": "text", "text": text}]}
    return {"role": "assistant", "content": text} | ({"tool_calls": calls} if calls else {})


def reply(run, provider):
    """Stream one reply. Other processes see it grow, as the turn's draft."""
    chat, text, calls = run.durable(run.id), "", []
    turn_id, outcome = f"reply-{time.time_ns()}", tlstore.TurnOutcome.SUCCESS
    with chat.stream(turn_id) as stream:
        for piece in model(chat.read_messages(max_tokens=TOKEN_BUDGET, dialect="chat")):
            if isinstance(piece, dict):
                calls.append(piece)
            else:
                stream.write(piece)
                print(piece, end="", flush=True)
                text += piece
            if run.interrupted:
                calls, outcome = [], tlstore.TurnOutcome.CANCELLED
                print("[stopped]", end="")
                break
    with run.transaction():
        (entry_id,) = chat.finalize_turn(turn_id, [message_from(provider, text, calls)], outcome=outcome).entry_ids
        chat.annotate(entry_id, {"provider": provider})
        run.update(run.id, lambda session: session.metadata.update(unread=True))
        for call in calls:
            run.questions.ask(run.id, call["id"], f"Run {call['function']['name']}?", call_id=call["id"])
    print(flush=True)


def settle(run, question):
    """Run or refuse a tool call. Only one run ever gets the answer, so a crash cannot run the tool twice."""
    approved = run.questions.claim(run.id, question.id)
    if approved:
        print("[deleting files]", flush=True)
        time.sleep(0.2)
    outcome = {True: "Deleted.", False: "Not allowed.", None: "The app closed while the tool ran."}[approved]
    run.durable(run.id).append([{"role": "tool", "tool_call_id": question.call_id, "content": outcome}])


def compact(run, session):
    """Swap all but the latest messages for a summary. They stay stored and searchable."""
    active = [message for message in session.messages if not message.archived]
    if len(active) > CONTEXT_LIMIT:
        staged = session.copy()
        staged.archive(through=active[-5].id, summary="Summary: the user has been giving notes.")
        run.checkpoint_retrieval_window(session, staged)
        print("[compacted]", flush=True)


def advance(run):
    """Work until the assistant has had the last word, or needs an approval."""
    chat = run.durable(run.id)
    for turn_id, text in chat.drafts().items():
        chat.finalize_turn(turn_id, [{"role": "assistant", "content": text}], outcome=tlstore.TurnOutcome.ERROR)
        print(f"[recovered] {text}", flush=True)
    while not run.interrupted:
        for question in run.questions.pending(run.id):
            if question.state == "pending":
                print(f"{question.payload} /yes or /no", flush=True)
                return
            settle(run, question)
        session = run.load(run.id)
        run.inbox.admit(session)
        if not session.messages or session.messages[-1].role == "assistant":
            return
        compact(run, session)
        reply(run, session.metadata.get("provider", "openai"))


def main(path):
    with tlstore.open(path) as repo:
        keyboard = threading.Thread(target=Window(repo).read, args=(sys.stdin,), daemon=True)
        # A killed instance may still hold leases, and there is no need to wait for them to expire.
        unfinished = {entry.id for entry in repo.queue.list(state="running")}
        for id in unfinished | {question.session_id for question in repo.questions.pending()}:
            with repo.acquire(id, "startup", force=True) as run:
                advance(run)
        keyboard.start()
        while True:
            quitting = not keyboard.is_alive()
            if run := repo.acquire_next("desktop", wait=0.2):
                with run:
                    advance(run)
            elif quitting:
                return


if __name__ == "__main__":
    main(sys.argv[1])
