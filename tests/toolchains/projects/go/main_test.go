package main

import "testing"

func TestPort(t *testing.T) {
	if number, err := port(); number != 5432 {
		t.Fatal(number, err)
	}
}
