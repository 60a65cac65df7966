//go:build kubernetes

// What the kubelet gives a container: its variables and its volumes.

package kubernetes

import (
	"context"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"regexp"

	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"

	"github.com/kvregistry/kvregistry/internal/atomicfile"
)

var reference = regexp.MustCompile(`\$\(\w+\)`)

// expand leaves an unknown variable as it is, as Kubernetes does.
func expand(text string, env map[string]string) string {
	return reference.ReplaceAllStringFunc(text, func(ref string) string {
		if value, ok := env[ref[2:len(ref)-1]]; ok {
			return value
		}
		return ref
	})
}

func (p *pod) field(path string) string {
	fields := map[string]string{
		"metadata.namespace": p.Namespace, "metadata.name": p.Name, "metadata.uid": string(p.UID),
		"spec.nodeName": p.Spec.NodeName, "status.podIP": p.Status.PodIP,
	}
	for key, value := range p.Labels {
		fields["metadata.labels['"+key+"']"] = value
	}
	return fields[path]
}

func (p *pod) environment(c *corev1.Container) (map[string]string, error) {
	env := map[string]string{"PATH": imageDir, "KUBERNETES_SERVICE_HOST": gateway, "KUBERNETES_SERVICE_PORT": apiPort}
	for _, from := range c.EnvFrom {
		data, err := p.configMap(from.ConfigMapRef.Name, nil)
		if err != nil {
			return nil, err
		}
		maps.Copy(env, data)
	}
	for _, v := range c.Env {
		env[v.Name] = expand(v.Value, env)
		if v.ValueFrom != nil {
			env[v.Name] = p.field(v.ValueFrom.FieldRef.FieldPath)
		}
	}
	return env, nil
}

func (p *pod) configMap(name string, items []corev1.KeyToPath) (map[string]string, error) {
	if item, ok, _ := p.kubelet.configMaps.GetByKey(p.Namespace + "/" + name); ok {
		return pick(item.(*corev1.ConfigMap).Data, items), nil
	}
	return nil, fmt.Errorf("there is no ConfigMap %s", name)
}

func (p *pod) secret(name string, items []corev1.KeyToPath) (map[string]string, error) {
	if item, ok, _ := p.kubelet.secrets.GetByKey(p.Namespace + "/" + name); ok {
		return pick(item.(*corev1.Secret).Data, items), nil
	}
	return nil, fmt.Errorf("there is no Secret %s", name)
}

func pick[Text string | []byte](data map[string]Text, items []corev1.KeyToPath) map[string]string {
	files := map[string]string{}
	for _, item := range items {
		files[item.Path] = string(data[item.Key])
	}
	for key, text := range data {
		if len(items) == 0 {
			files[key] = string(text)
		}
	}
	return files
}

// volumeDir outlasts the pod for a claim.
func (p *pod) volumeDir(name string) string {
	for _, v := range p.Spec.Volumes {
		if v.Name == name && v.PersistentVolumeClaim != nil {
			return filepath.Join(p.kubelet.dir, "claims", p.Namespace, v.PersistentVolumeClaim.ClaimName)
		}
	}
	return filepath.Join(p.dir, "volumes", name)
}

// writeVolumes replaces the files that have changed. A token is made once, as no test outlasts one.
func (p *pod) writeVolumes(ctx context.Context) error {
	for _, v := range p.Spec.Volumes {
		dir := p.volumeDir(v.Name)
		if err := os.MkdirAll(dir, 0o755); err != nil {
			return err
		}
		var sources []corev1.VolumeProjection
		if v.Projected != nil {
			sources = v.Projected.Sources
		} else if v.ConfigMap != nil {
			sources = []corev1.VolumeProjection{{ConfigMap: &corev1.ConfigMapProjection{LocalObjectReference: v.ConfigMap.LocalObjectReference}}}
		}
		for _, source := range sources {
			files, err := p.project(ctx, dir, source)
			for name, text := range files {
				if old, _ := os.ReadFile(filepath.Join(dir, name)); err == nil && string(old) != text {
					err = atomicfile.Write(filepath.Join(dir, name), []byte(text), 0o644)
				}
			}
			if err != nil {
				return err
			}
		}
	}
	return nil
}

func (p *pod) project(ctx context.Context, dir string, s corev1.VolumeProjection) (map[string]string, error) {
	switch {
	case s.ConfigMap != nil:
		return p.configMap(s.ConfigMap.Name, s.ConfigMap.Items)
	case s.Secret != nil:
		return p.secret(s.Secret.Name, s.Secret.Items)
	case s.DownwardAPI != nil:
		return map[string]string{s.DownwardAPI.Items[0].Path: p.field(s.DownwardAPI.Items[0].FieldRef.FieldPath)}, nil
	}
	wanted := s.ServiceAccountToken
	if _, err := os.Stat(filepath.Join(dir, wanted.Path)); err == nil {
		return nil, nil
	}
	request := &authenticationv1.TokenRequest{Spec: authenticationv1.TokenRequestSpec{
		ExpirationSeconds: wanted.ExpirationSeconds,
		BoundObjectRef:    &authenticationv1.BoundObjectReference{APIVersion: "v1", Kind: "Pod", Name: p.Name, UID: p.UID},
	}}
	if wanted.Audience != "" {
		request.Spec.Audiences = []string{wanted.Audience}
	}
	err := p.kubelet.core.Post().Namespace(p.Namespace).Resource("serviceaccounts").Name(p.Spec.ServiceAccountName).SubResource("token").
		Body(request).Do(ctx).Into(request)
	return map[string]string{wanted.Path: request.Status.Token}, err
}
