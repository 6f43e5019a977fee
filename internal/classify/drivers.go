package classify

import (
	"reflect"
	"strings"
)

// ofDriver judges err, whose type has shape s. The verdict is the zero one unless err is from a
// database driver that is known here.
func ofDriver(err error, s *shape) verdict {
	if e, ok := err.(interface{ SQLState() string }); ok { // pgx, lib/pq
		if state := ask(e.SQLState); state != "" {
			return ofSQLState(state)
		}
	}
	if _, ok := err.(interface{ RedisError() }); ok { // go-redis
		return ofRedis(ask(err.Error))
	}
	switch t := reflect.TypeOf(err); s.name {
	case "github.com/go-sql-driver/mysql.MySQLError":
		number, state := findField(t, is[uint16], "Number"), findField(t, is[[5]byte], "SQLState")
		return ofMySQL(valueOf[uint16](number, err), valueOf[[5]byte](state, err))
	case "github.com/mattn/go-sqlite3.Error":
		code, extended := findField(t, isInt, "Code"), findField(t, isInt, "ExtendedCode")
		return ofSQLite(max(intOf(code, err), intOf(extended, err)))
	case "github.com/uptrace/bun/driver/pgdriver.Error":
		if e, ok := err.(interface{ Field(byte) string }); ok {
			if state := ask(func() string { return e.Field('C') }); state != "" {
				return ofSQLState(state)
			}
		}
	case "modernc.org/sqlite.Error":
		if e, ok := err.(interface{ Code() int }); ok {
			return ofSQLite(ask(e.Code))
		}
	}
	return verdict{}
}

// ofSQLState goes by PostgreSQL's table of error codes.
func ofSQLState(state string) verdict {
	switch state {
	case "40001", "40P01", "55P03": // a serialization failure, a deadlock, a lock that is not available
		return conflict
	case "25P03": // the session was idle in a transaction for too long
		return rolledBack
	case "53300", "57P01", "57P02", "57P03", "57P05": // too many connections; shutting down, crashed, starting up, idle too long
		return transientFault
	case "40003": // the server does not know whether the statement completed
		return serverFault
	case "57014": // canceled, which is how lib/pq reports an ended context
		return contextEnded
	}
	switch state[:min(2, len(state))] {
	case "08": // the connection failed
		return transientFault
	case "53", "57", "58", "XX": // the server's resources, operator, system and internals
		return serverFault
	}
	return badRequest
}

// ofMySQL goes by the error's number, and then by the class of its SQLSTATE.
func ofMySQL(number uint16, state [5]byte) verdict {
	switch number {
	case 1020, 1205, 1213: // a row has changed since it was read, a wait for a lock timed out, a deadlock
		return conflict
	case 1040, 1053, 1927: // too many connections, shutting down, the connection was killed
		return transientFault
	case 1180, 2006, 2013: // a commit failed midway; a proxy has lost its server, before or during a query
		return serverFault
	}
	switch string(state[:2]) {
	case "08", "70": // the connection failed, the statement was interrupted
		return serverFault
	case "21", "22", "23", "42": // a count of rows or columns, the data, a constraint, the statement
		return badRequest
	}
	return unlisted // most other numbers have the SQLSTATE HY000, which says nothing
}

// ofSQLite takes an extended result code, whose low byte is the primary one.
func ofSQLite(code int) verdict {
	const generic, busy, interrupted, constraint, lockedInSharedCache = 1, 5, 9, 19, 262
	switch primary := code & 0xff; {
	case primary == busy, code == lockedInSharedCache:
		return conflict
	case primary == generic, primary == constraint:
		return badRequest
	case primary == interrupted: // by an ended context
		return contextEnded
	}
	return serverFault
}

// ofRedis goes by the first word of a reply, which is its code.
func ofRedis(text string) verdict {
	switch code, _, _ := strings.Cut(text, " "); code {
	case "LOADING", "READONLY", "MASTERDOWN", "CLUSTERDOWN", "TRYAGAIN", "NOREPLICAS", "UNBLOCKED", "BUSY":
		return transientFault
	case "EXECABORT": // nothing ran; in a transaction, go-redis returns this in place of the codes above
		return transientFault
	case "OOM", "MISCONF":
		return serverFault
	}
	switch {
	case strings.HasPrefix(text, "ERR max number of clients"):
		return transientFault
	case text == "redis: transaction failed": // a key changed under WATCH
		return conflict
	}
	return badRequest
}
