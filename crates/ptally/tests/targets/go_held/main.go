// Keeps a quarter of its objects and many deep goroutines, prints the runtime's own figures, and
// waits.
package main

import (
	"fmt"
	"io"
	"os"
	"runtime"
	"runtime/debug"
	"runtime/pprof"
	"sync"
)

type node struct {
	next    *node
	payload [11]int
}

var kept []*node

// descend writes to the whole of a 16 KiB stack, then stays there.
func descend(depth int, arrived *sync.WaitGroup) byte {
	var frame [128]byte
	frame[depth] = 1
	if depth == 0 {
		arrived.Done()
		select {}
	}
	return descend(depth-1, arrived) + frame[depth/2]
}

func main() {
	made := make([]*node, 1_000_000)
	for index := range made {
		made[index] = &node{payload: [11]int{index}}
	}
	for index := 0; index < len(made); index += 4 {
		kept = append(kept, made[index])
	}
	var arrived sync.WaitGroup
	for count := 0; count < 2000; count++ {
		arrived.Add(1)
		go descend(80, &arrived)
	}
	arrived.Wait()
	// Using the profiler keeps its table in the program, as in any service that serves profiles.
	if err := pprof.WriteHeapProfile(io.Discard); err != nil {
		panic(err)
	}
	runtime.GC()
	debug.SetGCPercent(-1)
	runtime.GC()
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	fmt.Printf(`{"used": %d, "spans": %d, "stacks": %d, "kept": %d}`+"\n",
		stats.HeapAlloc, stats.HeapInuse, stats.StackInuse, len(kept))
	_, _ = os.Stdin.Read(make([]byte, 1))
}
