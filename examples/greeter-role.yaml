# Written by pytest --kcache-write-role.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: greeter-role}
rules:
- apiGroups: [apps]
  resources: [deployments]
  verbs: [get, list, watch, create, patch]
- apiGroups: [example.com]
  resources: [greetings]
  verbs: [get, list, watch, patch]
- apiGroups: [example.com]
  resources: [greetings/finalizers]
  verbs: [update]
- apiGroups: [example.com]
  resources: [greetings/status]
  verbs: [patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: greeter-role, namespace: default}
rules:
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  verbs: [create]
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  resourceNames: [greeter]
  verbs: [get, update]
