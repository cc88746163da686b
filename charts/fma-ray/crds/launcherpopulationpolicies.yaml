apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: launcherpopulationpolicies.fma.llm-d.ai
spec:
  group: fma.llm-d.ai
  scope: Namespaced
  names: {kind: LauncherPopulationPolicy, plural: launcherpopulationpolicies, shortNames: [lpp]}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: Error, type: string, jsonPath: ".status.errors[0]"}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: Nodes that should have a launcher. Its status names those without.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [enhancedNodeSelector, countForLauncher]
              properties:
                enhancedNodeSelector:
                  type: object
                  properties:
                    labelSelector:
                      type: object
                      properties:
                        matchLabels: {type: object, additionalProperties: {type: string}}
                        matchExpressions:
                          type: array
                          items:
                            type: object
                            required: [key, operator]
                            properties:
                              key: {type: string}
                              operator: {type: string}
                              values: {type: array, items: {type: string}}
                    allocatableResources:
                      type: object
                      additionalProperties:
                        type: object
                        properties:
                          min: {x-kubernetes-int-or-string: true}
                          max: {x-kubernetes-int-or-string: true}
                countForLauncher:
                  type: array
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [launcherConfigName]
                  items:
                    type: object
                    required: [launcherConfigName, launcherCount]
                    properties:
                      launcherConfigName: {type: string}
                      launcherCount: {type: integer, format: int32, minimum: 0}
            status:
              type: object
              properties:
                observedGeneration: {type: integer, format: int64}
                errors: {type: array, items: {type: string}}
