package plan

import "strings"

// CheckedReleases gives the newest checked release of each project, by its package's name.
func CheckedReleases() map[string]string {
	releases := map[string]string{}
	for _, u := range upstreams {
		releases[strings.ToLower(u.Name)] = u.Checked.String()
	}
	return releases
}

// Table is one that Python's rules read too.
type Table struct {
	Name string
	Rows []any
}

func Tables() []Table {
	tables := []Table{{Name: "FIELDS"}, {Name: "UPSTREAMS"}, {Name: "CHANGES"}}
	for _, f := range fields {
		tables[0].Rows = append(tables[0].Rows, struct {
			Field
			Form     form `json:"form"`
			Corrupts bool `json:"corrupts,omitzero"`
		}{f, f.form, f.corrupts})
	}
	for _, u := range upstreams {
		tables[1].Rows = append(tables[1].Rows, u)
	}
	for _, c := range changes {
		tables[2].Rows = append(tables[2].Rows, c)
	}
	return tables
}
