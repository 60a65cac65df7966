package feed

import (
	"net/http"
	"net/http/httptest"
	"testing"
	"time"
)

func TestAStuckFeedIsNotHealthy(t *testing.T) {
	m, reply := NewMetrics(), httptest.NewRecorder()
	m.stepStarted.Store(new(time.Now().Add(-2 * stuckAfter)))
	m.ServeHTTP(reply, httptest.NewRequest(http.MethodGet, "/healthz", nil))
	if reply.Code != http.StatusServiceUnavailable {
		t.Errorf("/healthz is %d", reply.Code)
	}
}
