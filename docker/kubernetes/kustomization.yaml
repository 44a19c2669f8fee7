# An example to copy: name your own images and servers, then `kubectl apply -k .`
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: shop

resources:
  - namespace.yaml
  - deployment.yaml

images:
  - name: snowshed
    newName: registry.example.com/snowshed
    newTag: 0.1.0
  - name: application
    newName: registry.example.com/shop
    newTag: 1.0.0

# Generated names end in a hash of the content, so an edit rolls the pods: snowshed reads its
# settings only when it starts.
configMapGenerator:
  - name: snowshed
    files:
      - snowshed.toml
