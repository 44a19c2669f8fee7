# snowshed as a shared tier, in place of a sidecar in each pod: `kubectl apply -k .`
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: shop

resources:
  - tier.yaml

images:
  - name: snowshed
    newName: registry.example.com/snowshed
    newTag: 0.2.0

generatorOptions:
  disableNameSuffixHash: true
configMapGenerator:
  - name: snowshed-tier
    files:
      - snowshed.toml
