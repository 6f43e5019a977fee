package classify

import (
	"errors"
	"net/http"
	"reflect"
	"slices"
	"strings"
)

// An Answer says whether the dependency itself gave an error, and whom it blames.
type Answer int

const (
	// NoAnswer means that the error has no HTTP status, no SQLSTATE, and no gRPC code other than
	// those that an ended context gives.
	NoAnswer Answer = iota
	// BlamesServer is the answer of a dependency that is in trouble.
	BlamesServer
	// BlamesRequest is the answer of a dependency that works.
	BlamesRequest
)

// answer returns the Answer in err, whose traits t holds.
func (t *traits) answer(err error) Answer {
	switch {
	case t.status != nil && t.status.HTTPStatusCode() != 0:
		if status := t.status.HTTPStatusCode(); status/100 == 4 && OfStatus(status) == Fatal {
			return BlamesRequest
		}
		return BlamesServer
	case t.sql != nil && t.sql.SQLState() != "":
		// These classes blame the server: its connections, resources, operator, system and internals.
		if slices.ContainsFunc([]string{"08", "53", "57", "58", "XX"}, func(class string) bool {
			return strings.HasPrefix(t.sql.SQLState(), class)
		}) {
			return BlamesServer
		}
		return BlamesRequest
	}
	switch code := grpcCode(err); {
	case code == "", code == "Canceled", code == "DeadlineExceeded":
		return NoAnswer
	case blamesRequest(code):
		return BlamesRequest
	}
	return BlamesServer
}

// OfStatus returns the class of an HTTP status.
func OfStatus(status int) Class {
	switch status {
	case http.StatusTooManyRequests:
		return Throttle
	case http.StatusRequestTimeout, http.StatusInternalServerError,
		http.StatusBadGateway, http.StatusServiceUnavailable, http.StatusGatewayTimeout,
		520, 521, 522, 523, 524, // Cloudflare had no answer from the origin
		529: // overloaded
		return Transient
	}
	return Fatal
}

func blamesRequest(grpcCode string) bool {
	switch grpcCode {
	case "InvalidArgument", "NotFound", "AlreadyExists", "PermissionDenied", "FailedPrecondition",
		"Aborted", "OutOfRange", "Unimplemented", "Unauthenticated":
		return true
	}
	return false
}

// grpcCode returns the name of the gRPC code in err's chain, or "". It goes by method names,
// since this module does not import gRPC.
func grpcCode(err error) string {
	for ; err != nil; err = errors.Unwrap(err) {
		status := callGetter(reflect.ValueOf(err).MethodByName("GRPCStatus"))
		if status.Kind() != reflect.Pointer || status.IsNil() {
			continue
		}
		if code := callGetter(status.MethodByName("Code")); code.IsValid() {
			if name, ok := code.Interface().(interface{ String() string }); ok {
				return name.String()
			}
		}
	}
	return ""
}

// callGetter calls a method that takes nothing and returns one value. For any other method, it
// returns the zero Value.
func callGetter(method reflect.Value) reflect.Value {
	if !method.IsValid() || method.Type().NumIn() != 0 || method.Type().NumOut() != 1 {
		return reflect.Value{}
	}
	return method.Call(nil)[0]
}

// classOfSQLState sorts the error codes of SQL, by PostgreSQL's table of them.
func classOfSQLState(state string) Class {
	switch state {
	case "40001", "40P01": // a serialization failure, a deadlock
		return Conflict
	case "53300", "57P01", "57P02", "57P03": // too many connections; shutting down, crashed, starting up
		return Transient
	}
	if strings.HasPrefix(state, "08") { // the connection failed
		return Transient
	}
	return Fatal
}
