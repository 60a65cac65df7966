package weights_test

import (
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/kvregistry/kvregistry/internal/testkit"
)

func BenchmarkDeepSeekV3(b *testing.B) {
	c := deepSeekV3(b)
	for _, cache := range []string{"warm", "cold"} {
		b.Run(cache, func(b *testing.B) {
			for b.Loop() {
				if cache == "cold" {
					b.StopTimer()
					evict(b, c.Folder)
					b.StartTimer()
				}
				d, err := c.Read()
				testkit.Check(b, err)
				b.ReportMetric(float64(d.BytesRead), "bytes-read")
			}
		})
	}
}

// evict drops a folder's files from the page cache.
func evict(b *testing.B, folder string) {
	entries, err := os.ReadDir(folder)
	testkit.Check(b, err)
	for _, entry := range entries {
		f, err := os.Open(filepath.Join(folder, entry.Name()))
		testkit.Check(b, err)
		testkit.Check(b, f.Sync())
		testkit.Check(b, unix.Fadvise(int(f.Fd()), 0, 0, unix.FADV_DONTNEED))
		testkit.Check(b, f.Close())
	}
}
