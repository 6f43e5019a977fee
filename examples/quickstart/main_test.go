package main

func Example() {
	main()
	// Output: ok <nil> 3
}
