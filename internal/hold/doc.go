// Package hold keeps retries back while a dependency is down, and lets them go when it is back.
//
// Three attempts with a short backoff are spent in a fraction of a second, and a restart takes
// longer. So a retry that would only fail again waits at a [Gate], which hears how every attempt at
// the dependency ends. That wait is a hold. It only delays: a retry whose hold runs out is still
// sent, if the quota pays for it. First attempts are never held.
//
// # States
//
//	          a failure, and then           a run of failures that          the run is as
//	          another of an attempt         is too long for chance,         old as MaxHold
//	          that was sent after it        from two calls or more
//	healthy ------------------------> suspect ----------------------> down --------------> outage
//	   ^                                 |                              |                    |
//	   +---------------------------------+------------------------------+--------------------+
//	                     an attempt that was sent after the failures succeeds
//
//	healthy  Nothing is held.
//	suspect  Only last attempts are held. One call is enough to get here.
//	down     All retries are held.
//	outage   No more retries are held. Waiting has not helped, so the quota alone limits them.
//
// Where calls often fail, there is no suspicion, and it takes a longer run to be down. A success of an
// attempt that was already under way ends the run too, unless it looks like the end of a shutdown.
//
// The state is not stored. [Gate.State] derives it from the evidence, because each caller may have
// a MaxHold of its own. A busy client can go from healthy to down at once.
//
// # The two lines
//
// A retry whose call has attempts to spare waits in order of arrival for a turn, which is permission
// to go. While the dependency is down, a timer gives one turn now and then. That retry is a probe:
// it finds out whether the dependency is back. After that, successes give the turns, so the backlog
// returns no faster than the server works it off.
//
// A call's last attempt is too precious to be a probe, and waits in a second line. That whole line
// goes when an attempt succeeds. If there is only one call, nothing else can succeed, so its last
// attempt goes when the hold runs out. By then, a restart that is shorter than MaxHold is over.
package hold
