# Two replicas of drain_controller.py. Build an image that has kcache with its `metrics` extra and
# the script at /app/drain_controller.py, and put its name under `image` below.
apiVersion: v1
kind: Namespace
metadata:
  name: drain-controller
  labels: {pod-security.kubernetes.io/enforce: restricted}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: drain-controller, namespace: drain-controller}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: drain-controller}
rules:
- {apiGroups: [""], resources: [nodes], verbs: [get, list, watch, patch]}
- {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
- {apiGroups: [""], resources: [pods, persistentvolumeclaims, persistentvolumes], verbs: [list, watch]}
- {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
- {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list, watch]}
- {apiGroups: [storage.k8s.io], resources: [volumeattachments], verbs: [list, watch]}
- {apiGroups: [apps], resources: [replicasets, statefulsets], verbs: [get]}
- apiGroups: [admissionregistration.k8s.io]
  resources: [validatingwebhookconfigurations, mutatingwebhookconfigurations]
  verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: drain-controller}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: drain-controller}
subjects: [{kind: ServiceAccount, name: drain-controller, namespace: drain-controller}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: drain-controller-election, namespace: drain-controller}
rules:
# RBAC cannot limit `create` to one name.
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  resourceNames: [drain-controller]
  verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: drain-controller-election, namespace: drain-controller}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: drain-controller-election}
subjects: [{kind: ServiceAccount, name: drain-controller, namespace: drain-controller}]
---
# Events about nodes live in the namespace `default`.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: drain-controller-events, namespace: default}
rules:
- {apiGroups: [""], resources: [events], verbs: [create, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: drain-controller-events, namespace: default}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: drain-controller-events}
subjects: [{kind: ServiceAccount, name: drain-controller, namespace: drain-controller}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: drain-controller, namespace: drain-controller}
spec:
  replicas: 2
  selector:
    matchLabels: {app: drain-controller}
  template:
    metadata:
      labels: {app: drain-controller}
    spec:
      serviceAccountName: drain-controller
      # The leader may evict itself, and then a standby on another node finishes that drain.
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
          - weight: 100
            podAffinityTerm:
              topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {app: drain-controller}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
      - name: controller
        image: registry.example.com/drain-controller:1
        command: [python, /app/drain_controller.py]
        args: [--host=0.0.0.0, --port=8080, --max-concurrent=1]
        ports: [{name: http, containerPort: 8080}]
        livenessProbe:
          httpGet: {path: /healthz, port: http}
          initialDelaySeconds: 10
          timeoutSeconds: 5
        readinessProbe:
          httpGet: {path: /readyz, port: http}
        resources:
          requests: {cpu: 50m, memory: 192Mi}
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities: {drop: [ALL]}
