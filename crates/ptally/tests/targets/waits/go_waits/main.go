// Waits in a system call, and prints the nanoseconds that it measured there.
package main

import (
	"fmt"
	"syscall"
	"time"
)

//go:noinline
func in_nap() {
	left := syscall.NsecToTimespec(800e6)
	for syscall.Nanosleep(&left, &left) != nil {
	}
}

func main() {
	start := time.Now()
	in_nap()
	fmt.Println("in_nap", time.Since(start).Nanoseconds())
}
