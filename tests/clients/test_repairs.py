"""Calls that stock clients get wrong on the wire, in every client library."""

import datetime
import json

import pytest

from kcache.clients import repairs
from kcache.objects.paths import parse_path
from kcache.transport.messages import Request
from tests.clients.support import needs
from tests.support import config_map, create_crd, new_group, widget

APPLY = "application/apply-patch+yaml"
JSON_PATCH = "application/json-patch+json"
MERGE = "application/merge-patch+json"
STRATEGIC = "application/strategic-merge-patch+json"
WHOLE_SECOND = datetime.datetime(2030, 1, 2, 3, 4, 5, tzinfo=datetime.UTC)


@pytest.fixture
async def api(start):
    return start(cache=None)[0]


async def test_a_log_comes_back_as_written(library, connect, proxy):
    api = connect(cache=None)
    logs = ['{"done": true, "error": null}\n', "null", "1.50\n", '"quoted"', "", "é 🙂\r\n"]
    for sent, expected in [*((log.encode(), log) for log in logs), (b"cut \xe2\x82", "cut \ufffd")]:
        headers = {"Content-Type": "text/plain"}
        proxy.faults.respond(
            200, body=sent, headers=headers, where=lambda seen: seen.path.endswith("/log")
        )
        assert await library.face(api).read_namespaced_pod_log("job", "default") == expected


async def test_install_leaves_a_log_as_stock_gives_it(library, connect, installed, proxy):
    """An unchanged program may undo the stock client's parsing."""
    headers = {"Content-Type": "text/plain"}
    proxy.faults.respond(
        200, body=b"[true]", headers=headers, times=2, where=lambda seen: seen.path.endswith("/log")
    )
    read = library.face(connect(kind=library.client.ApiClient)).read_namespaced_pod_log
    expected = await read("job", "default")
    installed()
    assert await read("job", "default") == expected


async def test_a_patch_gets_the_type_that_suits_its_body(library, api, stock, namespace):
    await create_crd(stock, group := new_group())
    custom, where = library.face(api, "CustomObjectsApi"), (group, "v1", namespace, "widgets")
    await custom.create_namespaced_custom_object(*where, widget(group, "w", size=1))
    await custom.patch_namespaced_custom_object(*where, "w", {"spec": {"color": "red"}})
    steps = [{"op": "add", "path": "/spec/size", "value": 2}]
    patched = await custom.patch_namespaced_custom_object(*where, "w", steps)
    assert patched["spec"] == {"size": 2, "color": "red"}


async def test_the_dynamic_client_patches_a_custom_resource(
    library, api, stock, namespace, tmp_path
):
    await create_crd(stock, group := new_group())
    dynamic = await library.dynamic(api, tmp_path)
    widgets = await library.run(dynamic.resources.get, api_version=f"{group}/v1", kind="Widget")
    await library.run(widgets.create, widget(group, "w", size=1), namespace=namespace)
    patch = {"spec": {"color": "red"}}
    patched = await library.run(widgets.patch, body=patch, name="w", namespace=namespace)
    assert patched.to_dict()["spec"] == {"size": 1, "color": "red"}


async def test_an_apply_takes_any_text_in_any_form(library, api, namespace):
    patch = library.face(api).patch_namespaced_config_map
    needs(patch, "_request_auth")
    text = "🙂 é \x85\u2028 \\ud83d"
    body = {"apiVersion": "v1", "kind": "ConfigMap"} | config_map("a", v=text)
    in_yaml = "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: a}\ndata: {v: '🙂 é'}\n"
    for sent, expected in [(body, text), (in_yaml, "🙂 é"), (json.dumps(body), text)]:
        if isinstance(sent, str) and hasattr(library.client.V1Pod, "model_fields"):
            continue  # These methods check that a body is a dict or a list.
        applied = await patch("a", namespace, sent, field_manager="test", _content_type=APPLY)
        assert applied.data == {"v": expected}


async def test_a_time_on_the_whole_second_is_accepted(library, api, namespace):
    models, leases = library.client, library.face(api, "CoordinationV1Api")
    lease = models.V1Lease(
        metadata=models.V1ObjectMeta(name="lock"), spec=models.V1LeaseSpec(renew_time=WHOLE_SECOND)
    )
    assert (await leases.create_namespaced_lease(namespace, lease)).spec.renew_time == WHOLE_SECOND
    patch = {"spec": {"acquireTime": WHOLE_SECOND}}
    patched = await leases.patch_namespaced_lease("lock", namespace, patch)
    assert patched.spec.acquire_time == WHOLE_SECOND


def repaired(path, content_type, body, method="PATCH"):
    headers = {"Content-Type": content_type}
    request = Request(method=method, url=path, target=parse_path(path), headers=headers)
    sent = repairs.read_body(request, json.dumps(body))
    return request.headers["Content-Type"], json.loads(sent)


@pytest.mark.parametrize(
    ("path", "content_type", "body"),
    [
        ("/api/v1/nodes/a", STRATEGIC, {"spec": {"taints": []}}),
        ("/api/v1/nodes/a", MERGE, {"a": 1}),
        ("/api/v1/nodes/a", JSON_PATCH, [{"op": "remove", "path": "/a"}]),
        ("/api/v1/nodes/a", APPLY, {"a": "é"}),
        ("/api/v1/nodes/a/proxy/x", "application/json", '{"a": 1}'),
        # A merge patch would replace the list, where the program asked to merge it.
        ("/apis/example.com/v1/widgets/a", STRATEGIC, {"spec": {"parts": [{"name": "a"}]}}),
        ("/apis/example.com/v1/widgets/a", STRATEGIC, {"spec": {"$patch": "replace"}}),
        ("/apis/example.com/v1/leases/a", MERGE, {"spec": {"renewTime": "2030-01-02T03:04:05Z"}}),
        ("/api/v1/events/a", MERGE, {"note": "2030-01-02T03:04:05Z", "eventTime": None}),
        ("/api/v1/events/a", MERGE, {"eventTime": "2030-01-02T03:04:05"}),
    ],
)
def test_what_needs_no_repair_or_would_need_a_guess_is_left_alone(path, content_type, body):
    assert repaired(path, content_type, body) == (content_type, body)


@pytest.mark.parametrize(
    ("sent", "expected"),
    [
        ("05Z", "05.000000Z"),
        ("05+05:30", "05.000000+05:30"),
        ("05.25Z", "05.250000Z"),
        ("05.123456789Z", "05.123456Z"),
    ],
)
def test_micro_times_get_six_decimals_in_every_form_of_write(sent, expected):
    def bodies(time):
        series = {"lastObservedTime": f"2030-01-02T03:04:{time}"}
        return [
            ("application/json", {"series": series}, "PUT"),
            (JSON_PATCH, [{"op": "add", "path": "/series", "value": series}], "PATCH"),
            (JSON_PATCH, [{"path": "/eventTime", "value": series["lastObservedTime"]}], "PATCH"),
        ]

    for before, after in zip(bodies(sent), bodies(expected), strict=True):
        assert repaired("/apis/events.k8s.io/v1/events/a", *before) == after[:2]


def test_a_body_that_is_json_already_is_not_encoded_twice():
    assert repaired("/api/v1/nodes/a", JSON_PATCH, '{"a": 1}') == (STRATEGIC, {"a": 1})
