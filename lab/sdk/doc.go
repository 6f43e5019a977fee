// Package sdk tests retryquota against the real AWS SDK: its quota and retryer as the
// reference, and its DynamoDB, S3 and SQS clients on loopback servers.
package sdk
