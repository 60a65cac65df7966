package checkpoint

import (
	"errors"
	"testing"
	"testing/synctest"
)

func TestAReadThatHangsIsLeftBehind(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		hung := make(chan string)
		defer close(hung)
		if got, err := within(fileTimeout, func() (string, error) { return <-hung, nil }); !errors.Is(err, errHung) {
			t.Errorf("got %q and %v", got, err)
		}
	})
}
