package classify

import "net/http"

// classWith is class, except that the user's Classify, if there is one, replaces the built-in rules.
func (t *traits) classWith(custom func(error) Class, err error) Class {
	if custom == nil || err == nil {
		return t.class(err)
	}
	if t.classIsFixed() {
		return t.fixedClass()
	}
	if class := custom(err); class.Retryable() {
		return class
	}
	return Fatal // also for a number that is no class
}

// class gives the class of err, whose traits t holds. The first rule that applies decides.
func (t *traits) class(err error) Class {
	switch {
	case t.classIsFixed():
		return t.fixedClass()
	case err == nil, t.gaveUp, t.hasCycle(), t.saysCanceled():
		return Fatal
	case t.retryable == saysNo:
		return Fatal
	case t.retryable == saysYes && t.serviceClass() == Throttle:
		return Throttle
	case t.retryable == saysYes:
		// Never a Conflict, which would let a request that is not idempotent be sent again. retrygrpc
		// says yes to an Aborted that names a wait, though the handler may have done part of its work.
		return Transient
	case t.database.known:
		return t.database.class
	case t.network.permanent:
		return Fatal
	}
	if class := t.serviceClass(); class != Fatal {
		return class
	}
	// The error's text is read last, because building it is slow.
	if t.faultByType() || t.faultByText(err) {
		return Transient
	}
	return Fatal
}

// classIsFixed reports whether a mark or an inner loop's stop overrules all else in the error.
func (t *traits) classIsFixed() bool { return t.mark != nil || t.stop != nil }

// fixedClass returns the class of an error for which classIsFixed is true.
func (t *traits) fixedClass() Class {
	if t.stop == nil && t.mark.class.Retryable() {
		return t.mark.class
	}
	return Fatal
}

// afterProgress returns what class becomes if the error also reports Progress.
func (t *traits) afterProgress(class Class) Class {
	if t.progress && !t.classIsFixed() {
		return max(class, Transient)
	}
	return class
}

// serviceClass is the class that the service's own answer calls for: its HTTP status, or else its
// gRPC code, and any error code of AWS's.
func (t *traits) serviceClass() Class {
	class := t.statusClass
	switch {
	case t.status == 0:
		class = t.rpc.class
	case t.api != nil && !sdkRetriesStatus(t.status, t.api):
		class = Fatal
	}
	if t.code != nil {
		class = max(class, ofAWSCode(ask(t.code.ErrorCode)))
	}
	return class
}

// answer says whether the dependency itself gave the error, and whom it blames.
func (t *traits) answer() Answer {
	switch {
	case t.has4xx() && OfStatus(t.status) == Fatal:
		return BlamesRequest
	case t.status != 0:
		return BlamesServer
	case t.database.known:
		return t.database.answer
	}
	return t.rpc.answer
}

func (t *traits) has4xx() bool {
	return http.StatusBadRequest <= t.status && t.status < http.StatusInternalServerError
}
