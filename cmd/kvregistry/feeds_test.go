package main

import (
	"path/filepath"
	"regexp"
	"syscall"
	"testing"
	"time"

	"github.com/google/uuid"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit"
)

// awaitOutput runs a command until it prints something that fits the pattern.
func (sh *shell) awaitOutput(pattern string, args ...string) transcript {
	sh.Helper()
	for deadline := time.Now().Add(3 * testkit.WaitTimeout); ; time.Sleep(200 * time.Millisecond) {
		if tr := sh.start("", args...).wait(); regexp.MustCompile(pattern).MatchString(tr.stdout) {
			return tr
		} else if time.Now().After(deadline) {
			sh.Fatalf("gave up waiting for %q: %v", pattern, tr)
		}
	}
}

func TestDoctorKnowsAKilledFeedFromAStoppedOne(t *testing.T) {
	sh := newShell(t)
	at := func(host, revision string) func(*engine.Registration) {
		return func(r *engine.Registration) { r.Endpoint, r.Model.Revision = "http://"+host+":8000", revision }
	}
	sh.publish("p", engine.Prefill, 1, "192.0.2.1", at("192.0.2.1", "a"))
	sh.publish("d", engine.Decode, 1, "192.0.2.2", at("192.0.2.2", "a"))
	sh.run(0, "feeds").remarks("No feed reports in namespace default.")
	dir := t.TempDir()
	feed := func(file string) *job { // It dials no engine.
		return sh.start("", "feed", "llm-d", filepath.Join(dir, file), "--on-expiry", "remove")
	}
	stopped, restarted, abandoned := feed("a.yaml"), feed("b.yaml"), feed("c.yaml")
	sh.awaitOutput(`(?s)(has: +org/model: 1 prefill, 1 decode \(d, p\).*){3}`, "feeds").prints(`^llm-d /.*/a.yaml on `, `feed: +live, id `)
	sh.run(0, "doctor")

	sh.publish("p2", engine.Prefill, 1, "192.0.2.3", at("192.0.2.3", "b"))
	sh.publish("d2", engine.Decode, 1, "192.0.2.4", at("192.0.2.4", "b"))
	sh.awaitOutput(`held: +p2 \(\w+ ago\): it cannot serve beside d: .*revision`, "feeds", "-A").prints("^default: llm-d ")
	sh.run(0, "drain", "p", "--yes")
	sh.awaitOutput(`switched +/.*a.yaml on \S+ +from d, p to d2, p2`, "events").
		prints(`held +d2, p2 +out of /`, `released +d2, p2 +into /`)

	stopped.signal(syscall.SIGTERM).exited(0)
	restarted.signal(syscall.SIGKILL)
	abandoned.signal(syscall.SIGKILL)
	sh.awaitOutput(`(?s)WARNING feed_lost(.*has died){2}`, "doctor").exited(1)
	sh.run(0, "feeds").prints(`feed: +lost \w+ ago`, `last had: +org/model`)
	feed("b.yaml")
	lone := sh.awaitOutput("WARNING feed_lost\n.*c.yaml.*\n.*--forget.*\n\n", "doctor")
	id := regexp.MustCompile(`--forget (\w+) -n default`).FindStringSubmatch(lone.stdout)[1]
	sh.awaitOutput(`b.yaml.*\n.*live`, "feeds")
	sh.run(2, "feeds", "--forget", "")
	sh.run(2, "feeds", "--forget", id, "-A")
	sh.run(0, "feeds", "--forget", id)
	sh.run(1, "feeds", "--forget", id).remarks("has no feed " + id)
	if tr := sh.start("", "doctor").wait(); regexp.MustCompile("feed_lost").MatchString(tr.stdout) {
		t.Errorf("a feed is still lost: %v", tr)
	}
}

func TestDoctorNamesAFailedEngineAndItsLeg(t *testing.T) {
	sh := newShell(t)
	sh.publish("p", engine.Prefill, 1, "a")
	sh.publish("d", engine.Decode, 1, "b")
	cutOff := sh.publish("p2", engine.Prefill, 1, "c")
	_, err := sh.fleet.ReportFeed(t.Context(), uuid.NewString(), &engine.FeedReport{
		Kind: "smg", Router: "http://gateway", TTLSeconds: engine.MaxTTL, Models: []engine.RouterModel{{Model: "org/model", Prefill: 1, Decode: 1}},
		Engines: []engine.FeedEngine{{
			Name: "p2", BootID: cutOff.BootID, Status: engine.FeedFailed, Against: "d", Leg: engine.Decode, Reason: "no answer\x1b[2J",
		}},
	})
	testkit.Check(t, err)
	const why = `the decode leg of a real request with d failed: no answer\\x1b`
	sh.run(1, "doctor").prints("^WARNING probe_failed", "keeps p2 out of the router http://gateway: "+why, "`kvregistry probe p2 d -n default`")
	sh.run(0, "feeds").prints("failed: +p2: " + why)
}
