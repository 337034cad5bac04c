// Makes three getppid calls, then burns CPU, both from known stacks.
package main

import (
	"syscall"
	"time"
)

var sink int

//go:noinline
func ask() {
	for i := 0; i < 3; i++ {
		sink += syscall.Getppid()
	}
}

//go:noinline
func spin() {
	for i := 0; i < 1000000; i++ {
		sink += i * sink
	}
}

//go:noinline
func work() {
	ask()
	for start := time.Now(); time.Since(start) < 400*time.Millisecond; {
		spin()
	}
}

func main() { work() }
