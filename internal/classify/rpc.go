package classify

import (
	"fmt"
	"net/http"
	"reflect"
)

// noteRPC notes the gRPC code of err, whose shape s says that it has one.
func (t *traits) noteRPC(err error, s *shape, above wrappers) {
	t.rpc = ofRPCCode(s.rpcCode(err))
	if header, isConnect := connectHeader(err, s); isConnect {
		t.noteHeaders(response{header: header, class: t.rpc.class}, above)
	}
}

// connectHeader returns the response's headers, if err is from connect. They are nil if connect did
// not keep them, as for a proxy's page.
//
// Without them, a connect server's Retry-After would be ignored. The only way to them is the method
// Meta, which stores a new map in an error that has none. That would be a data race for an error that
// goroutines share, so the unexported field is tested for nil first.
func connectHeader(err error, s *shape) (header http.Header, isConnect bool) {
	e, hasMeta := err.(interface{ Meta() http.Header })
	meta := s.meta.in(err)
	if !hasMeta || !meta.IsValid() {
		return nil, false
	}
	if meta.IsNil() {
		return nil, true
	}
	return ask(e.Meta), true
}

// ofRPCCode judges a gRPC code by its name in grpc-go or in connect.
func ofRPCCode(name string) verdict {
	switch name {
	case "":
		return verdict{}
	case "Unavailable", "unavailable":
		return transientFault
	case "Aborted", "aborted":
		return conflict
	case "Canceled", "canceled", "DeadlineExceeded", "deadline_exceeded":
		return contextEnded
	case "InvalidArgument", "NotFound", "AlreadyExists", "PermissionDenied", "FailedPrecondition",
		"OutOfRange", "Unimplemented", "Unauthenticated",
		"invalid_argument", "not_found", "already_exists", "permission_denied", "failed_precondition",
		"out_of_range", "unimplemented", "unauthenticated":
		return badRequest
	}
	return serverFault
}

// rpcCodeOf returns a func that gives the name of the gRPC code in an error of type t, or nil if
// t has no such code. grpc-go has it in GRPCStatus().Code(), and connect and etcd in Code().
//
// The argument of MethodByName must be a constant, or the linker keeps every method of the program.
func rpcCodeOf(t reflect.Type) func(error) string {
	if status, ok := t.MethodByName("GRPCStatus"); ok && returnsPointer(status) {
		code, ok := codeMethod(status.Type.Out(0))
		if !ok {
			return nil
		}
		return func(err error) string {
			st := get(status, reflect.ValueOf(err))
			if !st.IsValid() || st.IsNil() {
				return ""
			}
			return codeName(code, st)
		}
	}

	code, ok := codeMethod(t)
	if !ok {
		return nil
	}
	// Many errors have a method Code. Only one whose result is like gRPC's codes.Code counts.
	if result := code.Type.Out(0); result.Name() != "Code" || result.Kind() != reflect.Uint32 {
		return nil
	}
	return func(err error) string { return codeName(code, reflect.ValueOf(err)) }
}

// codeMethod returns t's method Code, if that is a getter of a fmt.Stringer.
func codeMethod(t reflect.Type) (reflect.Method, bool) {
	code, ok := t.MethodByName("Code")
	if !ok || !isGetter(code) {
		return code, false
	}
	return code, code.Type.Out(0).Implements(reflect.TypeFor[fmt.Stringer]())
}

// codeName returns receiver.Code().String(), or "" if there is none.
func codeName(code reflect.Method, receiver reflect.Value) string {
	result := get(code, receiver)
	if !result.IsValid() {
		return ""
	}
	stringer, ok := reflect.TypeAssert[fmt.Stringer](result)
	if !ok {
		return ""
	}
	return ask(stringer.String)
}

// isGetter reports whether m takes only its receiver, and returns one value.
func isGetter(m reflect.Method) bool { return m.Type.NumIn() == 1 && m.Type.NumOut() == 1 }

func returnsPointer(m reflect.Method) bool {
	return isGetter(m) && m.Type.Out(0).Kind() == reflect.Pointer
}

// get calls a getter on receiver. It returns the zero Value if the getter panics.
func get(getter reflect.Method, receiver reflect.Value) reflect.Value {
	return ask(func() reflect.Value { return getter.Func.Call([]reflect.Value{receiver})[0] })
}
