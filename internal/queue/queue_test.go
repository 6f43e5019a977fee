package queue

import (
	"slices"
	"testing"
)

func TestWaitersAreServedInOrder(t *testing.T) {
	var q Queue[string]
	a, b, c := q.Join("a"), q.Join("b"), q.Join("c")
	if !q.Leave(b) || q.Leave(b) || q.Len() != 2 {
		t.Fatalf("b must leave exactly once; %d are left", q.Len())
	}
	var served []string
	for w := q.First(); w != nil; w = q.First() {
		served = append(served, w.Value)
		q.Serve(w)
	}
	if !slices.Equal(served, []string{"a", "c"}) {
		t.Errorf("served %v", served)
	}
	if len(a.Woken()) != 1 || len(b.Woken()) != 0 || len(c.Woken()) != 1 || q.Leave(a) {
		t.Error("only those who were served must be woken, and they must be out")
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
	if q.First() != w || !q.Leave(w) || q.Len() != 1 {
		t.Errorf("first is %v, of %d", q.First(), q.Len())
	}
}
