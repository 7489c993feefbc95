apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata:
  name: berth
handler: berth
overhead:
  podFixed: {{ toJson .Values.overhead }}
scheduling:
  nodeSelector: {{ toJson .Values.nodeSelector }}
  tolerations: {{ toJson .Values.tolerations }}
