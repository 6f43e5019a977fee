package main

func Example() {
	main()
	// Output:
	// server: /search 403 rate_limited
	//   server: /search 503 restarting
	// found [apple pear plum] <nil>
	//   server: /orders 409 locked
	// one apple is on its way
	//   server: /orders 503 restarting
	// no pear: the API says restarting
	//   server: /orders 429 out_of_credit
	// no plum: the API says out_of_credit
}
