// Package kubernetes runs the charts on a real API server and its controllers, with real routers and
// stand-in engines. The tests play the scheduler, the kubelet, kube-proxy and DNS. Run `make test-kubernetes`.
package kubernetes
