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

// A verdict is what a code of gRPC's or a database's means. The zero value is for an error without a code.
type verdict struct {
	known  bool // there is a code
	class  Class
	answer Answer

	rolledBack bool // the code shows that the transaction was not committed
	unlisted   bool // the code is not in our tables, so the class and the answer are a guess
}

// The verdicts that the tables of codes give.
var (
	// The server has a fault that may pass.
	transientFault = verdict{known: true, class: Transient, answer: BlamesServer}
	// The server has a fault that a retry will not mend.
	serverFault = verdict{known: true, class: Fatal, answer: BlamesServer}
	// Another caller got there first.
	conflict = verdict{known: true, class: Conflict, answer: BlamesRequest}
	// The request is wrong.
	badRequest = verdict{known: true, class: Fatal, answer: BlamesRequest}
	// The code is how the client reports that the caller's context ended.
	contextEnded = verdict{known: true, class: Fatal, answer: NoAnswer}
	// The server has ended the transaction, and a new one may work.
	rolledBack = verdict{known: true, class: Transient, answer: BlamesServer, rolledBack: true}
	// We do not know what the code means.
	unlisted = verdict{known: true, class: Fatal, answer: BlamesServer, unlisted: true}
)
