// Package pace keeps the attempts at a dependency to what it can take. It implements the options
// Adaptive and MaxInFlight of package retry.
//
// A dependency shows in two ways that it gets too much. Either it rejects requests with throttles, or
// it queues them until they time out. Each has a cure of its own, which is off until it is needed:
//
//	Sign       Cure                            Found by   Enforced by  A call waits for
//	throttles  a rate of attempts              rateRule   Pacer        a turn
//	timeouts   a limit on attempts in flight   limitRule  Limiter      a slot
//
// The two rules only calculate. They have no lock and no timer, and are handed the time. A [Pacer] and a
// [Limiter] each wrap one rule with a mutex and a line of waiting calls. An attempt first waits
// for its turn, and then for its slot.
//
// # The rate
//
//	       a throttle            throttles in a row
//	off --------------> pacing --------------------> probing
//	    <--------------        <--------------------
//	    10 s without a           an attempt is
//	    throttle or a wait       accepted
//
//	off      Attempts go at once.
//	pacing   Turns are spread evenly. A throttle lowers the rate, and an accepted attempt raises it a
//	         little, so the rate settles just above the dependency's limit.
//	probing  Nothing is accepted, as when a fixed window is used up. Turns come ever further apart, up to
//	         a second. Each attempt is a probe: it finds out whether the dependency accepts again.
//
// # The limit
//
//	       six timeouts               most attempts time
//	       in a row                   out for 2 min
//	off -------------------> on ------------------------> given up
//	 ^  <-------------------                                 |
//	 |  10 s without a timeout or a wait                     |
//	 +-------------------------------------------------------+
//	           2 min in which most attempts are answered
//
//	off       Only MaxInFlight applies, if it is set.
//	on        The limit starts at 4. It rises while answers are prompt, and falls when they show a queue.
//	given up  As off, but timeouts do not turn the limit on. No limit helps long polls, for example.
//
// # Slots
//
// A [Slot] counts against two limits, for different lengths of time. MaxInFlight is a semaphore around
// the whole call, so the call keeps its slot while it waits to retry. Otherwise each failure would let the
// next call run into the same fault. The adaptive limit is there to drain the dependency's queue, so it
// counts a slot only while the attempt is in flight.
//
// # Deadlines
//
// Under Adaptive, a call whose wait has left no time for an answer fails unsent, and its turn or
// slot goes to the next call. See [latency.tooLate].
package pace
