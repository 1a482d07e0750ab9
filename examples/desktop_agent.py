"""A desktop assistant that streams, asks before it acts, takes input mid-run, stops, and survives being killed.

    python examples/desktop_agent.py chat.db

Type a message at any time; one with "delete" in it calls a tool. /yes and /no answer an approval, /stop cuts a
reply short, and Ctrl-D quits. Kill it whenever you like, and start it again.
"""

import sys
import threading
import time

import tlstore

CHAT = "chat"
CONTEXT_LIMIT = 12


def model(history):
    """Stands in for a provider. It yields pieces of text, or one tool call."""
    last = history[-1]
    if last["role"] == "user" and "delete" in last["content"]:
        function = {"name": "delete_files", "arguments": "{}"}
        yield {"id": f"call-{time.time_ns()}", "type": "function", "function": function}
        return
    for word in f"Noted: {last['content']}".split():
        time.sleep(0.05)
        yield f"{word} "


def reply(run):
    """Stream one reply. Each piece is stored as a draft before it is shown."""
    chat, text, calls = run.durable(CHAT), "", []
    turn_id, outcome = f"reply-{chat.session().head}", tlstore.TurnOutcome.SUCCESS
    for piece in model(chat.read_messages()):
        if isinstance(piece, dict):
            calls.append(piece)
        else:
            chat.append_draft(turn_id, piece)
            print(piece, end="", flush=True)
            text += piece
        if run.interrupted:
            calls, outcome = [], tlstore.TurnOutcome.CANCELLED
            print("[stopped]", end="")
            break
    message = {"role": "assistant", "content": text} | ({"tool_calls": calls} if calls else {})
    with run.transaction():
        chat.finalize_turn(turn_id, [message], outcome=outcome)
        for call in calls:
            run.questions.ask(CHAT, call["id"], f"Run {call['function']['name']}?", call_id=call["id"])
    print(flush=True)


def settle(run, question):
    """Run or refuse a tool call. Only one run ever gets the answer, so a crash cannot run the tool twice."""
    approved = run.questions.claim(CHAT, question.id)
    if approved:
        print("[deleting files]", flush=True)
        time.sleep(0.2)
    outcome = {True: "Deleted.", False: "Not allowed.", None: "The app closed while the tool ran."}[approved]
    run.durable(CHAT).append([{"role": "tool", "tool_call_id": question.call_id, "content": outcome}])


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
    chat = run.durable(CHAT)
    for turn_id, text in chat.drafts().items():
        chat.finalize_turn(turn_id, [{"role": "assistant", "content": text}], outcome=tlstore.TurnOutcome.ERROR)
        print(f"[recovered] {text}", flush=True)
    while not run.interrupted:
        for question in run.questions.pending(CHAT):
            if question.state == "pending":
                print(f"{question.payload} /yes or /no", flush=True)
                return
            settle(run, question)
        session = run.load(CHAT)
        run.inbox.admit(session)
        if not session.messages or session.messages[-1].role == "assistant":
            return
        compact(run, session)
        reply(run)


def read_keyboard(repo):
    """The UI thread holds no lease and never waits for the model."""
    for line in filter(None, map(str.strip, sys.stdin)):
        if line == "/stop":
            repo.interrupt(CHAT)
        elif line in ("/yes", "/no"):
            for question in repo.questions.pending(CHAT):
                repo.questions.answer(CHAT, question.id, line == "/yes")
        else:
            repo.inbox.deliver(CHAT, {"role": "user", "content": line})


def main(path):
    with tlstore.open(path) as repo:
        repo.load_or_create(CHAT)
        keyboard = threading.Thread(target=read_keyboard, args=(repo,), daemon=True)
        keyboard.start()
        # A killed instance may still hold the lease, and there is no need to wait for it to expire.
        with repo.acquire(CHAT, "startup", force=True) as run:
            advance(run)
        while True:
            quitting = not keyboard.is_alive()
            if run := repo.acquire_next("desktop", wait=0.2):
                with run:
                    advance(run)
            elif quitting:
                return


if __name__ == "__main__":
    main(sys.argv[1])
