package etcd

import (
	"github.com/rs/zerolog"
	"go.uber.org/zap/zapcore"
)

// logBridge passes the embedded etcd's errors to the server's log. It drops
// warnings, which advise on clusters or quote whole requests.
type logBridge struct{ log zerolog.Logger }

func (logBridge) Enabled(level zapcore.Level) bool { return level >= zapcore.ErrorLevel }

func (b logBridge) With([]zapcore.Field) zapcore.Core { return b }

func (logBridge) Sync() error { return nil }

func (b logBridge) Check(entry zapcore.Entry, checked *zapcore.CheckedEntry) *zapcore.CheckedEntry {
	// A new etcd logs this until its first commit, and then succeeds.
	if !b.Enabled(entry.Level) || entry.Message == "failed to update storage version" {
		return checked
	}
	return checked.AddCore(entry, b)
}

func (b logBridge) Write(entry zapcore.Entry, fields []zapcore.Field) error {
	values := zapcore.NewMapObjectEncoder()
	for _, field := range fields {
		field.AddTo(values)
	}
	level := zerolog.ErrorLevel
	if entry.Level >= zapcore.PanicLevel { // etcd is about to end the process.
		level = zerolog.FatalLevel
	}
	b.log.WithLevel(level).Str("component", "etcd").Fields(values.Fields).Msg(entry.Message)
	return nil
}
