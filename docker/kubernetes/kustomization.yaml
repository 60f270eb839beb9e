# Write a key to the file admin-key beside this one, set the image, model and engine, and run kubectl apply -k here.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [gateway.yaml]
images:
  - {name: tokentape, newName: tokentape, newTag: 0.3.0}
secretGenerator:
  - {name: tokentape, files: [admin-key]}
configMapGenerator:
  - name: tokentape
    literals:
      - TOKENTAPE_MODEL=Qwen/Qwen3-8B
      - TOKENTAPE_ENGINE=http://engine:8000
      - TOKENTAPE_LOG_FORMAT=json
