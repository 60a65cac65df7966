package engine

import "cmp"

// MaxChosen is how many engines one watch can name.
const MaxChosen = 4096

// The headers by which a lookup or a handshake adds its engines to a watch.
const (
	// HeaderWatch gives the ID of the watch's Choice.
	HeaderWatch = "Kvregistry-Watch"
	// HeaderWatched is "true" in the reply if that watch is on this replica, and now follows them.
	HeaderWatched = "Kvregistry-Watched"
)

// Choice says which engines a watch follows.
type Choice struct {
	// ID is a UUID that the caller picks, if it wants to add engines later.
	ID string `json:"id,omitzero" schema:"UUID"`
	// Engines are followed by name, whatever the watch's filter.
	Engines []string `json:"engines" schema:"Name" jsonschema:"maxItems=4096"`
	// Others fills the choice up with engines that fit the filter, until it has that many live
	// ones of Near's model, and as many of other models. One that goes down makes room for another.
	Others int `json:"others,omitzero" jsonschema:"minimum=0,maximum=4096"`
	// Near names the caller's own engine. Callers that give the same one get the same others.
	Near string `json:"near,omitzero" schema:"Name"`
}

// Normalize checks the choice, and makes its ID canonical.
func (c *Choice) Normalize() (err error) {
	if c.ID != "" {
		c.ID, err = ParseUUID("id", c.ID)
	}
	if c.Near != "" {
		err = cmp.Or(err, CheckName("near", c.Near))
	}
	if len(c.Engines) > MaxChosen {
		return Errorf(CodeInvalid, "engines has %d entries: name at most %d, or watch the whole namespace", len(c.Engines), MaxChosen)
	}
	for _, name := range c.Engines {
		err = cmp.Or(err, CheckName("an entry of engines", name))
	}
	return cmp.Or(err, checkRange("others", c.Others, 0, MaxChosen))
}
