package classify

import (
	"fmt"
	"net/http"
	"reflect"
)

// rpcCodeOf returns the func that gives the name of the gRPC code in an error of type t, or nil if
// t has no such code. grpc-go has it in GRPCStatus().Code(), and connect and etcd in Code().
//
// A method's name must be a constant here, or the linker keeps every method of the program.
func rpcCodeOf(t reflect.Type) func(error) string {
	status, hasStatus := t.MethodByName("GRPCStatus")
	if hasStatus = hasStatus && isGetter(status) && status.Type.Out(0).Kind() == reflect.Pointer; hasStatus {
		t = status.Type.Out(0)
	}
	code, ok := t.MethodByName("Code")
	if !ok || !isGetter(code) || !code.Type.Out(0).Implements(reflect.TypeFor[fmt.Stringer]()) ||
		!hasStatus && (code.Type.Out(0).Name() != "Code" || code.Type.Out(0).Kind() != reflect.Uint32) {
		return nil
	}
	return func(err error) string {
		holder := reflect.ValueOf(err)
		if hasStatus {
			holder = get(status, holder)
			if !holder.IsValid() || holder.IsNil() {
				return ""
			}
		}
		if result := get(code, holder); result.IsValid() {
			if name, ok := reflect.TypeAssert[fmt.Stringer](result); ok {
				return ask(name.String)
			}
		}
		return ""
	}
}

// get calls a getter on receiver. It returns the zero Value if the getter panics.
func get(getter reflect.Method, receiver reflect.Value) reflect.Value {
	return ask(func() reflect.Value { return getter.Func.Call([]reflect.Value{receiver})[0] })
}

// isGetter reports whether m takes only its receiver, and returns one value.
func isGetter(m reflect.Method) bool { return m.Type.NumIn() == 1 && m.Type.NumOut() == 1 }

// noteRPC notes the gRPC code of err, whose shape s says that it has one.
func (t *traits) noteRPC(err error, s *shape, above covered) {
	t.rpc = ofRPCCode(s.rpcCode(err))

	// connect keeps the response's headers, unless that is a proxy's page.
	if e, ok := err.(interface{ Meta() http.Header }); ok && s.meta.in(err).IsValid() {
		var r reply
		if !s.meta.in(err).IsNil() { // or Meta would write to an error that another goroutine may be reading
			r.header = ask(e.Meta)
		}
		t.noteHeaders(r, t.rpc.class, above)
	}
}

// ofRPCCode judges a gRPC code by its name in grpc-go or in connect.
func ofRPCCode(name string) verdict {
	switch name {
	case "":
		return verdict{}
	case "Unavailable", "unavailable":
		return passing
	case "Aborted", "aborted":
		return conflict
	case "Canceled", "canceled", "DeadlineExceeded", "deadline_exceeded": // an ended context gives these
		return unanswered
	case "InvalidArgument", "NotFound", "AlreadyExists", "PermissionDenied", "FailedPrecondition",
		"OutOfRange", "Unimplemented", "Unauthenticated",
		"invalid_argument", "not_found", "already_exists", "permission_denied", "failed_precondition",
		"out_of_range", "unimplemented", "unauthenticated":
		return badRequest
	}
	return serverFault
}
