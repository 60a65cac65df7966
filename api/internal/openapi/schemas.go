package main

import (
	"cmp"
	"encoding/json"
	"maps"
	"reflect"
	"slices"
	"strings"

	"github.com/invopop/jsonschema"

	"github.com/kvregistry/kvregistry/api/internal/wire"
	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/plan"
)

// defs starts the library's references.
const defs = "#/$defs/"

// bodies are the requests and replies. Every type that they hold gets a schema too.
var bodies = []any{
	engine.Registration{}, engine.Registered{}, engine.Renewed{}, engine.DrainRequest{}, engine.CordonRequest{}, engine.Cordons{},
	engine.List{}, engine.Subscription{}, engine.Bookmark{}, engine.Lookup{}, engine.Ranks{}, engine.History{}, engine.Findings{},
	engine.FleetEvents{}, engine.Matches{}, engine.Export{}, engine.Imported{}, engine.Namespaces{}, engine.Status{},
	client.Handshake{}, plan.Transfer{}, wire.TransferRequest{}, wire.Plan{}, wire.Pools{}, wire.TargetGroup{}, wire.Problem{},
	engine.Names{}, engine.LookupRequests{}, engine.LookupResults{}, engine.Feeds{},
}

// What the types cannot say. Generated clients depend on the schemas' names.
var (
	renamed = map[string]string{"Subscription": "Choice", "HostPort": "Bootstrap", "PeerWorker": "Peer"}
	// An enum's values are the constants of its type.
	namedEnums  = []string{"Role", "Connector", "State", "Severity", "FleetEventKind", "Action", "FeedState", "FeedStatus"}
	inlineEnums = []string{"Code", "Work", "Order", "Outcome"}
	// closed schemas refuse unknown fields. The others allow them, so that generated clients survive an upgrade.
	closed = []string{
		"Registration", "Model", "KV", "Parallel", "Bootstrap", "Worker", "Rank", "DrainRequest", "CordonRequest", "Choice", "Export",
		"TransferRequest",
	}
	// optional fields are always written, but a request may leave them out.
	optional = map[string][]string{
		"Registration": {"role", "model"}, "Spec": {"role", "model"}, "Worker": {"rank"}, "Rank": {"dp", "pp", "tp", "pcp"},
		"Choice": {"engines"}, "Export": {"cordons", "engines"}, "RouterModel": {"prefill", "decode", "both"},
	}
)

func reflectSchemas() (jsonschema.Definitions, error) {
	schemas, structs := jsonschema.Definitions{}, map[string]reflect.Type{}
	r := &jsonschema.Reflector{AllowAdditionalProperties: true}
	src, err := readSource(r, "engine", "plan", "client", "internal/fleet", "api/internal/wire")
	if err != nil {
		return nil, err
	}
	r.Namer = func(t reflect.Type) string {
		name := cmp.Or(renamed[t.Name()], t.Name())
		if t.Kind() == reflect.Struct {
			structs[name] = t
		}
		return name
	}
	r.Mapper = func(t reflect.Type) *jsonschema.Schema {
		switch {
		case slices.Contains(inlineEnums, t.Name()):
			return &jsonschema.Schema{Type: "string", Enum: src.enums[t.Name()]}
		case slices.Contains(namedEnums, t.Name()):
			description := r.CommentMap[t.PkgPath()+"."+t.Name()]
			schemas[t.Name()] = &jsonschema.Schema{Type: "string", Enum: src.enums[t.Name()], Description: src.prose(description, nil)}
			return &jsonschema.Schema{Ref: defs + t.Name()}
		case t == reflect.TypeFor[engine.Address]():
			return &jsonschema.Schema{Ref: defs + "Address"}
		case t == reflect.TypeFor[json.RawMessage]():
			return &jsonschema.Schema{Type: "object"}
		case t.Kind() == reflect.Int64:
			return &jsonschema.Schema{Type: "integer", Format: "int64"}
		}
		return nil
	}
	reflected := jsonschema.Definitions{}
	for _, body := range bodies {
		maps.Copy(reflected, r.Reflect(body).Definitions)
	}
	for name, schema := range reflected {
		describeFields(schema, structs[name], src)
		schema.Description = strings.Replace(schema.Description, structs[name].Name(), name, 1)
		schema.Required = slices.DeleteFunc(schema.Required, func(field string) bool { return slices.Contains(optional[name], field) })
		if slices.Contains(closed, name) {
			schema.AdditionalProperties = jsonschema.FalseSchema
		}
		schemas[name] = schema
	}
	// The server fills in these defaults, and a provisional spec has no role yet.
	schemas["Summary"].Required = append(schemas["Summary"].Required, "connector", "parallel")
	schemas["Connector"].Default = engine.Generic
	schemas["Role"].Enum = append(schemas["Role"].Enum, "")
	return schemas, nil
}

// describeFields words the descriptions for JSON, and follows the tag `schema:"Name"`,
// by which a field or a slice's items refer to a schema of openapi.yaml.
func describeFields(schema *jsonschema.Schema, t reflect.Type, src *source) {
	fields, names := taggedFields(t), map[string]string{}
	for _, f := range fields {
		names[f.Name], _, _ = strings.Cut(f.Tag.Get("json"), ",")
	}
	schema.Description = src.prose(schema.Description, nil)
	for _, f := range fields {
		property := schema.Properties.Value(names[f.Name])
		switch target := f.Tag.Get("schema"); {
		case target != "" && f.Type.Kind() == reflect.Slice:
			property.Items = &jsonschema.Schema{Ref: defs + target}
		case target != "":
			*property = jsonschema.Schema{Ref: defs + target, Description: property.Description}
		}
		property.Description = src.prose(property.Description, names)
	}
}

// taggedFields differs from reflect.VisibleFields in that an embedded struct does not hide a field of its own name.
func taggedFields(t reflect.Type) (fields []reflect.StructField) {
	for f := range t.Fields() {
		if f.Anonymous {
			fields = append(fields, taggedFields(f.Type)...)
		} else if f.Tag.Get("json") != "-" && f.IsExported() {
			fields = append(fields, f)
		}
	}
	return fields
}
