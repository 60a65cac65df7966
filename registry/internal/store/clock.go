package store

import "time"

// Now is the clock of all stored times and generations. Timeouts and leases never use it.
func Now() time.Time { return time.Now().UTC().Truncate(time.Millisecond) }
