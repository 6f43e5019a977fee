package queue

import (
	"slices"
	"testing"
)

func TestWaitersAreServedInOrder(t *testing.T) {
	var q Queue[string]
	a, b, c := q.Join("a"), q.Join("b"), q.Join("c")
	if !q.Leave(b) || q.Leave(b) {
		t.Fatal("b must leave exactly once")
	}
	if q.Len() != 2 {
		t.Fatalf("%d are left", q.Len())
	}
	var served []string
	for w := q.First(); w != nil; w = q.First() {
		served = append(served, w.Value)
		q.Serve(w)
	}
	if !slices.Equal(served, []string{"a", "c"}) {
		t.Errorf("served %v", served)
	}
	if woken := [...]int{len(a.Woken()), len(b.Woken()), len(c.Woken())}; woken != [...]int{1, 0, 1} {
		t.Errorf("only a and c were served, but the signals are %v", woken)
	}
	if q.Leave(a) {
		t.Error("a was served, but is still in line")
	}
}

func TestWakeKeepsThePlace(t *testing.T) {
	var q Queue[int]
	w := q.Join(1)
	w.Wake()
	w.Wake()
	if q.First() != w || len(w.Woken()) != 1 {
		t.Errorf("first is %v, with %d signals", q.First(), len(w.Woken()))
	}
}

func TestRejoinGoesToTheFront(t *testing.T) {
	var q Queue[int]
	w, _ := q.Join(1), q.Join(2)
	q.Serve(w)
	q.Rejoin(w)
	if q.First() != w {
		t.Errorf("first is %v", q.First())
	}
	if !q.Leave(w) || q.Len() != 1 {
		t.Errorf("%d are left", q.Len())
	}
}
