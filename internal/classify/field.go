package classify

import "reflect"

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

// These say which types a field may have, for findField.

func is[T any](t reflect.Type) bool { return t == reflect.TypeFor[T]() }
func isInt(t reflect.Type) bool     { return reflect.Zero(t).CanInt() }
func isString(t reflect.Type) bool  { return t.Kind() == reflect.String }

func isSliceOfStructs(t reflect.Type) bool {
	return t.Kind() == reflect.Slice && t.Elem().Kind() == reflect.Struct
}
