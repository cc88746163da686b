apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: inferenceserverconfigs.fma.llm-d.ai
spec:
  group: fma.llm-d.ai
  scope: Namespaced
  names: {kind: InferenceServerConfig, plural: inferenceserverconfigs, shortNames: [isc]}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: Port, type: integer, jsonPath: .spec.modelServerConfig.port}
        - {name: Error, type: string, jsonPath: ".status.errors[0]"}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: A model, and how to serve it.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [modelServerConfig]
              properties:
                launcherConfigName: {type: string}
                modelServerConfig:
                  type: object
                  required: [port]
                  properties:
                    port:
                      description: Where its provider Pod serves while it is bound.
                      type: integer
                      format: int32
                      minimum: 1
                      maximum: 65535
                    options:
                      description: vLLM's flags, with --model among them. No shell sees them.
                      type: string
                    env_vars: {type: object, additionalProperties: {type: string}}
                    labels:
                      description: On the provider Pod only while it serves.
                      type: object
                      additionalProperties: {type: string}
                    annotations:
                      description: On the provider Pod only while it serves.
                      type: object
                      additionalProperties: {type: string}
            status:
              type: object
              properties:
                observedGeneration: {type: integer, format: int64}
                errors: {type: array, items: {type: string}}
