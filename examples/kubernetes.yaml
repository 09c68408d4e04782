# The LiteLLM proxy with payonce, as pods that keep nothing on disk.
#
# The image is yours, with litellm[proxy] and payonce[redis,postgres] installed. proxy.env holds
# the variables that config.yaml names, and these. Keep a copy of the secret.
#
#   PAYONCE_SECRET=<the output of `openssl rand -hex 32`>
#   PAYONCE_REDIS_URL=redis://redis:6379
#   PAYONCE_LEDGER=postgresql://payonce:PASSWORD@postgres/payonce
#
#   kubectl create secret generic llm-proxy --from-env-file=proxy.env
#   kubectl create configmap llm-proxy --from-file=examples/config.yaml
#   kubectl apply -f examples/kubernetes.yaml
#   kubectl exec deploy/llm-proxy -- payonce report
apiVersion: apps/v1
kind: Deployment
metadata:
  name: llm-proxy
spec:
  replicas: 3
  selector:
    matchLabels: {app: llm-proxy}
  template:
    metadata:
      labels: {app: llm-proxy}
    spec:
      # Long enough for streams to end and for the last records to reach PostgreSQL.
      terminationGracePeriodSeconds: 120
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
      containers:
        - name: proxy
          image: your-image
          command: [litellm, --config, /config/config.yaml, --port, "4000"]
          ports:
            - {name: http, containerPort: 4000}
          envFrom:
            - secretRef: {name: llm-proxy}
          env:
            - {name: PAYONCE_CACHE_ENABLED, value: "true"}
            - {name: PAYONCE_BUDGET_PER_TENANT, value: "5"}
          readinessProbe:
            httpGet: {path: /health/liveliness, port: http}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
          volumeMounts:
            - {name: config, mountPath: /config, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: config
          configMap: {name: llm-proxy}
        # Records wait here while PostgreSQL is away. It outlives a container that crashes.
        - name: tmp
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: llm-proxy
spec:
  selector: {app: llm-proxy}
  ports:
    - {port: 80, targetPort: http}
