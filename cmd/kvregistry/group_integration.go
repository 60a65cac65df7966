package main

import "github.com/spf13/cobra"

func integrationCommands() []*cobra.Command { return nil }
