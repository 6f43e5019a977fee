package retry

import (
	"reflect"
	"time"
)

// leaveDelay makes the next RetryDelay for opErr return delay, unless forget is called first.
// RetryDelay gets no context, so only the error can lead it to what an attached call has decided.
func (d *dependency) leaveDelay(opErr error, delay time.Duration) (forget func()) {
	key := delayKey(opErr)
	d.sdkDelays.Store(key, &delay)
	return func() { d.sdkDelays.CompareAndDelete(key, &delay) }
}

// takeDelay returns the delay that has been left for opErr, if any.
func (d *dependency) takeDelay(opErr error) (time.Duration, bool) {
	if delay, ok := d.sdkDelays.LoadAndDelete(delayKey(opErr)); ok {
		return *delay.(*time.Duration), true
	}
	return 0, false
}

// delayKey returns err if it is a pointer, as the SDK makes one for each attempt. Other errors may not
// do as keys, so their type stands in. Calls with one key at one instant may swap their delays, or
// draw new ones.
func delayKey(err error) any {
	if t := reflect.TypeOf(err); t != nil && t.Kind() != reflect.Pointer {
		return t
	}
	return err
}
