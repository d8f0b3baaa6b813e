import pytest

from tests.conformance.samples import config_map, eviction, make
from tests.conformance.wire import Wire, eventually

RBAC = "rbac.authorization.k8s.io/v1"
ALICE = {"kind": "User", "name": "alice"}


@pytest.fixture
def alice(api, cluster):
    return Wire(cluster.configuration_for("alice"), api.namespace)


def grant(api, subject=ALICE, **rule):
    assert api.post("roles", make(RBAC, "Role", "r", rules=[{"apiGroups": [""], **rule}])).ok
    reference = {"kind": "Role", "name": "r"}
    binding = make(RBAC, "RoleBinding", "r", roleRef=reference, subjects=[subject])
    assert api.post("rolebindings", binding).ok


def test_an_unknown_token_is_unauthorized(api):
    reply = api.get("/api", headers={"Authorization": "Bearer unknown"})
    assert (reply.refusal, reply["message"]) == ((401, "Unauthorized"), "Unauthorized")


def test_a_user_starts_with_discovery_only(alice):
    assert alice.get("/apis").ok
    reply = alice.get("deployments/a")
    assert reply.refusal == (403, "Forbidden")
    assert reply["details"] == {"name": "a", "group": "apps", "kind": "deployments"}
    assert reply["message"] == (
        'deployments.apps "a" is forbidden: User "alice" cannot get resource "deployments"'
        f' in API group "apps" in the namespace "{alice.namespace}"'
    )


def test_a_role_grants_its_verbs_in_its_namespace(api, alice):
    grant(api, resources=["pods"], verbs=["list", "create"])
    eventually(lambda: alice.get("pods").status == 200)
    assert alice.get("pods", watch="true").status == alice.get("pods/a").status == 403
    assert alice.post("pods/a/eviction", eviction()).status == 403
    assert alice.get("/api/v1/namespaces/default/pods").status == 403
    assert api.delete("rolebindings/r").ok
    eventually(lambda: alice.get("pods").status == 403)


def test_resource_names_also_cover_a_list_by_name(api, alice):
    grant(api, resources=["configmaps"], verbs=["*"], resourceNames=["a"])
    eventually(lambda: alice.get("configmaps/a").status == 404)
    assert alice.get("configmaps", fieldSelector="metadata.name=a").status == 200
    assert alice.get("configmaps").status == alice.post("configmaps", config_map()).status == 403


def test_access_reviews(api, alice):
    def allowed(verb):
        asked = {"verb": verb, "resource": "secrets", "namespace": api.namespace}
        path = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
        return alice.post(path, {"spec": {"resourceAttributes": asked}})["status"]["allowed"]

    grant(api, resources=["secrets"], verbs=["get"])
    eventually(lambda: allowed("get"))
    assert not allowed("list")


def test_service_account_tokens(api):
    assert api.post("serviceaccounts", make("v1", "ServiceAccount", "a")).ok
    grant(api, {"kind": "ServiceAccount", "name": "a"}, resources=["pods"], verbs=["list"])
    token = api.post("serviceaccounts/a/token", {"spec": {}})["status"]["token"]
    headers = {"Authorization": f"Bearer {token}"}
    eventually(lambda: api.get("pods", headers=headers).status == 200)
    assert api.get("secrets", headers=headers).status == 403


def test_only_the_administrator_impersonates(api, alice):
    assert 'User "bob"' in api.get("secrets", headers={"Impersonate-User": "bob"})["message"]
    assert "cannot impersonate" in alice.get("pods", headers={"Impersonate-User": "bob"})["message"]


def test_users_can_ask_who_they_are(api, alice):
    def who(wire, **headers):
        path = "/apis/authentication.k8s.io/v1/selfsubjectreviews"
        info = wire.post(path, {}, headers=headers).ok["status"]["userInfo"]
        return info["username"], info.get("uid"), info["groups"]

    assert who(api) == ("admin", "admin", ["system:masters", "system:authenticated"])
    assert who(alice) == ("alice", "alice", ["system:authenticated"])
    assert who(api, **{"Impersonate-User": "bob"}) == ("bob", None, ["system:authenticated"])


def test_token_reviews(api, alice):
    def review(token):
        body = {"spec": {"token": token}}
        return api.post("/apis/authentication.k8s.io/v1/tokenreviews", body)["status"]

    known = review(alice.configuration.api_key["BearerToken"].removeprefix("Bearer "))
    assert (known["authenticated"], known["user"]["username"]) == (True, "alice")
    assert not review("unknown").get("authenticated")


def test_reviews_of_groups_urls_and_rules(api, alice):
    root = "/apis/authorization.k8s.io/v1"

    def allowed(path, **spec):
        return api.post(f"{root}/{path}", {"spec": spec})["status"]["allowed"]

    grant(api, {"kind": "Group", "name": "team"}, verbs=["get"], resources=["pods"])
    local = f"namespaces/{api.namespace}/localsubjectaccessreviews"
    pods = {"verb": "get", "resource": "pods", "namespace": api.namespace}
    eventually(lambda: allowed(local, user="carol", groups=["team"], resourceAttributes=pods))
    assert not allowed(local, user="carol", resourceAttributes=pods)
    metrics = {"nonResourceAttributes": {"verb": "get", "path": "/metrics"}}
    assert allowed("selfsubjectaccessreviews", **metrics)
    assert not allowed("subjectaccessreviews", user="alice", **metrics)
    assert api.patch("rolebindings/r", {"subjects": [ALICE]}).ok
    rule = {"verbs": ["get"], "apiGroups": [""], "resources": ["pods"]}
    asked = f"{root}/selfsubjectrulesreviews", {"spec": {"namespace": api.namespace}}
    eventually(lambda: rule in alice.post(*asked)["status"]["resourceRules"])
