"""The window of desktop_agent.py. It holds no lease and never waits for the model.

Run by itself, it is a second window that shows a chat's replies as they are streamed:

    python examples/desktop_window.py chat.db
"""

import base64
import mimetypes
import sys
from pathlib import Path

import tlstore


class Window:
    """Each method that has a docstring is a command, such as /open."""

    def __init__(self, repo):
        self.repo, self.chat = repo, repo.durable("chat")

    def read(self, keyboard):
        for line in filter(None, map(str.strip, keyboard)):
            name, _, rest = line[1:].partition(" ") if line.startswith("/") else ("say", "", line)
            try:
                self.commands().get(name, self.help)(rest)
            except (tlstore.Error, OSError) as error:
                print(f"[{error}]")
            sys.stdout.flush()

    def commands(self):
        return {
            name: getattr(self, name) for name, method in vars(Window).items() if callable(method) and method.__doc__
        }

    def set(self, **values):
        self.repo.update(self.chat.id, lambda session: session.metadata.update(values))

    def last(self, role):
        found = [entry for entry in self.chat.transcript(reverse=True) if entry.role == role]
        if not found:
            raise tlstore.NotFound(f"this chat has no {role} message yet")
        return found[0]

    def draw(self, entries, hit=None):
        for entry in entries:
            others = entry.alternatives
            place = f" ({others.index(entry.entry_id) + 1}/{len(others)})" if others else ""
            files = "".join(f"[{file.media_type}, {file.size} bytes]" for file in entry.attachments)
            print(f"{'>' if entry.entry_id == hit else ' '} {entry.role}{place}: {entry.content}{files}")

    def help(self, _):
        """List the commands."""
        for name, method in self.commands().items():
            print(f"/{name:<9}{method.__doc__}")

    def say(self, content):
        """TEXT: send a message, as a line without a slash does."""
        self.repo.inbox.deliver(self.chat.id, {"role": "user", "content": content})

    def image(self, path):
        """PATH: send an image."""
        url = f"data:{mimetypes.guess_type(path)[0]};base64,{base64.b64encode(Path(path).read_bytes()).decode()}"
        self.say([{"type": "image_url", "image_url": {"url": url}}])

    def stop(self, _):
        """Cut the reply short."""
        self.repo.interrupt(self.chat.id)

    def yes(self, _, allowed=True):
        """Allow the tool call."""
        for question in self.repo.questions.pending(self.chat.id):
            self.repo.questions.answer(self.chat.id, question.id, allowed)

    def no(self, _):
        """Refuse the tool call."""
        self.yes(_, allowed=False)

    def chats(self, folder):
        """[FOLDER]: draw the sidebar. A star marks a chat with an unread reply."""
        where = {"folder": folder} if folder else {}
        print(f"{self.repo.count(where=where | {'unread': True})} unread")
        for row in self.repo.list(where=where, order="message", metadata_keys=["folder", "unread"]):
            mark, place = "*" if row.metadata.get("unread") else " ", row.metadata.get("folder", "")
            print(f"{mark} {place}/{row.id}: {row.preview or ''}")

    def open(self, id, hit=None):
        """ID: open or start a chat, and mark it read."""
        self.chat = self.repo.durable(id or self.chat.id)
        self.set(unread=False)
        page = self.chat.transcript(around=hit, limit=5) if hit else self.chat.transcript(limit=5, reverse=True)[::-1]
        self.draw(page, hit)

    def move(self, folder):
        """FOLDER: file this chat."""
        self.set(folder=folder)

    def provider(self, name):
        """openai or anthropic: go on with another provider."""
        self.set(provider=name)

    def again(self, _):
        """Regenerate the last reply."""
        with self.repo.transaction():
            self.repo.branch(self.chat.id, before=self.last("assistant").entry_id)
            self.repo.queue.wake(self.chat.id)

    def edit(self, text):
        """TEXT: change your last message."""
        with self.repo.transaction():
            self.repo.branch(self.chat.id, before=self.last("user").entry_id)
            self.say(text)

    def back(self, _):
        """Switch to the previous alternative, at the last place that has one."""
        for entry in self.chat.transcript(reverse=True):
            if entry.alternatives:
                self.repo.switch(self.chat.id, to=entry.alternatives[entry.alternatives.index(entry.entry_id) - 1])
                break
        self.open("")

    def find(self, words):
        """WORDS: jump to the best match in any chat, on any line."""
        if hits := self.repo.search(words, partial=True, set_aside=True, limit=1):
            self.open(hits[0].session_id, hits[0].entry_id)
        else:
            print("[no match]")


def mirror(path, id="chat"):
    with tlstore.open(path) as repo:
        chat, changes, shown = repo.durable(id), repo.watch(repo.stats().revision, id=id), {}
        print(f"[watching {id}]", flush=True)
        for _ in changes:
            drafts = chat.drafts()
            for turn_id in shown.keys() - drafts.keys():
                turn = chat.get_turn(turn_id)
                print(f"\n[{turn.outcome if turn else 'gone'}]", flush=True)
            for turn_id, text in drafts.items():
                print(text.removeprefix(shown.get(turn_id, "")), end="", flush=True)
            shown = drafts


if __name__ == "__main__":
    mirror(*sys.argv[1:])
