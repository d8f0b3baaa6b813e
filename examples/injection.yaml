# Runs an image that never installed kcache with KCACHE=shadow. See docs/rollout.md.
apiVersion: apps/v1
kind: Deployment
metadata: {name: shop}
spec:
  selector:
    matchLabels: {app: shop}
  template:
    metadata:
      labels: {app: shop}
    spec:
      volumes:
      - {name: kcache, emptyDir: {}}
      initContainers:
      # Build this image on the program's Python version, with `pip wheel --wheel-dir /wheels .`.
      - name: kcache
        image: registry.example/kcache-wheels:python3.12
        command: [pip, install, --no-index, --find-links=/wheels, --target=/opt/kcache, kcache-k8s]
        volumeMounts:
        - {name: kcache, mountPath: /opt/kcache}
      containers:
      - name: shop
        image: registry.example/shop
        env:
        # If the image sets PYTHONPATH, add its value after a colon.
        - {name: PYTHONPATH, value: /opt/kcache/kcache/bootstrap}
        - {name: KCACHE, value: shadow}
        - {name: KCACHE_METRICS, value: "0.0.0.0:9464"}
        ports:
        - {name: kcache, containerPort: 9464}
        volumeMounts:
        - {name: kcache, mountPath: /opt/kcache, readOnly: true}
