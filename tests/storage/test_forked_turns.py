from tests.messages import contents, user


def test_a_fork_keeps_a_turn_whose_messages_a_checkpoint_stored_first(repo):
    chat = repo.durable("a")
    session = chat.session()
    session.messages.append(user("one"))
    repo.checkpoint(session)
    (id,) = chat.commit_turn("t", session.messages).entry_ids
    repo.fork("a", "whole")
    repo.fork("a", "empty", before=id)
    assert contents(repo.durable("whole").get_turn("t").messages) == ["one"]
    assert not repo.durable("whole").commit_turn("t", [user("one")]).newly_committed
    assert repo.durable("empty").get_turn("t") is None
    assert repo.check() == []
