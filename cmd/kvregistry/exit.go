package main

import (
	"fmt"

	"github.com/spf13/cobra"
)

type exitError struct {
	code int
	err  error
}

// exitWith is an error that ends the process with code. A nil err prints nothing.
func exitWith(code int, err error) error { return &exitError{code, err} }

func (e *exitError) Error() string {
	if e.err == nil {
		return fmt.Sprintf("exit status %d", e.code)
	}
	return e.err.Error()
}

func (e *exitError) Unwrap() error { return e.err }

// misuse is an error in how a command was called. The pointer to the command's help stays
// out of its text, where a line break may be escaped.
type misuse struct {
	error
	command string
}

func (m misuse) Unwrap() error { return m.error }

// usageError ends the process with 2, and points at the command's help.
func usageError(cmd *cobra.Command, err error) error {
	return exitWith(2, misuse{err, cmd.CommandPath()})
}
