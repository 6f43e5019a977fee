// Ratios runs the benchmarks of package peers, and prints how many times faster than
// the best peer each row is, as a Markdown table.
//
//	go run ./lab/cmd/ratios [-count 10] [-time 300ms] [-rows regexp] [-raw file]
package main

import (
	"bytes"
	"flag"
	"fmt"
	"log"
	"maps"
	"math"
	"os"
	"os/exec"
	"slices"
	"strings"

	"golang.org/x/perf/benchfmt"
	"golang.org/x/perf/benchmath"
)

// rows names the work of each benchmark, in the order of the table.
var rows = []struct{ benchmark, work string }{
	{"RetrieveRefund", "`Retrieve` + `Refund`"},
	{"AddTokens", "`AddTokens`, quota full"},
	{"GetToken", "`GetToken` + release"},
	{"Refused", "`GetToken` refused"},
	{"FirstTry", "First-try success"},
	{"AdaptiveUnthrottled", "The same with `Adaptive`, not throttled"},
	{"OneRetry", "One retry"},
	{"Classify", "`Classify`, a 503 known by a field"},
	{"DynamoDB", "A whole DynamoDB call with `Attach`"},
	{"DoFailsafe", "`Do`, success"},
	{"Run", "`Run`, success"},
	{"DoFailing", "`Do`, when 1% of attempts fail"},
	{"DoNoQuota", "`Do`, success"},
	{"MaxInFlight", "`Do`, success, with `MaxInFlight`"},
	{"HTTP", "`retryhttp`, success"},
	{"HTTPWrapper", "The same over a base that wraps another"},
	{"HTTP1Loopback", "A whole GET on loopback over HTTP/1, through a base that wraps another"},
	{"HTTP2Loopback", "The same over HTTP/2"},
	{"GRPC", "`retrygrpc`, unary success"},
	{"GRPCLoopback", "`retrygrpc`, a whole call on loopback"},
	{"Budget", "`Budget.TryConsume`"},
	{"MemoryOneKey", "`window` in memory, 1 key"},
	{"MemoryManyKeys", "`window` in memory, 100,000 keys"},
	{"RedisOneKey", "`window` on Redis, 1 key"},
	{"RedisManyKeys", "`window` on Redis, 10,000 keys"},
	{"MemcachedOneKey", "`window` on Memcached, 1 key"},
	{"MemcachedManyKeys", "`window` on Memcached, 10,000 keys"},
}

func main() {
	count := flag.Int("count", 10, "rounds, each of which runs every benchmark once")
	benchtime := flag.String("time", "300ms", "the length of each run")
	pattern := flag.String("rows", ".", "the benchmarks to run")
	raw := flag.String("raw", "", "a `file` for the raw results, which benchstat reads")
	flag.Parse()
	log.SetFlags(0)

	// Whole rounds, not go test's -count, so that drift hits every library alike.
	var output bytes.Buffer
	for round := range *count {
		log.Printf("round %d of %d", round+1, *count)
		cmd := exec.Command("go", "test", "-run", "^$", "-skip", "Scale", "-bench", *pattern, "-benchtime", *benchtime, "github.com/retryquota/retryquota/lab/peers")
		cmd.Stdout, cmd.Stderr = &output, os.Stderr
		if err := cmd.Run(); err != nil {
			log.Fatalf("%s\n%v", &output, err)
		}
	}
	if *raw != "" {
		if err := os.WriteFile(*raw, output.Bytes(), 0o600); err != nil {
			log.Fatal(err)
		}
	}
	all := read(&output)
	printTable(all)
	fmt.Println()
	for _, name := range slices.Sorted(maps.Keys(all["Floor/serial"])) {
		fmt.Printf("Floor, %s: %s ns\n", name, format(summarize(all["Floor/serial"][name].ns)))
	}
}

type series struct{ ns, allocs []float64 }

// results is keyed by "benchmark/mode", then by library.
type results map[string]map[string]*series

func read(output *bytes.Buffer) results {
	all := results{}
	for reader := benchfmt.NewReader(output, "go test"); reader.Scan(); {
		result, ok := reader.Result().(*benchfmt.Result)
		if !ok {
			continue
		}
		base, parts := result.Name.Parts()
		key, library := string(base)+string(parts[0]), string(parts[1][1:])
		if all[key] == nil {
			all[key] = map[string]*series{}
		}
		if all[key][library] == nil {
			all[key][library] = new(series)
		}
		s := all[key][library]
		seconds, _ := result.Value("sec/op")
		allocs, _ := result.Value("allocs/op")
		s.ns, s.allocs = append(s.ns, seconds*1e9), append(s.allocs, allocs)
	}
	return all
}

// summarize gives the median and its 95% interval, as benchstat does.
func summarize(values []float64) benchmath.Summary {
	return benchmath.AssumeNothing.Summary(benchmath.NewSample(values, &benchmath.DefaultThresholds), 0.95)
}

func printTable(all results) {
	fmt.Println("| Work | Peer | Serial ns, ours / peer | Ratio | Contended ns, ours / peer | Ratio | Allocations |")
	fmt.Println("|---|---|---|---|---|---|---|")
	for _, row := range rows {
		serial, contended := all[row.benchmark+"/serial"], all[row.benchmark+"/contended"]
		if serial == nil || contended == nil {
			continue
		}
		peers, serialCells := compare(serial)
		peer, contendedCells := compare(contended)
		if peer != peers {
			peers += ", " + peer
		}
		fmt.Printf("| %s | %s | %s | %s | %.0f |\n", row.work, peers, serialCells, contendedCells, summarize(serial["ours"].allocs).Center)
	}
}

func compare(libraries map[string]*series) (peer, cells string) {
	ours, best := summarize(libraries["ours"].ns), benchmath.Summary{Center: math.Inf(1)}
	for name, s := range libraries {
		if summary := summarize(s.ns); name != "ours" && summary.Center < best.Center {
			peer, best = name, summary
		}
	}
	return peer, fmt.Sprintf("%s / %s | %.2fx", format(ours), format(best), best.Center/ours.Center)
}

func format(s benchmath.Summary) string {
	center := fmt.Sprintf("%.1f", s.Center)
	if s.Center >= 100 {
		center = fmt.Sprintf("%.0f", s.Center)
	}
	return strings.TrimSuffix(center+" ±"+s.PctRangeString(), " ±∞")
}
