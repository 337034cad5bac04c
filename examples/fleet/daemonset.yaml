# Serves the memory of every container and service on each node. See docs/watch.md.
# The tests run these arguments, but this file has never been given to Kubernetes.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: ptally
  # Pod Security must allow "privileged" here, for hostPID and the mounts.
  namespace: monitoring
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: ptally
  template:
    metadata:
      labels:
        app.kubernetes.io/name: ptally
      annotations:
        # Scrape with honor_labels: true, or `namespace`, `pod` and `container` will be ptally's own.
        prometheus.io/scrape: "true"
        prometheus.io/port: "9847"
    spec:
      hostPID: true
      automountServiceAccountToken: false
      # ptally has nothing to finish.
      terminationGracePeriodSeconds: 1
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      containers:
        - name: ptally
          # No image is published. Any with glibc and the binary at this path will do.
          image: registry.example/ptally:0.1.0
          command: ["/usr/local/bin/ptally"]
          # With cgroup v1, the cgroup is /host/sys/fs/cgroup/memory.
          args: ["watch", "--cgroup=/host/sys/fs/cgroup", "--host-root=/host", "--listen=0.0.0.0:9847", "--every=15s", "--cpu-budget=5%", "--quiet"]
          ports:
            - name: metrics
              containerPort: 9847
          readinessProbe:
            tcpSocket:
              port: metrics
          # A limit on CPU would draw out each walk of a heap that keeps changing.
          resources:
            requests:
              cpu: 50m
              memory: 64Mi
            limits:
              memory: 512Mi
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            # These let it read the memory of every process on the node.
            capabilities:
              drop: ["ALL"]
              add: ["SYS_PTRACE", "DAC_READ_SEARCH"]
            # The usual profiles keep a container from reading processes outside it.
            appArmorProfile:
              type: Unconfined
            seLinuxOptions:
              type: spc_t
          volumeMounts:
            - { name: cgroups, mountPath: /host/sys/fs/cgroup, readOnly: true }
            # Only the names in these two folders are read.
            - { name: containers, mountPath: /host/var/log/containers, readOnly: true }
            - { name: pods, mountPath: /host/var/log/pods, readOnly: true }
      volumes:
        - { name: cgroups, hostPath: { path: /sys/fs/cgroup, type: Directory } }
        - { name: containers, hostPath: { path: /var/log/containers } }
        - { name: pods, hostPath: { path: /var/log/pods } }
