package retry

import "time"

const (
	// The dependency is down once convincingRun attempts in a row have failed, and
	// downAfter has passed since the first of them. downAfter keeps a burst of quick
	// failures from counting before the slower successes have come back.
	convincingRun = 6
	downAfter     = 50 * time.Millisecond

	// A run of failures may be only the retries of a few calls that can never work, such as
	// those for one dead shard. Holding them would soon tie up every worker of a pool, and leave
	// none to show that other calls work. So if a new call succeeds before fewCalls have
	// failed, that was a false alarm. For the next waryTime, the dependency counts as down only once
	// fewCalls first attempts in a row have failed.
	fewCalls = 16
	waryTime = 5 * time.Second

	// A run of failures is forgotten after streakMemory without another.
	streakMemory = 5 * time.Second

	// retryMemory is how long one retry's outcome is taken to predict the next one's.
	retryMemory = time.Second
)

// A history is what the latest attempts of all calls say about the dependency. It has no
// lock, and is handed the time.
type history struct {
	failedCalls uint64 // all first attempts that have failed
	failedAt    time.Time

	letGo   uint64 // all held retries that have been sent
	letGoAt time.Time

	retryFailedAt time.Time
	retryWorkedAt time.Time // zero if a retry has failed since

	// The failures since the last success, and how many of them were first attempts.
	streak, streakOfFirsts uint64
	streakBegan            time.Time

	firstSuccesses uint64 // since the last failure
	firstWorkedAt  time.Time
	falseAlarmAt   time.Time
}

func (h *history) addFailure(isRetry bool, now time.Time) {
	if !h.inStreak(now) {
		h.streak, h.streakOfFirsts, h.streakBegan = 0, 0, now
	}
	h.streak++
	h.failedAt, h.firstSuccesses = now, 0
	if isRetry {
		h.retryFailedAt, h.retryWorkedAt = now, time.Time{}
	} else {
		h.failedCalls++
		h.streakOfFirsts++
	}
}

// addSuccess ends the streak, and reports whether the streak was a false alarm; see [fewCalls].
func (h *history) addSuccess(isRetry bool, now time.Time) (falseAlarm bool) {
	falseAlarm = !isRetry && h.streakOfFirsts < fewCalls && h.down(now)
	if falseAlarm {
		h.falseAlarmAt = now
	}
	if isRetry {
		h.retryWorkedAt = now
	} else {
		h.firstSuccesses++
		h.firstWorkedAt = now
	}
	h.streak, h.streakOfFirsts = 0, 0
	return falseAlarm
}

func (h *history) inStreak(now time.Time) bool {
	return h.streak > 0 && now.Sub(h.failedAt) < streakMemory
}

// streakAge returns for how long attempts have been failing, or 0 if they are not.
func (h *history) streakAge(now time.Time) time.Duration {
	if !h.inStreak(now) {
		return 0
	}
	return now.Sub(h.streakBegan)
}

// silence returns the time since the latest failure, or 0 if an attempt has succeeded since.
func (h *history) silence(now time.Time) time.Duration {
	if h.streak == 0 {
		return 0
	}
	return now.Sub(h.failedAt)
}

func (h *history) down(now time.Time) bool {
	wary := h.streakOfFirsts < fewCalls && now.Sub(h.falseAlarmAt) < waryTime
	return h.streak >= convincingRun && h.streakAge(now) >= downAfter && !wary && !h.retriesWork(now)
}

// retriesWork reports whether the latest retry succeeded, within retryMemory. First attempts
// that fail then say nothing of how a retry would do.
func (h *history) retriesWork(now time.Time) bool {
	return now.Sub(h.retryWorkedAt) < retryMemory
}

// retriesFail reports whether any retry has failed lately.
func (h *history) retriesFail(now time.Time) bool {
	return now.Sub(h.retryFailedAt) < retryMemory
}

// catchingUp reports whether held retries are being sent, and all of them succeed.
func (h *history) catchingUp(now time.Time) bool {
	return now.Sub(h.letGoAt) < retryMemory && h.retriesWork(now) && !h.retriesFail(now)
}

// downIn returns how soon the dependency will count as down unless an attempt succeeds.
// The result is 0 or less if the dependency is down already, or if too few calls have failed to
// expect that.
func (h *history) downIn(now time.Time) time.Duration {
	if h.streakOfFirsts < fewCalls || h.retriesWork(now) {
		return 0
	}
	return downAfter - now.Sub(h.streakBegan)
}

// hasLiveTraffic reports whether new calls are coming, and all succeed.
func (h *history) hasLiveTraffic(now time.Time) bool {
	return h.firstSuccesses >= convincingRun && now.Sub(h.firstWorkedAt) < maxProbeInterval
}
