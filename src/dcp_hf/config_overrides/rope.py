"""This module sets RoPE's settings in a config, whichever way the config and the caller spell them.

transformers 4 wrote `rope_theta`, `partial_rotary_factor` and `rope_scaling` side by side.
transformers 5 writes one `rope_parameters` object, or one for each kind of layer. It reads both
spellings, but not as equals: `rope_scaling` hides `rope_parameters`, and a value inside either
hides the same value beside it. So a new value has to replace every copy of the old one.
"""

from typing import Any

from dcp_hf.errors import Error
from dcp_hf.model_config import Config

_NEW, _OLD, _LOCAL = "rope_parameters", "rope_scaling", "rope_local_base_freq"
_FULL, _SLIDING = "full_attention", "sliding_attention"
# transformers 4 keeps these beside the object, and transformers 5 inside it.
_BESIDE = ("rope_theta", "partial_rotary_factor")
# A change of scaling leaves these as they are, unless it names them.
_KEPT = (*_BESIDE, "mrope_section", "mrope_interleaved")
_ORIGINAL = "original_max_position_embeddings"
# Compressed attention has one object for the layers that only have a window, and one for the rest.
_MAIN, _COMPRESS, _COMPRESS_BASE = "main", "compress", "compress_rope_theta"
KEYS = (_NEW, _OLD, _LOCAL, _COMPRESS_BASE, *_BESIDE)


def with_rope(config: Config, fields: Config, *, has_local_base: bool) -> dict[str, Any]:
    """Returns `config` with the RoPE settings among `fields`, in the spelling that it has.

    `has_local_base` says that `rope_theta` is not meant for the family's sliding-window layers.
    """
    result, given = dict(config), _given_object(fields)
    key = _NEW if config.get(_NEW) and not config.get(_OLD) else _OLD
    if not {_OLD, "rope_theta"} & config.keys() and _NEW in fields:
        key = _NEW
    current = config.get(key) if isinstance(config.get(key), dict) else None
    beside = {name: fields[name] for name in _BESIDE if name in fields}
    result |= {_COMPRESS_BASE: fields[_COMPRESS_BASE]} if _COMPRESS_BASE in fields else {}

    if current and _is_by_kind(current) and current.keys() == {_MAIN, _COMPRESS}:
        result[key] = kinds = _updated_with_compression(current, given, fields)
        rope = kinds[_MAIN]
    elif _is_by_kind(current or {}) or _is_by_kind(given or {}):
        kinds = _updated_by_kind(current or {}, given, beside, has_local_base=has_local_base)
        if _LOCAL in fields:
            kinds[_SLIDING] = {**(kinds.get(_SLIDING) or {}), "rope_theta": fields[_LOCAL]}
        result.pop(_OLD, None)
        result[_NEW], rope = kinds, kinds.get(_FULL) or {}
    else:
        rope = _updated(current or {}, given, beside)
        stated = {**beside, **{name: rope[name] for name in _BESIDE if name in (given or {})}}
        if key == _OLD:
            # Code that is written for the old spelling looks for these beside the object.
            result |= stated
            rope = {k: v for k, v in rope.items() if k not in _BESIDE or k in (current or {})}
            result |= {_LOCAL: fields[_LOCAL]} if _LOCAL in fields else {}
            if given is not None and isinstance(config.get(_NEW), dict):
                result.pop(_NEW)
        if key == _NEW or current or given is not None:
            is_plain = rope.keys() <= {"rope_type", "type"} and _type(rope) in (None, "default")
            result[key] = None if key == _OLD and is_plain else rope
    # Copies beside the object are hidden by it, but must not mislead another reader.
    copies = (*_BESIDE, *[_ORIGINAL] * (_ORIGINAL in (given or {}) and _ORIGINAL not in fields))
    result |= {name: rope[name] for name in copies if name in rope and name in config}
    return result | ({_LOCAL: fields[_LOCAL]} if _LOCAL in fields and _LOCAL in config else {})


def check_one_rope_theta(config: Config) -> None:
    """Refuses a whole config with two values of `rope_theta`, of which one would be ignored."""
    rope = config.get(_OLD) or config.get(_NEW)
    if isinstance(rope, dict) and config.get("rope_theta") is not None:
        _given_object({_NEW: rope, "rope_theta": config["rope_theta"]})


def _given_object(fields: Config) -> dict[str, Any] | None:
    """Returns the RoPE object that the caller gives under either name, or None if there is none.

    An empty object means no scaling.
    """
    objects = [fields[key] for key in (_OLD, _NEW) if key in fields]
    if invalid := [each for each in objects if not isinstance(each, dict | None)]:
        raise Error(f"config gives {invalid[0]!r} as RoPE's settings: give a dict, or None.")
    if not objects:
        return None
    given: dict[str, Any] = {}
    for each in filter(None, objects):
        stated = {**given, **{name: fields[name] for name in _BESIDE if name in fields}}
        if twice := [name for name in each if stated.get(name, each[name]) != each[name]]:
            raise Error(
                f"config gives two values for {twice[0]}, and transformers would read only the "
                f"one in {_NEW} or {_OLD}: set that one, and leave the other out."
            )
        given |= each
    return given


def _updated(current: Config, given: Config | None, beside: Config) -> dict[str, Any]:
    """Returns the `current` object updated by the caller's object and the fields `beside` it."""
    # A scaling's parameters without a type, such as a new factor, amend the present scaling.
    if given is None or (_type(given) is None and given.keys() - set(_KEPT)):
        if given and _type(current) in (None, "default"):
            raise Error(
                f"config gives RoPE {', '.join(sorted(given.keys() - set(_KEPT)))} but no kind of "
                'scaling, so transformers would apply none: add a "rope_type", such as "yarn".'
            )
        return {**current, **(given or {}), **beside}
    kind = _type(given) or "default"
    # A model's own code may know the type only by its older name.
    names = {"rope_type": kind, **({"type": kind} if "type" in current else {})}
    return {
        **{name: current[name] for name in _KEPT if name in current},
        **given,
        **names,
        **beside,
    }


def _updated_by_kind(
    current: Config,
    given: Config | None,
    beside: Config,
    *,
    has_local_base: bool,
) -> dict[str, Any]:
    """Returns an updated object for each kind of layer.

    The default kind is full attention, unless that has no RoPE.
    """
    kinds = dict(current) if _is_by_kind(current) else {_FULL: current}
    main = _SLIDING if kinds.get(_FULL, {}) is None else _FULL
    usual = kinds.get(main) or {}
    shared = {
        name: value
        for name, value in beside.items()
        if not has_local_base
        and all((each or {}).get(name) == usual.get(name) for each in kinds.values())
    }
    named = dict(given) if given and _is_by_kind(given) else {main: given}
    for kind in dict.fromkeys((*kinds, *named)):
        if kinds.get(kind) is not None or named.get(kind) is not None:
            own = beside if kind == main else shared
            kinds[kind] = _updated(kinds.get(kind) or {}, named.get(kind), own)
    return kinds


def _updated_with_compression(
    current: Config, given: Config | None, fields: Config
) -> dict[str, Any]:
    """Returns both objects of compressed attention. A scaling is for the layers that compress."""
    named = given if given and _is_by_kind(given) else {_COMPRESS: given}
    share = {name: fields[name] for name in _BESIDE[1:] if name in fields}
    kinds = {}
    for kind, base in ((_MAIN, "rope_theta"), (_COMPRESS, _COMPRESS_BASE)):
        beside = share | ({"rope_theta": fields[base]} if base in fields else {})
        kinds[kind] = _updated(current[kind] or {}, named.get(kind), beside)
    # transformers adds this to a scaling that is given in the older way.
    if named is not given and _type(kinds[_COMPRESS]) == "yarn":
        kinds[_COMPRESS].setdefault("attention_factor", 1.0)
    return kinds


def _is_by_kind(rope: Config) -> bool:
    """Tells whether the object has one object for each kind of layer."""
    values = list(rope.values())
    return any(values) and all(isinstance(each, dict | None) for each in values)


def _type(rope: Config) -> Any:
    return rope.get("rope_type") or rope.get("type")
