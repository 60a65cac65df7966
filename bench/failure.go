package main

import "fmt"

// failure ends a measure, as t.Fatal ends a test. Only the measure's own
// goroutine may raise one: code that runs in others returns its errors.
type failure struct{ err error }

func check(err error) {
	if err != nil {
		panic(failure{err})
	}
}

func must[T any](v T, err error) T {
	check(err)
	return v
}

func failf(format string, args ...any) { check(fmt.Errorf(format, args...)) }

// attempt returns the failure that ended work, if one did.
func attempt(work func()) (err error) {
	defer func() {
		switch raised := recover().(type) {
		case nil:
		case failure:
			err = raised.err
		default:
			panic(raised)
		}
	}()
	work()
	return nil
}
