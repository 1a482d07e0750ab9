"""Short ways to write messages in tests."""


def system(text):
    return {"role": "system", "content": text}


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def call(call_id, name="lookup", arguments="{}"):
    function = {"name": name, "arguments": arguments}
    return {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"id": call_id, "type": "function", "function": function}],
    }


def result(call_id, text="ok"):
    return {"role": "tool", "tool_call_id": call_id, "content": text}


def contents(messages):
    """The content of each dict or `Message`."""
    return [(message if isinstance(message, dict) else message.to_dict()).get("content") for message in messages]
