// Leaves Go's heap idle after a burst, prints 0, and frees it for each line of its input.
package main

import (
	"bufio"
	"fmt"
	"os"
	"runtime"
	"runtime/debug"
)

var kept [][]byte

func main() {
	for i := 0; i < 3200; i++ {
		block := make([]byte, 64<<10)
		for at := 0; at < len(block); at += 4096 {
			block[at] = 1
		}
		kept = append(kept, block)
	}
	kept = nil
	runtime.GC()
	fmt.Println(0)
	for input := bufio.NewScanner(os.Stdin); input.Scan(); fmt.Println(0) {
		debug.FreeOSMemory()
	}
}
