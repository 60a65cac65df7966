// Package podref names a Kubernetes pod in an engine's labels, where the agent writes it and the feed reads it.
package podref

import (
	"fmt"
	"regexp"
	"strings"
)

// The engine's labels that hold a Ref.
const (
	LabelName = "kvregistry/pod"
	LabelUID  = "kvregistry/pod-uid"
)

// Ref is one pod. A StatefulSet gives its name to the next pod, so only the UID tells the two apart.
type Ref struct{ Namespace, Name, UID string }

var (
	namePattern = regexp.MustCompile(`^[a-z0-9][a-z0-9-]{0,62}/[a-z0-9][a-z0-9.-]{0,252}$`)
	uidPattern  = regexp.MustCompile(`^[0-9a-f][0-9a-f-]{31,35}$`)
)

// Parse checks the agent's --pod and --pod-uid.
func Parse(name, uid string) (Ref, error) {
	name, uid = strings.TrimSpace(name), strings.ToLower(strings.TrimSpace(uid))
	if !namePattern.MatchString(name) {
		return Ref{}, fmt.Errorf("--pod is %.320q: want NAMESPACE/NAME, from the pod's metadata.namespace and metadata.name", name)
	}
	if !uidPattern.MatchString(uid) {
		return Ref{}, fmt.Errorf("--pod-uid is %.64q: want the pod's metadata.uid", uid)
	}
	namespace, name, _ := strings.Cut(name, "/")
	return Ref{namespace, name, uid}, nil
}

// Of returns the pod in an engine's labels. It is zero if they name none.
func Of(labels map[string]string) Ref {
	ref, _ := Parse(labels[LabelName], labels[LabelUID])
	return ref
}

// Labels is the inverse of Of.
func (r Ref) Labels() map[string]string {
	if r == (Ref{}) {
		return map[string]string{}
	}
	return map[string]string{LabelName: r.String(), LabelUID: r.UID}
}

func (r Ref) String() string { return r.Namespace + "/" + r.Name }
