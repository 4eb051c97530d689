{{- with .Values.certManager.issuerRef -}}
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  {{- include "gpucache.metadata" (list $ "ca") | nindent 2 }}
spec:
  secretName: {{ include "gpucache.name" $ }}-ca
  isCA: true
  commonName: {{ include "gpucache.name" $ }} CA
  # Clients know by this organization that a member's certificate names no host.
  subject: {organizations: [gpucache]}
  duration: 8760h
  # A renewal keeps the key, so the certificates under this CA stay valid through it.
  privateKey: {algorithm: ECDSA, size: 256, rotationPolicy: Never}
  issuerRef: {{- toYaml . | nindent 4 }}
{{- end }}
