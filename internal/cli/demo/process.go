package demo

import (
	"bufio"
	"bytes"
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/go-json-experiment/json"
)

// process is a child that runs this same binary.
type process struct {
	cmd    *exec.Cmd
	exited chan struct{}
	// listening gets the URL from a server's log.
	listening chan string
	// stderrTail is the end of what it wrote outside its log, and can be read once exited is closed.
	stderrTail string
}

func start(binary string, stdin []byte, args ...string) (*process, error) {
	cmd := exec.Command(binary, args...)
	cmd.Stdin = bytes.NewReader(stdin)
	// The user's variables could point the demo at a real registry or etcd.
	cmd.Env = slices.DeleteFunc(os.Environ(), func(v string) bool { return strings.HasPrefix(v, "KVREGISTRY_") })
	cmd.SysProcAttr = childAttributes()
	stderr, err := cmd.StderrPipe()
	if err != nil {
		return nil, err
	}
	if err := cmd.Start(); err != nil {
		return nil, fmt.Errorf("starting kvregistry %s: %w", args[0], err)
	}
	p := &process{cmd: cmd, exited: make(chan struct{}), listening: make(chan string, 1)}
	go func() {
		defer close(p.exited)
		p.readLog(stderr)
		_ = cmd.Wait() // Most children are killed on purpose.
	}()
	return p, nil
}

func (p *process) readLog(stderr io.Reader) {
	for lines := bufio.NewScanner(stderr); lines.Scan(); {
		var entry struct {
			Message string `json:"message"`
			URL     string `json:"url"`
		}
		if json.Unmarshal(lines.Bytes(), &entry) != nil {
			p.stderrTail += " " + lines.Text()
			p.stderrTail = p.stderrTail[max(len(p.stderrTail)-500, 0):]
		} else if entry.Message == "listening" && len(p.listening) == 0 {
			p.listening <- entry.URL
		}
	}
	_, _ = io.Copy(io.Discard, stderr) // After a line too long to scan, so that the child never blocks.
}

func (p *process) url(ctx context.Context) (string, error) {
	select {
	case url := <-p.listening:
		return url, nil
	case <-p.exited:
		return "", fmt.Errorf("the registry did not start:%s", p.stderrTail)
	case <-ctx.Done():
		return "", ctx.Err()
	}
}

func (p *process) pid() int { return p.cmd.Process.Pid }

func (p *process) running() bool {
	select {
	case <-p.exited:
		return false
	default:
		return true
	}
}

func (p *process) kill() {
	_ = p.cmd.Process.Kill() // It fails only if the process is gone.
	<-p.exited
}

func (p *process) stop() {
	if p.cmd.Process.Signal(syscall.SIGTERM) == nil {
		select {
		case <-p.exited:
		case <-time.After(5 * time.Second):
		}
	}
	p.kill()
}
