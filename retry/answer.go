package retry

import (
	"errors"
	"net/http"
	"reflect"
	"slices"
	"strings"
)

// answered reports whether the dependency itself gave f's error: it has an HTTP status, a
// SQLSTATE, or a gRPC code other than those that an ended context gives.
func (f *failure) answered() bool {
	if f.status != 0 || f.sqlState != "" {
		return true
	}
	code := grpcCode(f.err)
	return code != "" && code != "Canceled" && code != "DeadlineExceeded"
}

// healthy reports whether f's error is the answer of a dependency that works, and blames the request.
func (f *failure) healthy() bool {
	switch {
	case f.status != 0:
		return f.status/100 == 4 && f.status != http.StatusRequestTimeout && f.status != http.StatusTooManyRequests
	case f.sqlState != "":
		// These classes blame the server: its connections, resources, operator, system and internals.
		return !slices.ContainsFunc([]string{"08", "53", "57", "58", "XX"}, func(class string) bool {
			return strings.HasPrefix(f.sqlState, class)
		})
	}
	return blamesRequest(grpcCode(f.err))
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
