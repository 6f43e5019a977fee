package classify

// An Answer says whether the dependency itself gave an error, and whom it blames.
type Answer int

const (
	// NoAnswer means that the error has no HTTP status, and no code of gRPC's or a database's
	// other than those that an ended context gives.
	NoAnswer Answer = iota
	// BlamesServer is the answer of a dependency that is in trouble.
	BlamesServer
	// BlamesRequest is the answer of a dependency that works.
	BlamesRequest
)

// A verdict is what a code of gRPC's or a database's means. The zero value is for no code.
type verdict struct {
	known  bool
	class  Class
	answer Answer

	rolledBack bool // the code shows that the transaction was not committed
	unlisted   bool // the code is not in our tables, so the rest is a guess
}

var (
	passing     = verdict{known: true, class: Transient, answer: BlamesServer} // a fault that may pass
	conflict    = verdict{known: true, class: Conflict, answer: BlamesRequest}
	serverFault = verdict{known: true, class: Fatal, answer: BlamesServer} // one that a retry will not mend
	badRequest  = verdict{known: true, class: Fatal, answer: BlamesRequest}
	unanswered  = verdict{known: true, class: Fatal, answer: NoAnswer} // the caller's context ended
	rolledBack  = verdict{known: true, class: Transient, answer: BlamesServer, rolledBack: true}
	unlisted    = verdict{known: true, class: Fatal, answer: BlamesServer, unlisted: true}
)

func (t *traits) answer() Answer {
	switch {
	case t.status/100 == 4 && OfStatus(t.status) == Fatal:
		return BlamesRequest
	case t.status != 0:
		return BlamesServer
	case t.database.known:
		return t.database.answer
	}
	return t.rpc.answer
}
