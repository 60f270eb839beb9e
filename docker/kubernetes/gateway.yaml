apiVersion: v1
kind: Service
metadata:
  name: tokentape
spec:
  clusterIP: None  # The name leads to the pod itself, so the ports of its workers can be reached too.
  selector: {app: tokentape}
  ports: [{name: http, port: 8400}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: tokentape
spec:
  serviceName: tokentape
  replicas: 1  # A session lives in one pod. For more cores, set TOKENTAPE_WORKERS and raise the resources.
  selector:
    matchLabels: {app: tokentape}
  template:
    metadata:
      labels: {app: tokentape}
    spec:
      enableServiceLinks: false  # They would set TOKENTAPE_PORT to a URL.
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 40
      securityContext: {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: gateway
          image: tokentape
          envFrom: [{configMapRef: {name: tokentape}}]
          env:
            - name: TOKENTAPE_ADMIN_KEY
              valueFrom: {secretKeyRef: {name: tokentape, key: admin-key}}
          ports: [{name: http, containerPort: 8400}]
          # A gateway that is paused or waits for its engine is holding calls. A probe of /ready would take it out of
          # service then, and one of /health would restart it if it had started without its engine.
          startupProbe: {httpGet: {path: /live, port: http}, periodSeconds: 5, failureThreshold: 60}
          livenessProbe: {httpGet: {path: /live, port: http}, timeoutSeconds: 5, failureThreshold: 6}
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 8Gi}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          volumeMounts: [{name: data, mountPath: /data}, {name: scratch, mountPath: /tmp}]
      volumes: [{name: scratch, emptyDir: {}}]
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: 100Gi}}
