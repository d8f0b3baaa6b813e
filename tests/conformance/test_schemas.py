"""CEL rules, patterns, formats and defaults in the schemas of custom resources."""

import pytest

from tests.conformance.conftest import DEFINITIONS
from tests.conformance.samples import definition
from tests.conformance.wire import eventually

TEXT, INTEGER = {"type": "string", "maxLength": 50}, {"type": "integer"}


def record(*rules, **properties):
    rules = [{"rule": rule} if isinstance(rule, str) else rule for rule in rules]
    return {"type": "object", "properties": properties, "x-kubernetes-validations": rules}


def ruled(schema, rule, **options):
    return schema | {"x-kubernetes-validations": [{"rule": rule, **options}]}


def keyed(item):
    merging = {"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["name"]}
    return {"type": "array", "maxItems": 5, "items": item | {"required": ["name"]}} | merging


def formatted(name):
    return TEXT | {"format": name}


# A field's schema, a value that it accepts, and one that it refuses.
FIELDS = {
    "range": (record("self.a <= self.b", a=INTEGER, b=INTEGER), {"a": 1, "b": 1}, {"a": 2, "b": 1}),
    "absent": (record("self.a > 0", a=INTEGER), {"a": 1}, {}),
    "optional": (record("self.?a.orValue(1) > 0", a=INTEGER), {}, {"a": 0}),
    "defaulted": (record("self.a > 0", a=INTEGER | {"default": 1}), {}, {"a": 0}),
    "null": (record("!has(self.a)", a=INTEGER | {"nullable": True}), {"a": None}, {"a": 0}),
    "escaped": (record("has(self.a__dash__b)", **{"a-b": TEXT}), {"a-b": ""}, {}),
    "reserved": (record("has(self.__namespace__)", namespace=TEXT), {"namespace": "a"}, {}),
    "whole": (ruled({"type": "number"}, "self / 2.0 == 0.5"), 1, 2),
    "strings": (ruled(TEXT, "self.lowerAscii().split('.')[0] == 'a'"), "A.b", "b.a"),
    "times": (
        record("self.a < self.b", a=formatted("date-time"), b=formatted("date-time")),
        {"a": "2026-01-01T03:00:00+05:00", "b": "2026-01-01T00:00:00Z"},
        {"a": "2026-01-01T00:00:00Z", "b": "2026-01-01T03:00:00+05:00"},
    ),
    "span": (ruled(formatted("duration"), "self < duration('2m')"), "90s", "1h"),
    "each": (keyed(record("self.name != 'x'", name=TEXT)), [{"name": "a"}], [{"name": "x"}]),
    "flag": (TEXT | {"pattern": "^(?i)red$"}, "RED", "blue"),
    "end": (TEXT | {"pattern": "^a$"}, "a", "a\n"),
    "classes": (TEXT | {"pattern": r"^\p{L}[[:digit:]]\z"}, "é1", "11"),
    "byte": (formatted("byte"), "YQ==", "a"),
    "cidr": (formatted("cidr"), "10.0.0.1/8", "10.0.0.1"),
    "date": (formatted("date"), "2026-01-31", "2026-02-31"),
    "time": (formatted("date-time"), "2026-01-01T00:00:00.5Z", "2026-01-01 00:00:00"),
    "duration": (formatted("duration"), "3 days", "soon"),
    "email": (formatted("email"), "a@example.com", "a"),
    "hostname": (formatted("hostname"), "a.example.com", "-a"),
    "ipv4": (formatted("ipv4"), "10.0.0.1", "::1"),
    "mac": (formatted("mac"), "00:00:5e:00:53:01", "00:00"),
    "uri": (formatted("uri"), "https://example.com/a", "example.com"),
    "uuid": (formatted("uuid"), "123e4567-e89b-12d3-a456-426614174000", "123"),
    "nothing": (TEXT | {"nullable": True, "enum": ["a", None]}, "a", None),
}


def test_each_field_takes_one_value_and_refuses_another(api, widgets):
    path = widgets.define(schema=record(**{name: each[0] for name, each in FIELDS.items()}))
    verdicts = {
        name: [api.post(path, widgets.make() | {name: v}, dryRun="All").status for v in values]
        for name, (_, *values) in FIELDS.items()
    }
    assert verdicts == {name: [201, 422] for name in FIELDS}


def test_a_broken_rule_is_reported_in_its_own_words(api, widgets):
    spec = record(
        {"rule": "self.a != 1", "message": "not one"},
        {"rule": "self.a != 2", "messageExpression": "'not ' + self.b"},
        {"rule": "self.a != 3", "fieldPath": ".a", "reason": "FieldValueForbidden"},
        a=INTEGER,
        b=TEXT,
    )
    path = widgets.define(schema=record("self.metadata.name == 'a'", spec=spec))
    one, two, three = (api.post(path, widgets.make(spec={"a": a, "b": "b"})) for a in (1, 2, 3))
    assert one.fields == {"spec"} and one["message"].endswith("not one")
    assert two["message"].endswith("not b")
    assert three["message"].endswith("spec.a: Forbidden: failed rule: self.a != 3")
    assert api.post(path, widgets.make("b")).status == 422


def test_rules_on_transitions(api, widgets):
    tags = {"type": "array", "maxItems": 5, "items": TEXT, "x-kubernetes-list-type": "set"}
    schema = record(
        tags=ruled(tags, "self == oldSelf"),
        disks=keyed(record("self.size >= oldSelf.size", name=TEXT, size=INTEGER)),
        step=ruled(INTEGER, "self == oldSelf.orValue(0) + 1", optionalOldSelf=True),
    )
    path, disk = widgets.define(schema=schema), {"name": "a", "size": 2}
    assert api.post(path, widgets.make(step=2)).fields == {"step"}
    assert api.post(path, widgets.make(tags=["a", "b"], disks=[disk])).ok
    assert api.patch(f"{path}/a", {"tags": ["b", "a"]}).ok
    assert api.patch(f"{path}/a", {"tags": ["a"]}).fields == {"tags"}
    assert api.patch(f"{path}/a", {"disks": [{"name": "b", "size": 1}, disk]}).ok
    assert api.patch(f"{path}/a", {"disks": [disk | {"size": 1}]}).fields == {"disks[0]"}
    assert [api.patch(f"{path}/a", {"step": n}).status for n in (1, 3, 2)] == [200, 422, 200]


@pytest.mark.parametrize(
    ("field", "words"),
    [
        (record("self.a = 1", a=INTEGER), "Syntax error"),
        (record("self.wats > 0", watts=INTEGER), "undefined field 'wats'"),
        (ruled(TEXT, "size(self)"), "must evaluate to a bool"),
        (TEXT | {"pattern": "^(?!kube-)"}, "must be a valid regular expression"),
        (TEXT | {"enum": ["a"], "default": "b"}, "Unsupported value"),
        (record(a=TEXT) | {"default": {"b": 1}}, "must not have unknown fields"),
        (record(a=TEXT) | {"additionalProperties": False}, "mutual exclusive"),
        (record(a=TEXT) | {"requried": ["a"]}, "unknown field"),
        ({"type": "array", "items": TEXT, "uniqueItems": True}, "uniqueItems"),
        (keyed(record(name=TEXT)) | {"items": record(name=TEXT)}, "must have a default"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_mistakes_in_a_definition(api, field, words):
    body = definition(schema=record(spec=field))
    reply = api.post(DEFINITIONS, body, dryRun="All", fieldValidation="Strict")
    assert reply.status in (400, 422) and words in reply["message"]


def test_a_default_status_replaces_the_one_that_a_create_carries(api, widgets):
    status = record(phase=TEXT) | {"default": {"phase": "New"}}
    path = widgets.define(schema=record(status=status), subresources={"status": {}})
    created = api.post(path, widgets.make(status={"phase": "Done"}))
    assert created["status"] == api.get(f"{path}/a")["status"] == {"phase": "New"}


def test_a_new_default_shows_on_old_objects_and_a_new_rule_spares_them(api, widgets):
    path = widgets.define(schema=record(a=INTEGER))
    version = api.post(path, widgets.make(a=0)).version
    schema = record(a=ruled(INTEGER, "self > 0"), b=INTEGER | {"default": 1})
    assert api.patch(widgets.definition, definition(widgets.group, schema=schema)).ok
    eventually(lambda: api.get(f"{path}/a").body.get("b") == 1)
    assert api.get(f"{path}/a").version == version
    assert [api.patch(f"{path}/a", each).status for each in ({"b": 2}, {"a": -1})] == [200, 422]
