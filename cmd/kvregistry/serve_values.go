package main

import (
	"errors"
	"fmt"
	"math"
	"strconv"
	"strings"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/kvregistry/kvregistry/internal/cli/operate"
)

// checked is a flag that refuses values which would switch a limit off.
type checked[T any] struct {
	value *T
	kind  string
	parse func(string) (T, error)
	show  func(T) string
}

func (c checked[T]) Type() string { return c.kind }

func (c checked[T]) String() string { return c.show(*c.value) }

func (c checked[T]) Set(text string) error {
	value, err := c.parse(strings.TrimSpace(text))
	if err == nil {
		*c.value = value
	}
	return err
}

func count(n *int) checked[int] {
	return checked[int]{n, "count", func(text string) (int, error) {
		n, err := strconv.ParseInt(text, 10, 25)
		if err != nil || n < 1 {
			return 0, errors.New("want a whole number from 1 to 16777215")
		}
		return int(n), nil
	}, strconv.Itoa}
}

func size[N int | int64](n *N) checked[N] {
	return checked[N]{n, "size", func(text string) (N, error) {
		n, err := humanize.ParseBytes(text)
		if err != nil || n < 1 || n > math.MaxInt/8 {
			return 0, errors.New("want a positive size, such as 1048576, 512KiB or 2GiB")
		}
		return N(n), nil
	}, func(n N) string {
		if n == 0 {
			return "" // The help then shows no default.
		}
		return strings.NewReplacer(".0 ", "", " ", "").Replace(humanize.IBytes(uint64(n)))
	}}
}

func period(d *time.Duration, least time.Duration) checked[time.Duration] {
	return checked[time.Duration]{d, "duration", func(text string) (time.Duration, error) {
		d, err := time.ParseDuration(text)
		if err != nil || d < least {
			return 0, fmt.Errorf("want a time of at least %v, with a unit, such as 15s or 2h", least)
		}
		return d, nil
	}, func(d time.Duration) string {
		if d == 0 {
			return "" // The help then shows no default.
		}
		return d.String()
	}}
}

func expiry(t *time.Time) checked[time.Time] {
	return checked[time.Time]{t, "time", func(text string) (time.Time, error) {
		return operate.ParseExpiry(text, time.Now())
	}, func(t time.Time) string {
		if t.IsZero() {
			return "" // The help then shows no default.
		}
		return t.Format(time.RFC3339)
	}}
}
