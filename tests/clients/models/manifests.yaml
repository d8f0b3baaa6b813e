# Objects of many kinds, with the values that decoders get wrong: numbers or names, quantities,
# base64, fractions of a second, free-form JSON, empty and false values, and reserved words.
apiVersion: v1
kind: Namespace
metadata: {name: varied, labels: {empty: ""}, annotations: {text: "naïve ☃ 😀 <&> \"quoted\"\n"}}
---
apiVersion: v1
kind: Node
metadata: {name: node-1}
spec:
  podCIDRs: [10.1.0.0/24]
  unschedulable: true
  taints: [{key: a, effect: NoExecute, timeAdded: "2026-01-02T03:04:05Z"}]
status:
  capacity: {cpu: 3500m, memory: 16Gi, pods: 110}
  addresses: [{type: InternalIP, address: 10.0.0.1}]
  daemonEndpoints: {kubeletEndpoint: {Port: 10250}}
  images: [{names: [a], sizeBytes: 9007199254740993}]
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: runner}
automountServiceAccountToken: false
imagePullSecrets: [{name: registry}]
---
apiVersion: v1
kind: ConfigMap
metadata: {name: settings, finalizers: [example.com/keep]}
immutable: true
data: {empty: "", number: "1", time: "2026-01-02T03:04:05Z", json: '{"a": [1, null]}'}
binaryData: {bytes: /wD+, none: ""}
---
apiVersion: v1
kind: Secret
metadata: {name: registry}
data: {bytes: /wD+}
stringData: {text: pässword}
---
apiVersion: v1
kind: Pod
metadata: {name: everything, labels: {app: web}}
spec:
  nodeName: node-1
  serviceAccountName: runner
  terminationGracePeriodSeconds: 0
  hostAliases: [{ip: 10.0.0.2, hostnames: [a]}]
  dnsConfig: {options: [{name: ndots, value: "2"}, {name: edns0}]}
  securityContext: {runAsUser: 0, supplementalGroups: [1, 2], seccompProfile: {type: RuntimeDefault}}
  affinity:
    nodeAffinity:
      preferredDuringSchedulingIgnoredDuringExecution:
      - {weight: 1, preference: {matchExpressions: [{key: a, operator: Exists}]}}
    podAntiAffinity:
      requiredDuringSchedulingIgnoredDuringExecution: [{topologyKey: zone, labelSelector: {}}]
  topologySpreadConstraints: [{maxSkew: 1, topologyKey: zone, whenUnsatisfiable: ScheduleAnyway}]
  initContainers: [{name: sidecar, image: a, restartPolicy: Always}]
  containers:
  - name: main
    image: a
    args: ["", "--flag"]
    ports: [{name: http, containerPort: 80}]
    env:
    - {name: EMPTY, value: ""}
    - {name: CPU, valueFrom: {resourceFieldRef: {resource: limits.cpu, divisor: 1m}}}
    envFrom: [{secretRef: {name: registry, optional: false}}]
    resources: {limits: {cpu: 1, memory: 1e9}}
    livenessProbe: {httpGet: {port: http}}
    readinessProbe: {tcpSocket: {port: 80}}
    startupProbe: {exec: {command: ["true"]}}
    lifecycle: {preStop: {exec: {command: [sleep, "1"]}}}
    securityContext: {privileged: false, capabilities: {drop: [ALL]}}
  volumes:
  - {name: scratch, emptyDir: {}}
  - {name: settings, configMap: {name: settings, defaultMode: 0}}
  - {name: labels, downwardAPI: {items: [{path: a, fieldRef: {fieldPath: metadata.labels}}]}}
---
apiVersion: v1
kind: Service
metadata: {name: web}
spec:
  type: NodePort
  selector: {app: web}
  sessionAffinity: ClientIP
  ports: [{name: a, port: 80, targetPort: http}, {name: b, port: 81, targetPort: 8081}]
---
apiVersion: v1
kind: PersistentVolume
metadata: {name: disk}
spec:
  capacity: {storage: 1Gi}
  accessModes: [ReadWriteOnce]
  csi: {driver: csi.example.com, volumeHandle: a, volumeAttributes: {a: b}}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: claim}
spec: {accessModes: [ReadWriteOnce], storageClassName: "", resources: {requests: {storage: 1Gi}}}
---
apiVersion: v1
kind: LimitRange
metadata: {name: limits}
spec: {limits: [{type: PersistentVolumeClaim, max: {storage: 2Gi}, min: {storage: 1Mi}}]}
---
apiVersion: v1
kind: ResourceQuota
metadata: {name: quota}
spec: {hard: {services.loadbalancers: 0}}
---
apiVersion: v1
kind: PodTemplate
metadata: {name: template}
template: {spec: {containers: [{name: a, image: a}]}}
---
apiVersion: v1
kind: ReplicationController
metadata: {name: old}
spec:
  replicas: 0
  template: {metadata: {labels: {app: old}}, spec: {containers: [{name: a, image: a}]}}
---
apiVersion: events.k8s.io/v1
kind: Event
metadata: {name: happened}
eventTime: "2026-01-02T03:04:05.000006Z"
series: {count: 2, lastObservedTime: "2026-01-02T03:04:06.000000Z"}
regarding: {kind: Pod, namespace: varied, name: everything}
reportingController: example.com/test
reportingInstance: one
action: Test
reason: Tested
type: Normal
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: web}
spec:
  selector: {matchLabels: {app: web}}
  strategy: {rollingUpdate: {maxSurge: 50%, maxUnavailable: 0}}
  template: {metadata: {labels: {app: web}}, spec: {containers: [{name: a, image: a}]}}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: database}
spec:
  serviceName: database
  selector: {matchExpressions: [{key: app, operator: In, values: [database]}]}
  template: {metadata: {labels: {app: database}}, spec: {containers: [{name: a, image: a}]}}
  volumeClaimTemplates:
  - metadata: {name: data}
    spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: agent}
spec:
  selector: {matchLabels: {app: agent}}
  template: {metadata: {labels: {app: agent}}, spec: {containers: [{name: a, image: a}]}}
---
apiVersion: batch/v1
kind: Job
metadata: {name: once}
spec:
  completionMode: Indexed
  completions: 2
  podFailurePolicy: {rules: [{action: FailJob, onExitCodes: {operator: In, values: [1]}}]}
  template: {spec: {restartPolicy: Never, containers: [{name: a, image: a}]}}
---
apiVersion: batch/v1
kind: CronJob
metadata: {name: nightly}
spec:
  schedule: "0 0 * * *"
  jobTemplate: {spec: {template: {spec: {restartPolicy: Never, containers: [{name: a, image: a}]}}}}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {name: web}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: web}
  maxReplicas: 3
  metrics: [{type: Pods, pods: {metric: {name: load}, target: {type: AverageValue, averageValue: 1k}}}]
  behavior: {scaleDown: {stabilizationWindowSeconds: 0}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: web}
spec: {minAvailable: 50%, selector: {matchLabels: {app: web}}}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: web}
spec:
  podSelector: {}
  ingress:
  - from: [{ipBlock: {cidr: 10.0.0.0/8, except: [10.1.0.0/16]}}, {namespaceSelector: {}}]
    ports: [{port: http}, {port: 80, endPort: 90}]
  egress: [{}]
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata: {name: web}
spec:
  rules:
  - http: {paths: [{path: /, pathType: Prefix, backend: {service: {name: web, port: {number: 80}}}}]}
---
apiVersion: networking.k8s.io/v1
kind: IngressClass
metadata: {name: plain}
spec: {controller: example.com/ingress}
---
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata: {name: leader}
spec: {holderIdentity: "", acquireTime: "2026-01-02T03:04:05.120000Z", leaseTransitions: 0}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: nothing}
---
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata: {name: low}
value: -10
---
apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata: {name: sandbox}
handler: sandbox
overhead: {podFixed: {cpu: 250m}}
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata: {name: fast}
provisioner: csi.example.com
parameters: {type: ssd}
---
apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata: {name: csi.example.com}
spec: {attachRequired: false}
---
apiVersion: storage.k8s.io/v1
kind: VolumeAttachment
metadata: {name: disk}
spec: {attacher: csi.example.com, nodeName: node-1, source: {persistentVolumeName: disk}}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata: {name: never-called}
webhooks:
- name: never.example.com
  admissionReviewVersions: [v1]
  sideEffects: None
  clientConfig: {service: {namespace: varied, name: absent}, caBundle: /wD+}
  rules: [{apiGroups: [absent.example.com], apiVersions: [v1], resources: [a], operations: [CREATE]}]
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: gadgets.example.com}
spec:
  group: example.com
  scope: Namespaced
  names: {plural: gadgets, kind: Gadget}
  versions:
  - name: v1
    served: true
    storage: true
    subresources: {status: {}}
    additionalPrinterColumns: [{name: Size, type: number, jsonPath: .size}]
    schema:
      openAPIV3Schema:
        type: object
        properties:
          size: {type: number, minimum: 0, maximum: 1.5, default: 1, not: {enum: [0.5]}}
          port: {x-kubernetes-int-or-string: true, anyOf: [{type: integer}, {type: string}]}
          tags: {type: array, items: {type: string, enum: [a, b]}, default: [a]}
          flag: {type: boolean, default: false, nullable: true}
          extra: {type: object, additionalProperties: {type: string}, example: {a: b}}
          name: {type: string, x-kubernetes-validations: [{rule: "self != ''"}]}
