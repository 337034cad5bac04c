// Prints what Go's own runtime says about each address on stdin: the address, the innermost
// function and its file:line, separated by tabs.
package main

import (
	"bufio"
	"fmt"
	"os"
	"runtime"
	"strconv"
)

func main() {
	out := bufio.NewWriter(os.Stdout)
	defer out.Flush()
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		address, err := strconv.ParseUint(lines.Text(), 0, 64)
		if err != nil {
			panic(err)
		}
		fmt.Fprint(out, lines.Text())
		if function := runtime.FuncForPC(uintptr(address)); function != nil {
			file, line := function.FileLine(uintptr(address))
			fmt.Fprintf(out, "\t%s\t%s:%d", function.Name(), file, line)
		}
		fmt.Fprintln(out)
	}
}
