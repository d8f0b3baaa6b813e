import pytest

from tests.conformance.samples import READY, budget, eviction, make, pod

BUDGET = "poddisruptionbudgets/a"
UNREADY = {"phase": "Running"}


def add_pod(api, status=READY):
    assert api.post("pods", pod(meta={"labels": {"app": "a"}}, nodeName="n")).ok
    return api.patch("pods/a/status", {"status": status})


def add_budget(api, name="a", *, allowed=0, healthy=1, desired=1, **spec):
    assert api.post("poddisruptionbudgets", budget(name, minAvailable=1, **spec)).ok
    status = {"observedGeneration": 1, "disruptionsAllowed": allowed, "expectedPods": 1}
    status |= {"currentHealthy": healthy, "desiredHealthy": desired}
    assert api.patch(f"poddisruptionbudgets/{name}/status", {"status": status}).ok


def evict(api, **options):
    return api.post("pods/a/eviction", eviction(**options))


def test_eviction_marks_the_pod_and_then_deletes_it(api):
    with api.watch("pods", resourceVersion=add_pod(api).version) as events:
        reply = evict(api, gracePeriodSeconds=7)
        (_, marked), (_, deleting) = events.take(2)
    success = {"kind": "Status", "apiVersion": "v1", "metadata": {}, "status": "Success"}
    assert (reply.status, reply.body) == (201, success | {"code": 201})
    assert marked["status"]["conditions"][-1]["type"] == "DisruptionTarget"
    assert "deletionTimestamp" not in marked["metadata"]
    assert deleting["metadata"]["deletionGracePeriodSeconds"] == 7


@pytest.mark.parametrize("options", [{}, {"dryRun": ["All"]}, {"preconditions": {"uid": "other"}}])
def test_an_exhausted_budget_refuses_without_retry_after(api, options):
    add_pod(api), add_budget(api)
    reply = evict(api, **options)
    assert (reply.refusal, reply.headers["Retry-After"]) == ((429, "TooManyRequests"), None)
    assert reply["message"] == "Cannot evict pod as it would violate the pod's disruption budget."
    message = "The disruption budget a needs 1 healthy pods and has 1 currently"
    assert reply["details"] == {"causes": [{"reason": "DisruptionBudget", "message": message}]}


def test_an_unprocessed_budget_asks_for_a_retry(api):
    add_pod(api)
    assert api.post("poddisruptionbudgets", budget()).ok
    reply = evict(api)
    assert (reply.status, reply.headers["Retry-After"]) == (429, "10")
    assert "still being processed" in reply["details"]["causes"][0]["message"]


def test_two_budgets_are_an_error(api):
    add_pod(api), add_budget(api, allowed=1), add_budget(api, "b", allowed=1)
    reply = evict(api)
    assert reply.refusal == (500, None) and "more than one PodDisruptionBudget" in reply["message"]


@pytest.mark.parametrize(
    ("status", "options", "code"),
    [
        ({"phase": "Pending"}, {}, 201),
        ({"phase": "Succeeded"}, {}, 201),
        ({"phase": "Failed"}, {}, 201),
        (UNREADY, {}, 201),
        (UNREADY, {"healthy": 0}, 429),
        (UNREADY, {"desired": 0}, 429),
        (UNREADY, {"healthy": 0, "unhealthyPodEvictionPolicy": "AlwaysAllow"}, 201),
        (READY, {"selector": None}, 201),
        (READY, {"selector": {}}, 429),
        (READY, {"app": "other"}, 201),
    ],
)
def test_which_pods_an_exhausted_budget_blocks(api, status, options, code):
    add_pod(api, status), add_budget(api, **options)
    assert evict(api).status == code


def test_a_terminating_pod_is_not_blocked(api):
    add_pod(api), add_budget(api)
    assert api.delete("pods/a").ok and evict(api).status == 201


@pytest.mark.parametrize(("options", "code"), [({}, 201), ({"preconditions": {"uid": "x"}}, 409)])
def test_budget_is_spent_even_by_a_failed_precondition(api, options, code):
    add_pod(api), add_budget(api, allowed=1)
    assert evict(api, **options).status == code
    status = api.get(BUDGET)["status"]
    assert (status["disruptionsAllowed"], list(status["disruptedPods"])) == (0, ["a"])
    assert ("deletionTimestamp" in api.get("pods/a")["metadata"]) == (code == 201)


def test_a_dry_run_spends_nothing(api):
    before = add_pod(api).ok
    add_budget(api, allowed=1)
    assert api.post("pods/a/eviction", eviction(), dryRun="All").status == 201
    assert (api.get(BUDGET)["status"]["disruptionsAllowed"], api.get("pods/a").ok) == (1, before)


def test_eviction_needs_the_right_pod(api):
    assert evict(api).refusal == (404, "NotFound")
    assert api.post("pods/a/eviction", eviction("b")).refusal == (400, "BadRequest")


def test_nothing_is_evicted_from_a_terminating_namespace(api):
    add_pod(api)
    api.terminate_namespace()
    reply = evict(api)
    assert (reply.status, reply["details"]["causes"][0]["reason"]) == (403, "NamespaceTerminating")


@pytest.mark.parametrize("path", ["pods/a/binding", "bindings"])
def test_a_pod_is_bound_once(api, path):
    binding = make("v1", "Binding", "a", target={"kind": "Node", "name": "n"})
    assert api.post("pods", pod()).ok
    reply = api.post(path, binding)
    assert (reply.status, reply["status"]) == (201, "Success")
    bound = api.get("pods/a")
    assert (bound["spec"]["nodeName"], bound["status"]["conditions"][0]["type"]) == (
        "n",
        "PodScheduled",
    )
    assert api.post(path, binding).refusal == (409, "Conflict")
