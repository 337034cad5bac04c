// Keeps memory from two functions and drops that of a third, writes the runtime's own profile to
// the file that it is given, and waits.
package main

import (
	"fmt"
	"io"
	"os"
	"runtime"
	"runtime/pprof"
	"strings"
)

var (
	sessions = map[int][]byte{}
	names    []string
	dropped  []byte
)

func inlined() []byte { return make([]byte, 4000) }

//go:noinline
func remember(key int) { sessions[key] = inlined() }

//go:noinline
func name() { names = append(names, strings.Repeat("x", 1000)) }

//go:noinline
func drop() { dropped = make([]byte, 8000) }

func main() {
	for key := 0; key < 12000; key++ {
		remember(key)
		name()
		drop()
	}
	dropped = nil
	runtime.GC()
	file, _ := os.Create(os.Args[1])
	_ = pprof.Lookup("heap").WriteTo(file, 0)
	fmt.Println("ready")
	_, _ = io.ReadAll(os.Stdin)
}
