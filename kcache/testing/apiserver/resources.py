"""What a resource is, and the built-in ones."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from kcache.testing.apiserver.conversion import CONVERSIONS, Conversion
from kcache.testing.apiserver.messages import READ_VERBS, WRITE_VERBS, Document

VERBS = tuple(sorted(READ_VERBS + WRITE_VERBS))


@dataclass(frozen=True, eq=False)
class Resource:
    """A resource at one version of its group."""

    group: str
    version: str
    plural: str
    kind: str
    namespaced: bool
    singular: str
    list_kind: str
    short_names: tuple[str, ...] = ()
    categories: tuple[str, ...] = ()
    subresources: tuple[str, ...] = ()
    verbs: tuple[str, ...] = VERBS
    traits: frozenset[str] = frozenset()
    """Which of the optional behaviours it has; see `_BUILT_IN`."""
    definition: Document | None = None
    """For a custom resource, its entry in the definition's `versions`."""
    conversion: Conversion | None = None
    """For a resource whose objects are stored in another resource's form."""
    minors: range = range(100)
    """The minor versions of Kubernetes 1.x that serve it."""

    @cached_property
    def api_version(self) -> str:
        return f"{self.group}/{self.version}" if self.group else self.version

    @cached_property
    def storage(self) -> str:
        """Names its objects' collection, which all versions of a resource share."""
        return self.conversion.storage if self.conversion else str(self)

    @property
    def custom(self) -> bool:
        return self.definition is not None

    def path(self, namespace: str | None = None, *rest: str) -> str:
        root = f"/apis/{self.api_version}" if self.group else "/api/v1"
        scope = ["namespaces", namespace] if self.namespaced and namespace else []
        return "/".join([root, *scope, self.plural, *rest])

    def __str__(self) -> str:
        return f"{self.plural}.{self.group}" if self.group else self.plural


_AUTOSCALERS = "HorizontalPodAutoscaler horizontalpodautoscalers -hpa all /status"
_OF_PODS = "/binding /ephemeralcontainers /eviction /log /resize /status"
_POLICY = "cluster generation unenforced"
_FLOW_CONTROL_VERSIONS = {"v1": "29..", "v1beta3": "26..32", "v1beta2": "..29", "v1beta1": "..26"}

# A row is a kind, its plural, and then words:
#   -x          a short name             /x           a subresource
#   cluster     not namespaced           all          in the category `all`
#   generation  counts changes of spec   returns      a delete returns the object, not a Status
#   upsert      a PUT may create         conditional  a PUT must carry a resourceVersion
#   unenforced  stored, to no effect     readonly, createonly
#   30..        served since 1.30        ..26         served until before 1.26
# The first version that is listed for a resource is its preferred one.
_BUILT_IN = {
    "v1": f"""
        Binding bindings createonly
        ComponentStatus componentstatuses -cs cluster readonly
        ConfigMap configmaps -cm
        Endpoints endpoints -ep upsert
        Event events -ev upsert
        LimitRange limitranges -limits upsert unenforced
        Namespace namespaces -ns cluster returns /finalize /status
        Node nodes -no cluster /status
        PersistentVolumeClaim persistentvolumeclaims -pvc returns /status
        PersistentVolume persistentvolumes -pv cluster returns /status
        Pod pods -po all returns generation {_OF_PODS}
        PodTemplate podtemplates returns generation
        ReplicationController replicationcontrollers -rc all generation /scale /status
        ResourceQuota resourcequotas -quota returns unenforced /status
        Secret secrets
        ServiceAccount serviceaccounts -sa returns /token
        Service services -svc all returns upsert /status
    """,
    "apiregistration.k8s.io/v1": "APIService apiservices cluster conditional /status",
    "apps/v1": """
        ControllerRevision controllerrevisions
        DaemonSet daemonsets -ds all generation /status
        Deployment deployments -deploy all generation /scale /status
        ReplicaSet replicasets -rs all generation /scale /status
        StatefulSet statefulsets -sts all generation /scale /status
    """,
    "events.k8s.io/v1": "Event events -ev upsert",
    "authentication.k8s.io/v1": """
        SelfSubjectReview selfsubjectreviews cluster createonly 28..
        TokenReview tokenreviews cluster createonly
    """,
    "authorization.k8s.io/v1": """
        LocalSubjectAccessReview localsubjectaccessreviews createonly
        SelfSubjectRulesReview selfsubjectrulesreviews cluster createonly
        SelfSubjectAccessReview selfsubjectaccessreviews cluster createonly
        SubjectAccessReview subjectaccessreviews cluster createonly
    """,
    "autoscaling/v2": _AUTOSCALERS,
    "autoscaling/v1": _AUTOSCALERS,
    "autoscaling/v2beta2": f"{_AUTOSCALERS} ..26",
    "batch/v1": """
        CronJob cronjobs -cj all generation /status
        Job jobs all generation /status
    """,
    "certificates.k8s.io/v1": (
        "CertificateSigningRequest certificatesigningrequests -csr cluster /approval /status"
    ),
    "networking.k8s.io/v1": """
        IPAddress ipaddresses -ip cluster 33..
        ServiceCIDR servicecidrs cluster /status 33..
        IngressClass ingressclasses cluster generation
        Ingress ingresses -ing generation /status
        NetworkPolicy networkpolicies -netpol generation
    """,
    "policy/v1": "PodDisruptionBudget poddisruptionbudgets -pdb generation conditional /status",
    "rbac.authorization.k8s.io/v1": """
        ClusterRoleBinding clusterrolebindings cluster upsert
        ClusterRole clusterroles cluster upsert
        RoleBinding rolebindings upsert
        Role roles upsert
    """,
    "storage.k8s.io/v1": """
        CSIDriver csidrivers cluster returns conditional
        CSINode csinodes cluster returns conditional
        StorageClass storageclasses -sc cluster returns
        VolumeAttachment volumeattachments cluster returns conditional /status
        CSIStorageCapacity csistoragecapacities conditional
        VolumeAttributesClass volumeattributesclasses -vac cluster returns 34..
    """,
    "storage.k8s.io/v1beta1": "CSIStorageCapacity csistoragecapacities conditional ..27",
    "admissionregistration.k8s.io/v1": f"""
        MutatingWebhookConfiguration mutatingwebhookconfigurations {_POLICY}
        ValidatingWebhookConfiguration validatingwebhookconfigurations {_POLICY}
        ValidatingAdmissionPolicy validatingadmissionpolicies {_POLICY} /status 30..
        ValidatingAdmissionPolicyBinding validatingadmissionpolicybindings {_POLICY} 30..
    """,
    "apiextensions.k8s.io/v1": (
        "CustomResourceDefinition customresourcedefinitions -crd -crds"
        " cluster generation conditional /status"
    ),
    "scheduling.k8s.io/v1": "PriorityClass priorityclasses -pc cluster generation",
    "coordination.k8s.io/v1": "Lease leases upsert conditional",
    "discovery.k8s.io/v1": "EndpointSlice endpointslices generation",
    "node.k8s.io/v1": "RuntimeClass runtimeclasses cluster upsert conditional",
    "resource.k8s.io/v1": """
        DeviceClass deviceclasses cluster generation returns 34..
        ResourceClaim resourceclaims returns /status 34..
        ResourceClaimTemplate resourceclaimtemplates returns 34..
        ResourceSlice resourceslices cluster generation returns 34..
    """,
    **{
        f"flowcontrol.apiserver.k8s.io/{version}": f"""
            FlowSchema flowschemas {_POLICY} /status {minors}
            PriorityLevelConfiguration prioritylevelconfigurations {_POLICY} /status {minors}
        """
        for version, minors in _FLOW_CONTROL_VERSIONS.items()
    },
}

_EXTENSION_GROUPS = ("apiregistration", "admissionregistration", "apiextensions")


def _parse(api_version: str, row: str) -> Resource:
    kind, plural, *words = row.split()
    group, _, version = api_version.rpartition("/")
    verbs = VERBS
    if "readonly" in words:
        verbs = ("get", "list")
    elif "createonly" in words:
        verbs = ("create",)
    elif plural == "namespaces":
        verbs = tuple(verb for verb in VERBS if verb != "deletecollection")
    categories = ("api-extensions",) if group.startswith(_EXTENSION_GROUPS) else ()
    first, _, end = next((word for word in words if ".." in word), "").partition("..")
    return Resource(
        group,
        version,
        plural,
        kind,
        namespaced="cluster" not in words,
        singular=kind.lower(),
        list_kind=f"{kind}List",
        short_names=tuple(word[1:] for word in words if word[0] == "-"),
        categories=("all",) if "all" in words else categories,
        subresources=tuple(word[1:] for word in words if word[0] == "/"),
        verbs=verbs,
        traits=frozenset(words),
        conversion=CONVERSIONS.get(api_version),
        minors=range(int(first or 0), int(end or 100)),
    )


BUILT_IN_VERSIONS = [
    _parse(api_version, row)
    for api_version, rows in _BUILT_IN.items()
    for row in rows.strip().splitlines()
]
BUILT_IN: dict[str, Resource] = {}
"""The preferred version of each built-in resource, by `plural.group`."""
for _resource in BUILT_IN_VERSIONS:
    BUILT_IN.setdefault(str(_resource), _resource)
BUILT_IN_GROUPS = frozenset(resource.group for resource in BUILT_IN.values())

PODS = BUILT_IN["pods"]
NODES = BUILT_IN["nodes"]
NAMESPACES = BUILT_IN["namespaces"]
BUDGETS = BUILT_IN["poddisruptionbudgets.policy"]
DEFINITIONS = BUILT_IN["customresourcedefinitions.apiextensions.k8s.io"]
EVENTS = BUILT_IN["events"]
API_SERVICES = BUILT_IN["apiservices.apiregistration.k8s.io"]


def defined_by(definition: Document) -> list[Resource]:
    """The resources that a CustomResourceDefinition asks to have served."""
    spec = definition["spec"]
    names = spec["names"]
    return [
        Resource(
            spec["group"],
            version["name"],
            names["plural"],
            names["kind"],
            namespaced=spec["scope"] == "Namespaced",
            singular=names.get("singular") or names["kind"].lower(),
            list_kind=names.get("listKind") or f"{names['kind']}List",
            short_names=tuple(names.get("shortNames") or ()),
            categories=tuple(names.get("categories") or ()),
            subresources=tuple(sorted(version.get("subresources") or (), reverse=True)),
            traits=frozenset(["generation", "conditional"]),
            definition=version,
        )
        for version in spec["versions"]
        if version.get("served")
    ]
