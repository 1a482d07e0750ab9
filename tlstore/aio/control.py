"""The control plane and the port, awaited."""

from tlstore import port
from tlstore.aio.wrapper import AsyncWrapper, awaited
from tlstore.control import children, inbox, loops, permissions, questions, queue, records, state, tasks, usage


class Tasks(AsyncWrapper[tasks.Tasks]):
    set = awaited(tasks.Tasks.set, "encode_then_write")
    compare_and_set = awaited(tasks.Tasks.compare_and_set, "encode_then_write")


class Permissions(AsyncWrapper[permissions.Permissions]):
    set_mode = awaited(permissions.Permissions.set_mode)
    seed_activation = awaited(permissions.Permissions.seed_activation, "encode_then_write")
    record_activation = awaited(permissions.Permissions.record_activation)


class Questions(AsyncWrapper[questions.Questions]):
    ask = awaited(questions.Questions.ask, "encode_then_write")
    pending = awaited(questions.Questions.pending, "read")
    answer = awaited(questions.Questions.answer, "encode_then_write")
    claim = awaited(questions.Questions.claim)
    cancel = awaited(questions.Questions.cancel)


class Children(AsyncWrapper[children.Children]):
    wait = awaited(children.Children.wait, "write_once")
    finish = awaited(children.Children.finish, "encode_then_write")
    outcomes = awaited(children.Children.outcomes, "read")
    cancel_wait = awaited(children.Children.cancel_wait)


class Inbox(AsyncWrapper[inbox.Inbox]):
    deliver = awaited(inbox.Inbox.deliver, "encode_then_write")
    pending = awaited(inbox.Inbox.pending, "read")
    cancel = awaited(inbox.Inbox.cancel)
    admit = awaited(inbox.Inbox.admit, "encode_then_write")


class Queue(AsyncWrapper[queue.Queue]):
    assign = awaited(queue.Queue.assign)
    wake = awaited(queue.Queue.wake)
    park = awaited(queue.Queue.park)
    list = awaited(queue.Queue.list, "read")


class Loops(AsyncWrapper[loops.Loops]):
    start = awaited(loops.Loops.start)
    update = awaited(loops.Loops.update)
    stop = awaited(loops.Loops.stop)
    epoch = awaited(loops.Loops.epoch, "read")
    outcome = awaited(loops.Loops.outcome, "read")
    claim = awaited(loops.Loops.claim, "read")
    checkpoint = awaited(loops.Loops.checkpoint, "encode_then_write")


class Usage(AsyncWrapper[usage.Usage]):
    append = awaited(usage.Usage.append, "encode_then_write")
    records = awaited(usage.Usage.records, "read")
    totals = awaited(usage.Usage.totals, "read")


class SharedState(AsyncWrapper[state.SharedState]):
    get = awaited(state.SharedState.get, "read")
    set = awaited(state.SharedState.set, "encode_then_write")
    delete = awaited(state.SharedState.delete)
    items = awaited(state.SharedState.items, "read")


class Records(AsyncWrapper[records.Records]):
    put = awaited(records.Records.put, "encode_then_write")
    get = awaited(records.Records.get, "read")
    scan = awaited(records.Records.scan, "read")
    delete = awaited(records.Records.delete, "write_once")


_Port = port.StorePersistence


class Persistence(AsyncWrapper[_Port]):
    save_runtime_session = awaited(_Port.save_runtime_session)
    load_runtime_session = awaited(_Port.load_runtime_session, "read")
    checkpoint_runtime_session = awaited(_Port.checkpoint_runtime_session)
    save_finalized_runtime_session = awaited(_Port.save_finalized_runtime_session)
    load_runtime_admission_snapshot = awaited(_Port.load_runtime_admission_snapshot, "read")
    load_runtime_control_plane = awaited(_Port.load_runtime_control_plane, "read")
    save_runtime_control_plane = awaited(_Port.save_runtime_control_plane)
    update_task_list_control_plane = awaited(_Port.update_task_list_control_plane)
    seed_runtime_activation = awaited(_Port.seed_runtime_activation)
    record_permission_posture_activation = awaited(_Port.record_permission_posture_activation)
    clear_legacy_pending_messages = awaited(_Port.clear_legacy_pending_messages)
    append_token_usage_record = awaited(_Port.append_token_usage_record)
