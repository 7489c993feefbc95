apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ .Release.Name }}-installer
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: berth-installer}
  template:
    metadata:
      labels: {app.kubernetes.io/name: berth-installer}
    spec:
      hostPID: true
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 120
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      containers:
        - name: installer
          image: {{ required "name the installer's image with --set image=NAME" .Values.image | quote }}
          imagePullPolicy: {{ .Values.imagePullPolicy }}
          securityContext: {privileged: true}
          terminationMessagePolicy: FallbackToLogsOnError
          env:
            - {name: CONTAINERD_CONFIG, value: {{ toJson .Values.containerd.config }}}
            - {name: RESTART_CONTAINERD, value: {{ toJson .Values.containerd.restart }}}
            - name: SETTINGS
              value: |
                {{- range $key, $value := .Values.settings }}
                {{ $key }} = {{ toJson $value }}
                {{- end }}
          readinessProbe:
            exec: {command: [test, -e, /ready]}
            periodSeconds: 5
