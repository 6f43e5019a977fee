package retryhttp

import (
	"bytes"
	"io"
	"net/http"
	"reflect"
	"strings"
)

// nopCloserTypes are the two types that io.NopCloser returns.
var nopCloserTypes = [...]reflect.Type{
	reflect.TypeOf(io.NopCloser(nil)),
	reflect.TypeOf(io.NopCloser(new(bytes.Reader))),
}

// unwrap undoes io.NopCloser, behind which http.NewRequest hides most readers.
func unwrap(body io.ReadCloser) any {
	if t := reflect.TypeOf(body); t == nopCloserTypes[0] || t == nopCloserTypes[1] {
		return reflect.ValueOf(body).Field(0).Interface()
	}
	return body
}

// inMemory reports whether body is one that net/http knows to be in memory, or is empty.
func inMemory(body io.ReadCloser) bool {
	switch unwrap(body).(type) {
	case *bytes.Reader, *bytes.Buffer, *strings.Reader:
		return true
	}
	return body == nil || body == http.NoBody
}

// withOwnPosition returns a second reader of an in-memory body's bytes, and any other body as
// it is. GetBody can then rewind the first while an earlier attempt is still being sent.
func withOwnPosition(body io.ReadCloser) io.ReadCloser {
	switch r := unwrap(body).(type) {
	case *bytes.Reader:
		second := *r
		return io.NopCloser(&second)
	case *strings.Reader:
		second := *r
		return io.NopCloser(&second)
	}
	return body
}
