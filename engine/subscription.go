package engine

// MaxSubscribed is how many engines one subscription can name.
const MaxSubscribed = 4096

// The headers by which a lookup or a handshake adds its engines to a subscription. The clients post Names instead.
const (
	// HeaderWatch gives the subscription's ID.
	HeaderWatch = "Kvregistry-Watch"
	// HeaderWatched is "true" in the reply if the subscription is on this replica, and now has the engines.
	HeaderWatched = "Kvregistry-Watched"
)

// Subscription says which engines a watch follows.
type Subscription struct {
	// ID is a UUID that the caller picks, if it wants to add engines later.
	ID string `json:"id,omitzero" schema:"UUID"`
	// Engines are followed by name, whatever the watch's filter.
	Engines []string `json:"engines" schema:"Name" jsonschema:"maxItems=4096"`
	// MaxPeers adds engines that fit the filter, up to that many live engines of Self's
	// model, and as many of other models. A peer that goes down makes room for another.
	MaxPeers int `json:"others,omitzero" jsonschema:"minimum=0,maximum=4096"`
	// Self names the caller's own engine. Callers with the same Self get the same peers.
	Self string `json:"near,omitzero" schema:"Name"`
}

// Names lists engines: those to add to a subscription, or in the reply those of them that are new to it and get an event.
type Names struct {
	// Engines are the names.
	Engines []string `json:"engines" schema:"Name" jsonschema:"maxItems=4096"`
}

// Check refuses too many names, and any that is not valid.
func (n Names) Check() error {
	if len(n.Engines) > MaxSubscribed {
		return Errorf(CodeInvalid, "engines has %d entries: name at most %d, or watch the whole namespace", len(n.Engines), MaxSubscribed)
	}
	for _, name := range n.Engines {
		if err := CheckName("an entry of engines", name); err != nil {
			return err
		}
	}
	return nil
}

// Normalize checks the subscription, and makes its ID canonical.
func (s *Subscription) Normalize() error {
	if err := (Names{s.Engines}).Check(); err != nil {
		return err
	}
	if s.ID != "" {
		id, err := ParseUUID("id", s.ID)
		if err != nil {
			return err
		}
		s.ID = id
	}
	if s.Self != "" {
		if err := CheckName("near", s.Self); err != nil {
			return err
		}
	}
	return checkRange("others", s.MaxPeers, 0, MaxSubscribed)
}
