{{- $name := printf "%s-feed" .Release.Name }}
{{- $clusterName := printf "%s.%s" $name .Release.Namespace }}
{{- $accounts := list }}
{{- $users := list }}
{{- if .Values.feed.enabled }}
{{- range include "kvregistry.namespaces" . | fromJsonArray }}
{{- $accounts = append $accounts (dict "kind" "ServiceAccount" "name" $name "namespace" .) }}
{{- $users = append $users (printf "system:serviceaccount:%s:%s" . $name) }}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: {{ $name }}, namespace: {{ quote . }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: {{ $name }}, namespace: {{ quote . }}}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, watch, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: {{ $name }}, namespace: {{ quote . }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects: [{{ last $accounts | toJson }}]
{{- end }}
{{- if .Values.feed.followCordons }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: {{ $clusterName }}}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: {{ $clusterName }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $clusterName }}}
subjects: {{ toJson $accounts }}
{{- end }}
{{- if .Values.feed.admissionPolicy }}
---
# RBAC cannot narrow a patch to two labels, and one could also change a pod's image.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: {{ $clusterName }}}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [UPDATE]}
  matchConditions:
    - name: by-a-feed
      expression: {{ printf "request.userInfo.username in %s" (toJson $users) | quote }}
  variables:
    - {name: ours, expression: "['kvregistry_serving', 'kvregistry_pool']"}
    - {name: after, expression: "object.metadata.?labels.orValue({})"}
    - {name: before, expression: "oldObject.metadata.?labels.orValue({})"}
  validations:
    - message: a feed may change only the labels kvregistry_serving and kvregistry_pool
      expression: >-
        object.spec == oldObject.spec &&
        object.metadata.?annotations == oldObject.metadata.?annotations &&
        object.metadata.?finalizers == oldObject.metadata.?finalizers &&
        object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences &&
        variables.after.all(k, k in variables.ours || k in variables.before && variables.before[k] == variables.after[k]) &&
        variables.before.all(k, k in variables.ours || k in variables.after)
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: {{ $clusterName }}}
spec:
  policyName: {{ $clusterName }}
  validationActions: [Deny]
{{- end }}
{{- end }}
