package engine

// The values of a Match's By, the best first.
const (
	ByName     = "name"
	ByBootID   = "boot_id"
	ByEngineID = "engine_id"
	ByAddress  = "address"
	ByHost     = "host"
	// ByEarlierBoot is an id, an address or a host of a boot that is over.
	ByEarlierBoot = "earlier_boot"
	// ByPartOfName is only a guess.
	ByPartOfName = "part_of_name"
)

// Match is an engine that some text out of a log line stands for.
type Match struct {
	Namespace string `json:"namespace" schema:"Name"`
	Name      string `json:"name" schema:"Name"`
	Role      Role   `json:"role,omitzero"`
	// By says what matched.
	By string `json:"by" jsonschema:"enum=name,enum=boot_id,enum=engine_id,enum=address,enum=host,enum=earlier_boot,enum=part_of_name"`
	// EarlierBoot is set when By is ByEarlierBoot.
	EarlierBoot *Boot `json:"earlier_boot,omitzero"`
}

// Matches has each namespace's best matches, by namespace and name.
type Matches struct {
	Matches []Match `json:"matches"`
	// Truncated says that there are more than the 256 that are listed.
	Truncated bool `json:"truncated,omitzero"`
}
