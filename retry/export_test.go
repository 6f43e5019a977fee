package retry

// GateIsArmed reports whether r's gate still has a waiter or a timer.
func GateIsArmed(r *Standard) bool {
	r.gate.mu.Lock()
	defer r.gate.mu.Unlock()
	return r.gate.timer != nil || r.gate.held.Len() > 0
}
