package main

import (
	"bytes"
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"
)

// tick is the unit of CPU time in /proc, on every Linux.
const tick = 10 * time.Millisecond

type pid int

// cpuSeconds is the user and system time that the processes have taken.
func cpuSeconds(processes ...pid) (total float64) {
	for _, p := range processes {
		stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", p))
		if err != nil {
			failf("a server has exited, or this is not Linux: %w", err)
		}
		// The command's name may have spaces. After it, user and system time are 12th and 13th.
		for _, field := range strings.Fields(string(stat[bytes.LastIndexByte(stat, ')')+1:]))[11:13] {
			total += float64(must(strconv.Atoi(field))) * tick.Seconds()
		}
	}
	return total
}

func (p pid) rss() float64 { return must(kibibytes(fmt.Sprintf("/proc/%d/status", p), "VmRSS")) }

func (p pid) peakRSS() float64 { return must(kibibytes(fmt.Sprintf("/proc/%d/status", p), "VmHWM")) }

// procField returns the first value of a key in a file of "key: value" lines, or "".
func procField(path, key string) string {
	text, _ := os.ReadFile(path)
	for line := range strings.Lines(string(text)) {
		k, value, _ := strings.Cut(line, ":")
		if strings.TrimSpace(k) == key {
			return strings.TrimSpace(value)
		}
	}
	return ""
}

// kibibytes returns such a value in bytes.
func kibibytes(path, key string) (float64, error) {
	n, err := strconv.ParseFloat(strings.TrimSuffix(procField(path, key), " kB"), 64)
	if err != nil {
		return 0, fmt.Errorf("%s has no %s: has the process exited?", path, key)
	}
	return n * 1024, nil
}

func loadAverage() string {
	text, _ := os.ReadFile("/proc/loadavg")
	average, _, _ := strings.Cut(string(text), " ")
	return average
}
