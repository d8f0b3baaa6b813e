import pytest
from hypothesis import given
from hypothesis import strategies as st

import kcache
from kcache.objects.fields import FieldRequirement, parse_field_selector, selectable_fields
from kcache.objects.labels import label_selector_from_spec, parse_label_selector
from kcache.objects.paths import Target, parse_path

LABELS = {
    "none": {},
    "empty": {"a": ""},
    "b": {"a": "b"},
    "5": {"a": "5"},
    "1_0": {"a": "1_0"},
}


@pytest.mark.parametrize(
    ("selector", "matching"),
    [
        ("", "none empty b 5 1_0"),
        (" ", "none empty b 5 1_0"),
        ("a", "empty b 5 1_0"),
        ("! a", "none"),
        (" a = b ", "b"),
        ("a==b", "b"),
        ("a!=b", "none empty 5 1_0"),
        ("a notin (b)", "none empty 5 1_0"),
        ("a=", "empty"),
        ("a in ()", "empty"),
        ("a!=", "none b 5 1_0"),
        ("a in (b,)", "empty b"),
        ("a in(b , 5)", "b 5"),
        ("a>1", "5"),
        ("a<11", "5"),
        ("a=b,a=c", ""),
        ("in=x", ""),
        ("a in (in)", ""),
    ],
)
def test_label_selector_meaning(selector, matching):
    parsed = parse_label_selector(selector)
    assert [name for name, labels in LABELS.items() if parsed.matches(labels)] == matching.split()
    assert parse_label_selector(str(parsed)) == parsed


@pytest.mark.parametrize(
    ("selector", "position"),
    [
        *[("a>x", 2), ("a>-1", 2), ("a>1.5", 2), ("a>=1", 2), ("a=b,", 4), (",a", 0)],
        *[("a=b c", 4), ("a in b", 5), ("a IN (b)", 2), ("!a=b", 2), ("a===b", 3), ("a=-b", 2)],
        *[("-a=b", 0), ("a/b/c=d", 0), ("a=" + "b" * 64, 2), ("a in (b", 7), ("a=b\n\0", 4)],
    ],
)
def test_bad_label_selector_points_at_the_fault(selector, position):
    with pytest.raises(kcache.SelectorError) as caught:
        parse_label_selector(selector)
    assert caught.value.position == position
    assert str(caught.value).endswith(f"\n    {' ' * position}^")


REQUIREMENTS = st.sampled_from(
    ["a", "!a", "a=b", "a!=b", "a=5", "a>1", "a<9", "a in (b,5)", "a notin (b,5)", "a=", "c=d"]
)
SELECTORS = st.lists(REQUIREMENTS, max_size=2).map(",".join).map(parse_label_selector)


@given(SELECTORS, SELECTORS)
def test_implication_is_never_wrong(narrow, wide):
    assert narrow.implies(narrow)
    for labels in [*LABELS.values(), {"a": "b", "c": "d"}, {"a": "10"}, {"c": "d"}]:
        assert not (narrow.implies(wide) and narrow.matches(labels) and not wide.matches(labels))


def test_selector_from_a_spec():
    expressions = [
        {"key": "b", "operator": "NotIn", "values": ["1", "2"]},
        {"key": "c", "operator": "DoesNotExist"},
    ]
    spec = {"matchLabels": {"a": "x"}, "matchExpressions": expressions}
    assert label_selector_from_spec(spec) == parse_label_selector("a=x,b notin (1,2),!c")
    with pytest.raises(kcache.SelectorError, match="'Near' is not"):
        label_selector_from_spec({"matchExpressions": [{"key": "a", "operator": "Near"}]})


def test_field_selector_escapes_and_spaces():
    parsed = parse_field_selector(r",a=x\,y\=\\,b!= z ,,c==")
    assert parsed.requirements == {
        FieldRequirement("a", "x,y=\\"),
        FieldRequirement("b", " z ", equal=False),
        FieldRequirement("c", ""),
    }
    assert parse_field_selector(str(parsed)) == parsed


@pytest.mark.parametrize(
    ("selector", "position"), [("a", 0), ("a=b,c in (d)", 4), (r"a=\b", 2), ("a=b=c", 3)]
)
def test_bad_field_selector_points_at_the_fault(selector, position):
    with pytest.raises(kcache.SelectorError) as caught:
        parse_field_selector(selector)
    assert caught.value.position == position


def test_absent_fields_read_as_the_server_reads_them():
    pods, events = selectable_fields("", "pods"), selectable_fields("", "events")
    assert pods["spec.nodeName"]({"spec": None}) == ""
    assert pods["spec.hostNetwork"]({}) == "false"
    assert pods["spec.hostNetwork"]({"spec": {"hostNetwork": True}}) == "true"
    assert events["source"]({"source": {}, "reportingComponent": "me"}) == "me"


@pytest.mark.parametrize(
    ("path", "target"),
    [
        ("/api/v1/pods", Target("", "v1", "pods")),
        ("/api/v1/namespaces/a", Target("", "v1", "namespaces", None, "a")),
        ("/api/v1/namespaces/a/status", Target("", "v1", "namespaces", None, "a", "status")),
        ("/api/v1/namespaces/a/pods/b/log", Target("", "v1", "pods", "a", "b", "log")),
        ("/apis/g/v1/roles/system%3Aa", Target("g", "v1", "roles", None, "system:a")),
        ("/apis/g/v1", None),
        ("/api/v1/", None),
        ("/api/v1/namespaces//pods", None),
        ("/api/v1/namespaces/a/pods/..", None),
        ("/version", None),
    ],
)
def test_paths(path, target):
    assert parse_path(path) == target
