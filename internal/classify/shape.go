package classify

import (
	"net/http"
	"reflect"
	"sync"
)

// A shape says where one type of error keeps what a retryer wants to know. It lets this module read
// the errors of packages that it does not import. Each part is nil if the type has no such thing.
type shape struct {
	name string // the type's, with its package's path

	response field // an *http.Response
	status   field // an HTTP status
	header   field // the headers of a response
	meta     field // connect's headers; see connectHeader

	vendorRule vendorRule
	rpcCode    func(error) string // returns the name of the error's gRPC code
}

// shapes is a cache from reflect.Type to *shape, since looking up fields and methods by name is slow.
var shapes sync.Map

func shapeOf(err error) *shape {
	t := reflect.TypeOf(err)
	s, ok := shapes.Load(t)
	if !ok {
		s, _ = shapes.LoadOrStore(t, newShape(t))
	}
	return s.(*shape)
}

func newShape(t reflect.Type) *shape {
	name := indirect(t).PkgPath() + "." + indirect(t).Name()
	header := findField(t, is[http.Header], "Header")
	return &shape{
		name:       name,
		response:   responseField(t),
		status:     statusField(t, header != nil || name == genAIError),
		header:     header,
		meta:       findField(t, is[http.Header], "meta"),
		vendorRule: vendorRuleFor(t, name),
		rpcCode:    rpcCodeOf(t),
	}
}

// responseField returns t's first exported field of type *http.Response, whatever its name.
func responseField(t reflect.Type) field {
	if t = indirect(t); t.Kind() != reflect.Struct {
		return nil
	}
	for _, f := range reflect.VisibleFields(t) {
		if f.IsExported() && is[*http.Response](f.Type) {
			return f.Index
		}
	}
	return nil
}

// statusField returns the field in which t keeps an HTTP status. A field that is only called Code
// could be anything, such as an exit code, so it counts only if isHTTP says that t is about HTTP.
func statusField(t reflect.Type, isHTTP bool) field {
	for _, path := range [][]string{
		{"StatusCode"},
		{"HTTPStatusCode"},    // sashabaranov/go-openai
		{"ErrStatus", "Code"}, // Kubernetes
	} {
		if f := findField(t, isInt, path...); f != nil {
			return f
		}
	}
	if isHTTP {
		return findField(t, isInt, "Code") // googleapi and genai
	}
	return nil
}
