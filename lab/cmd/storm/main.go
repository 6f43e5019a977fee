// Storm runs the storm simulator, prints Markdown tables, and can draw plots.
//
//	go run ./lab/cmd/storm -plots docs/storms               # the standard tables and plots
//	go run ./lab/cmd/storm -maxhold 5s restart outage       # some scenarios, with other options
//	go run ./lab/cmd/storm -fault errors -rate 80 -for 2s   # your own traffic and fault
package main

import (
	"errors"
	"flag"
	"io"
	"log"
	"os"
	"testing"
)

func main() {
	log.SetFlags(0)
	log.SetPrefix("storm: ")
	p, err := parse(os.Args[1:], os.Stdout)
	if errors.Is(err, flag.ErrHelp) {
		return
	}
	if err != nil {
		log.Print(err)
		os.Exit(2)
	}
	// synctest needs a *testing.T, and this is the way for a program to get one.
	os.Args = os.Args[:1]
	testing.Main(func(string, string) (bool, error) { return true, nil }, []testing.InternalTest{{Name: "storm", F: func(t *testing.T) {
		if err := p.run(t, os.Stdout); err != nil {
			log.Fatal(err)
		}
		os.Exit(0)
	}}}, nil, nil)
}

// A plan is what the command line asks for.
type plan struct {
	tables []table
	seeds  int
	charts []chart
	folder string // for the charts
}

func (p plan) run(t *testing.T, w io.Writer) error {
	// The charts come first: they take seconds, so a bad folder is reported at once.
	for _, c := range p.charts {
		if err := c.write(t, p.folder, p.seeds); err != nil {
			return err
		}
	}
	for _, table := range p.tables {
		table.print(t, w, p.seeds)
	}
	return nil
}
