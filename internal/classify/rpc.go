package classify

import (
	"fmt"
	"net/http"
	"reflect"
	"strings"
)

// noteRPC notes the gRPC code of err, whose shape s says that it has one.
func (t *traits) noteRPC(err error, s *shape, above covered) {
	holder := reflect.ValueOf(err)
	if s.hasGRPCStatus {
		if holder = callGetter(holder.MethodByName("GRPCStatus")); holder.Kind() != reflect.Pointer || holder.IsNil() {
			return
		}
	}
	code := callGetter(holder.MethodByName("Code"))
	if !code.IsValid() {
		return
	}
	if name, ok := reflect.TypeAssert[fmt.Stringer](code); ok {
		t.rpc = ofRPCCode(name.String())
	}

	// connect keeps the response's headers. Meta writes to an error that has none, and another
	// goroutine may be reading that error.
	if e, ok := err.(interface{ Meta() http.Header }); ok && s.meta.in(err).IsValid() && !s.meta.in(err).IsNil() {
		t.noteHeaders(reply{header: e.Meta()}, t.rpc.class, 0, above)
	}
}

// ofRPCCode judges a gRPC code by its name, which is "NotFound" in grpc-go and "not_found" in connect.
func ofRPCCode(name string) verdict {
	switch strings.ToLower(strings.ReplaceAll(name, "_", "")) {
	case "unavailable":
		return passing
	case "canceled", "deadlineexceeded": // an ended context gives these
		return unanswered
	case "invalidargument", "notfound", "alreadyexists", "permissiondenied", "failedprecondition",
		"aborted", "outofrange", "unimplemented", "unauthenticated":
		return badRequest
	}
	return serverFault
}

// callGetter calls a method that takes nothing and returns one value. For any other method, it
// returns the zero Value.
func callGetter(method reflect.Value) reflect.Value {
	if !method.IsValid() || method.Type().NumIn() != 0 || method.Type().NumOut() != 1 {
		return reflect.Value{}
	}
	return method.Call(nil)[0]
}
