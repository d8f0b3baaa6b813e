"""The CEL rules of custom resources (`x-kubernetes-validations`), run by cel-expr-python."""

from __future__ import annotations

import base64
import contextlib
import functools
import re
from datetime import datetime
from typing import Any

from kcache.testing.apiserver.formats import parse_duration
from kcache.testing.apiserver.messages import Document, encode
from kcache.testing.apiserver.schemas import LIST_TYPE, Schema, child, join, members
from kcache.testing.apiserver.status import Cause, Causes, bad_value, not_enforced

RULES = "x-kubernetes-validations"

# How a property's name is spelled in CEL when it is not an identifier there.
_ESCAPES = {"__": "__underscores__", ".": "__dot__", "-": "__dash__", "/": "__slash__"}
_RESERVED = re.compile(
    "true|false|null|in|as|break|const|continue|else|for|function|if|import|let|loop|package"
    "|namespace|return|var|void|while"
)
_STRING = re.compile(r"""[rR]?('''|\"\"\"|'|")(?:\\.|.)*?\1""", re.DOTALL)
_SELECTION = re.compile(r"(?<![\w.])(?:self|oldSelf)((?:\.\w+\b(?!\s*\())+)")
# Errors that a real server would not have had. Any other is the fault of the object.
_LIMITS_OF_THE_LIBRARY = re.compile("No matching overloads|Non-CEL value")
_REASON_WORDS = {
    "FieldValueForbidden": "Forbidden",
    "FieldValueRequired": "Required value",
    "FieldValueDuplicate": "Duplicate value",
}


def check_rule(rule: Document, schema: Schema, path: str) -> Causes:
    """Whether a definition's rule is valid, and whether it can be run here."""
    text = rule.get("rule", "")
    program = _compile(text, _is_optional(rule))
    if isinstance(program, str) and "Syntax error" in program:
        yield bad_value(path, text, f"compilation failed: {program}")
    elif field := _undefined_field(_STRING.sub("", text), schema):
        yield bad_value(path, text, f"compilation failed: undefined field '{field}'")
    elif isinstance(program, str):
        yield _beyond_reach(text, program)
    elif program.return_type().name() not in ("BOOL", "DYN"):
        yield bad_value(path, text, "cel expression must evaluate to a bool")


def check_rules(value: Any, schema: Schema, path: str = "", old: Any = None) -> Causes:
    """Run the rules of a schema and of its parts, on a value that has the schema's types."""
    if value is None:
        return
    for rule in schema.get(RULES, ()):
        is_transition = "oldSelf" in _STRING.sub("", rule.get("rule", ""))
        # A rule on transitions needs an old value. Others are not run on what is unchanged.
        if (old is not None or _is_optional(rule)) if is_transition else old != value:
            variables = {
                "self": _convert(value, schema, ordered=not is_transition),
                "oldSelf": _convert(old, schema, ordered=False),
            }
            yield from _run(rule, variables, path, schema.get("type", ""))
    for member in members(value, schema, path, old):
        yield from check_rules(*member)


def _run(rule: Document, variables: Document, path: str, kind: str) -> Causes:
    text = rule.get("rule", "")
    program = _compile(text, _is_optional(rule))
    if isinstance(program, str):
        return  # It was reported when its definition was stored.
    try:
        result = program.eval(data=variables).value()
    except RuntimeError as error:  # The library stops after 10,000 iterations.
        yield _beyond_reach(text, str(error))
        return
    if result is True:
        return
    if result is not False:
        if _LIMITS_OF_THE_LIBRARY.search(str(result)):
            yield _beyond_reach(text, str(result))
        else:
            problem = str(result).replace("NOT_FOUND: Key not found in map ", "no such key")
            yield bad_value(path, kind, f"{problem} evaluating rule: {rule.get('message', text)}")
        return
    message = rule.get("message") or f"failed rule: {text}"
    if not isinstance(wording := _compile(rule.get("messageExpression", ""), False), str):
        with contextlib.suppress(RuntimeError):
            worded = wording.eval(data=variables)
            message = worded.value() if worded.type().name() == "STRING" else message
    field = join(path, rule["fieldPath"].lstrip(".")) if rule.get("fieldPath") else path
    if words := _REASON_WORDS.get(rule.get("reason", "")):
        yield Cause(field, f"{words}: {message}", rule["reason"])
    else:
        yield bad_value(field, kind, message)


def _is_optional(rule: Document) -> bool:
    return bool(rule.get("optionalOldSelf"))


def _beyond_reach(text: str, problem: str) -> Cause:
    return not_enforced(f"the CEL rule `{' '.join(text.split())}` ({problem})")


@functools.lru_cache(maxsize=4096)
def _compile(text: str, optional_old_self: bool) -> Any:
    """A program, or else the first line of why there is none."""
    if optional_old_self:
        text = (
            f"cel.bind(oldSelf, oldSelf == null ? optional.none() : optional.of(oldSelf), {text}\n)"
        )
    try:
        return _environment().compile(text)
    except ImportError:
        return "kcache's `testing` extra is not installed"
    except RuntimeError as error:
        return re.sub(r"^.*?<input>:\d+:\d+: | \(in container ''\)", "", str(error).splitlines()[0])


@functools.cache
def _environment() -> Any:
    from cel_expr_python import cel
    from cel_expr_python.ext import ext_bindings, ext_lists, ext_optional, ext_strings

    extensions = [
        ext_bindings.ExtBindings(),
        ext_lists.ExtLists(),
        ext_optional.ExtOptional(),
        ext_strings.ExtStrings(),
    ]
    variables = dict.fromkeys(["self", "oldSelf"], cel.Type.DYN)
    return cel.NewEnv(variables=variables, extensions=extensions)


def _undefined_field(text: str, schema: Schema) -> str | None:
    """The first step of a `self.a.b` that the schema lacks. The library does not know schemas."""
    for selection in _SELECTION.findall(text):
        current = schema
        for step in selection.split(".")[1:]:
            if "properties" not in current or current.get("x-kubernetes-embedded-resource"):
                break
            fields = current["properties"].items()
            known = {name: field for key, field in fields for name in _spellings(key)}
            if step not in known:
                return str(step)
            current = known[step]
    return None


def _spellings(key: str) -> tuple[str, ...]:
    if _RESERVED.fullmatch(key):
        return key, f"__{key}__"
    return (re.sub(r"__|[./-]", lambda found: _ESCAPES[found[0]], key),)


def _convert(value: Any, schema: Schema, *, ordered: bool) -> Any:
    """A value with CEL's types. Unless `ordered`, sets and maps that are equal compare so."""
    if isinstance(value, dict):
        declared = schema.get("properties", {})
        return {
            name: _convert(each, child(schema, key) or {}, ordered=ordered)
            for key, each in value.items()
            if each is not None
            for name in (_spellings(key) if key in declared else [key])
        }
    if isinstance(value, list):
        if not ordered and schema.get(LIST_TYPE) in ("set", "map"):
            value = sorted(value, key=encode)
        return [_convert(each, schema.get("items", {}), ordered=ordered) for each in value]
    # An old value need not fit today's schema. It is then left as it is.
    with contextlib.suppress(ValueError, TypeError, ImportError):
        return _convert_scalar(value, schema)
    return value


def _convert_scalar(value: Any, schema: Schema) -> Any:
    match schema.get("type"), schema.get("format"):
        case "integer", _:
            return int(value)
        case "number", _:
            return float(value)
        case "string", "byte":
            return base64.b64decode(value)
        case "string", "date" | "date-time":
            from google.protobuf.timestamp_pb2 import Timestamp

            moment = Timestamp()
            moment.FromDatetime(datetime.fromisoformat(value))
            return moment
        case "string", "duration":
            from google.protobuf.duration_pb2 import Duration

            duration = Duration()
            duration.FromTimedelta(parse_duration(value))
            return duration
    return value
