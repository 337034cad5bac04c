// Holds known bytes in package variables and a goroutine, and prints each root's as JSON.
package main

import (
	"encoding/json"
	"os"
	"runtime"
	"runtime/debug"
)

type Session struct {
	user    string
	history []byte
}

type Store struct {
	hits  int
	pages [][]byte
}

var (
	sessions = map[int]*Session{}
	store    = &Store{hits: 1}
	garbage  []byte
)

func allocated() int {
	var stats runtime.MemStats
	runtime.GC()
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return int(stats.HeapAlloc)
}

var started = make(chan bool)

func worker() {
	batch := make([][]byte, 0)
	for i := 0; i < 300; i++ {
		batch = append(batch, make([]byte, 8000))
	}
	started <- true
	<-started
	runtime.KeepAlive(batch)
}

func main() {
	debug.SetGCPercent(-1)
	truth := map[string]int{}
	measure := func(root string, fill func()) {
		before := allocated()
		fill()
		truth[root] = allocated() - before
	}
	measure("globals/main.sessions", func() {
		for i := 0; i < 10000; i++ {
			sessions[i] = &Session{"swordfish", make([]byte, 500)}
		}
	})
	measure("globals/main.store", func() {
		for i := 0; i < 1000; i++ {
			store.pages = append(store.pages, make([]byte, 3000))
		}
	})
	measure("threads/goroutines/main.worker", func() {
		go worker()
		<-started
	})
	for i := 0; i < 1000; i++ {
		garbage = make([]byte, 4096)
	}
	garbage = nil
	truth["unreachable"] = 1000 * 4096
	json.NewEncoder(os.Stdout).Encode(truth)
	os.Stdin.Read(make([]byte, 1))
}
