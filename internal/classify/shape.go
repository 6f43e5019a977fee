package classify

import (
	"net/http"
	"reflect"
	"sync"
)

// A shape says where one type of error keeps what a retryer wants to know. It lets this module read
// the errors of packages that it does not import.
type shape struct {
	name string // with its package's path, for the types that have nothing else to be known by

	response, status, header field
	meta                     field // connect's headers, to be read only through its method Meta

	vendor vendor // nil for most types

	rpcCode func(error) string // nil unless the type has a gRPC code
}

var shapes sync.Map // from reflect.Type to *shape, since looking up names is slow

func shapeOf(err error) *shape {
	t := reflect.TypeOf(err)
	s, ok := shapes.Load(t)
	if !ok {
		s, _ = shapes.LoadOrStore(t, newShape(t))
	}
	return s.(*shape)
}

func newShape(t reflect.Type) *shape {
	named := indirect(t)
	s := &shape{
		name:    named.PkgPath() + "." + named.Name(),
		status:  findField(t, isInt, "StatusCode"),
		header:  findField(t, is[http.Header], "Header"),
		meta:    findField(t, is[http.Header], "meta"),
		rpcCode: rpcCodeOf(t),
	}
	s.vendor = vendorOf(t, s.name)
	if s.status == nil {
		s.status = findField(t, isInt, "HTTPStatusCode") // sashabaranov/go-openai
	}
	if s.status == nil {
		s.status = findField(t, isInt, "ErrStatus", "Code") // Kubernetes
	}
	if s.status == nil && (s.header != nil || s.name == genAIError) {
		s.status = findField(t, isInt, "Code") // googleapi; alone, a Code could be anything
	}
	if named.Kind() == reflect.Struct {
		for _, f := range reflect.VisibleFields(named) {
			if s.response == nil && f.IsExported() && is[*http.Response](f.Type) {
				s.response = f.Index
			}
		}
	}
	return s
}

// A field is the path to a field, through structs and pointers to them. It is nil if
// there is no such field.
type field []int

// findField follows names from t, to a field whose type fits.
func findField(t reflect.Type, fits func(reflect.Type) bool, names ...string) field {
	var path field
	for _, name := range names {
		if t = indirect(t); t.Kind() != reflect.Struct {
			return nil
		}
		f, ok := t.FieldByName(name)
		if !ok {
			return nil
		}
		path, t = append(path, f.Index...), f.Type
	}
	if !fits(t) {
		return nil
	}
	return path
}

// in returns f's value in err. That is the zero Value if f is nil, or a pointer on the way is.
func (f field) in(err error) reflect.Value {
	if f == nil {
		return reflect.Value{}
	}
	v := reflect.ValueOf(err)
	for _, i := range f {
		if v = reflect.Indirect(v); !v.IsValid() {
			break
		}
		v = v.Field(i)
	}
	return v
}

// valueOf returns f's value in err, or the zero T if it has none of that type.
func valueOf[T any](f field, err error) (value T) {
	if v := f.in(err); v.IsValid() {
		value, _ = reflect.TypeAssert[T](v)
	}
	return value
}

// intOf is valueOf for an integer of any size.
func intOf(f field, err error) int {
	if v := f.in(err); v.CanInt() {
		return int(v.Int())
	}
	return 0
}

func indirect(t reflect.Type) reflect.Type {
	if t.Kind() == reflect.Pointer {
		return t.Elem()
	}
	return t
}

func is[T any](t reflect.Type) bool { return t == reflect.TypeFor[T]() }
func isInt(t reflect.Type) bool     { return reflect.Zero(t).CanInt() }
func isString(t reflect.Type) bool  { return t.Kind() == reflect.String }

func isSliceOfStructs(t reflect.Type) bool {
	return t.Kind() == reflect.Slice && t.Elem().Kind() == reflect.Struct
}

// IsSDKGiveUp reports whether err itself is one of the AWS SDK's errors for giving up.
func IsSDKGiveUp(err error) bool { return err != nil && shapeOf(err).isSDKGiveUp() }

func (s *shape) isSDKGiveUp() bool {
	const aws = "github.com/aws/aws-sdk-go-v2/aws/"
	return s.name == aws+"retry.MaxAttemptsError" || s.name == aws+"ratelimit.QuotaExceededError"
}
