# An example to copy: name your own images and servers, then `kubectl apply -k .`
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: shop

resources:
  - namespace.yaml
  - setup-job.yaml
  - deployment.yaml

images:
  - name: snowshed
    newName: registry.example.com/snowshed
    newTag: 0.2.0
  - name: application
    newName: registry.example.com/shop
    newTag: 1.0.0

# The name stays the same, so an edit restarts no pod: snowshed reloads the file.
generatorOptions:
  disableNameSuffixHash: true
configMapGenerator:
  - name: snowshed
    files:
      - snowshed.toml
