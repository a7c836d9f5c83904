"""Reads a fuzzer's bytes as a list of edits. Most keep a file JSON, and so get past its parser."""

import copy
import json

VALUES = [
    *(None, True, False, 0, 1, 2, 3, 7, -1, 128, 10**5, 2**31, 2**62, 2**63, 10**40),
    *(0.5, 2.0, -0.0, 1e308, float("inf"), float("nan")),
    *(
        "",
        " ",
        "0",
        "a",
        ".",
        "..",
        "../a",
        "/a",
        "a/b",
        "\0",
        "\x1b[2J",
        "\ud800",
        "{a}",
        "é" * 5000,
    ),
    *(
        "(",
        "re:(",
        "(.*)*(.*)*!",
        "re:(.*)*(.*)*!",
        "a{99999999999}",
        "re:a{99999999999}",
        "*",
        "[!",
    ),
    *("F8_E4M3", "U8", "I64", "bfloat16", "fp8", "gptq", "llama", "deepseek_v3", "yarn"),
    *([], [[]], [None], [0], [1, 1], [-1, 2], [0, 2**61, 2**61], [1] * 9, ["a"], [{}], [1.5]),
    *({}, {"": None}, {"a": {}}, {"a": 1}, json.loads("[" * 400 + "]" * 400)),
    json.loads('{"text_config":' * 400 + "{}" + "}" * 400),
]


class Choices:
    def __init__(self, data):
        self._data, self._at = data, 0

    def __bool__(self):
        return self._at < len(self._data)

    def take(self, count):
        self._at += count
        return self._data[self._at - count : self._at]

    def below(self, limit):
        return int.from_bytes(self.take(1 if limit <= 256 else 3), "little") % limit

    def pick(self, options):
        return options[self.below(len(options))]


def damaged(name, content, choices, keys):
    """`keys` are those that an object may gain."""
    if name.endswith(".safetensors") and choices.below(16):
        end = 8 + int.from_bytes(content[:8], "little")
        header = _as_json(content[8:end], choices, keys)
        return len(header).to_bytes(8, "little") + header + content[end:]
    if name.endswith(".json") and choices.below(16):
        return _as_json(content, choices, keys)
    return _as_bytes(content, choices)


def _as_bytes(content, choices):
    """Headers, pickles and a zip file's directory lie near the ends."""
    near = choices.below(min(len(content), 1 << 14) + 1)
    at, new = choices.pick([near, len(content) - near]), choices.take(choices.below(5))
    return content[:at] + choices.pick(
        [new + content[at + len(new) :]] * 6 + [new + content[at:], b""]
    )


def _as_json(content, choices, keys):
    try:
        root = [json.loads(content)]
    except ValueError:
        return _as_bytes(content, choices)
    places = list(_places(root))
    (holder, key), action = choices.pick(places), choices.below(8)
    old, new = holder[key], copy.copy(choices.pick(VALUES))
    if action == 0 and holder is not root:
        del holder[key]
    elif action == 1 and isinstance(holder, dict):
        holder[choices.pick([key + str(new), str(new), key.replace("0", str(new), 1)])] = (
            holder.pop(key)
        )
    elif action == 2 and isinstance(holder, dict):
        holder[choices.pick(keys)] = new
    elif action == 3:
        other, its_key = choices.pick(places)
        holder[key] = json.loads(json.dumps(other[its_key]))
    elif action == 4 and type(old) is int:
        holder[key] = choices.pick([old + 1, old - 1, 2 * old, old // 2, str(old)])
    elif action == 4 and isinstance(old, str):
        holder[key] = _as_bytes(old.encode(errors="replace"), choices).decode(errors="replace")
    else:
        holder[key] = new
    return json.dumps(root[0]).encode()


def _places(holder, depth=0):
    for key in list(holder) if isinstance(holder, dict) else range(len(holder)):
        yield holder, key
        if isinstance(holder[key], dict | list) and depth < 8:
            yield from _places(holder[key], depth + 1)
