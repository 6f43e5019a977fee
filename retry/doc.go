// Package retry retries failed calls for as long as a shared quota can pay.
//
// Make one [Standard] for each dependency, and pass it to [Do] or [Run]:
//
//	r := retry.NewStandard()
//	user, err := retry.Do(ctx, r, fetchUser)
//
// Successes earn tokens. A retry costs tokens, and gets them back unless it fails, so retries
// stop when they stop helping. While the dependency seems to be down, retries are held
// for up to 2 s, which rides out a restart. With the option Adaptive, calls also slow down
// to what the dependency can take. [StandardOptions] has the settings, and [Standard.Status] tells
// what a retryer knows.
//
// [Classify] decides which errors are worth a retry, and one that it does not know is
// not. [Mark], [After] and [Progress] let the failing code decide for itself. A [Fatal] error comes
// back unchanged. Every other stop is an [*Error].
//
// For a loop of your own, see [Call]. For the AWS SDK and smithy-go, see [Standard.Attach].
// Packages retryhttp, retrygrpc and retrysql do the same for their clients.
package retry
