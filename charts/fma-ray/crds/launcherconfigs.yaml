apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: launcherconfigs.fma.llm-d.ai
spec:
  group: fma.llm-d.ai
  scope: Namespaced
  names: {kind: LauncherConfig, plural: launcherconfigs, shortNames: [lcfg]}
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
          description: What several InferenceServerConfigs have in common.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              properties:
                podTemplate:
                  description: Its labels, annotations and inference-server's env apply.
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                maxInstances:
                  description: The most engines of this config on one GPU.
                  type: integer
                  format: int32
                  minimum: 1
                maxSleepingInstances:
                  description: The older form of maxInstances, which is one more.
                  type: integer
                  format: int32
                  minimum: 0
            status:
              type: object
              properties:
                observedGeneration: {type: integer, format: int64}
                errors: {type: array, items: {type: string}}
