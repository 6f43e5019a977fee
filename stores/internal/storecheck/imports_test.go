package storecheck

import (
	"os/exec"
	"strings"
	"testing"
)

// Users can upgrade the root module alone, so stores may use only its exported names. This
// package is exempt, as long as only tests import it.
func TestStoresImportNoInternalPackageOfTheRoot(t *testing.T) {
	out, err := exec.Command("go", "list", "-f", `{{.Name}} {{join .Imports " "}}`, "../../...").Output()
	if err != nil || !strings.Contains(string(out), "redisstore ") {
		t.Fatalf("go list said %q: %v", out, err)
	}
	for line := range strings.Lines(string(out)) {
		banned := strings.Contains(line, "retryquota/retryquota/internal/") || strings.Contains(line, "/storecheck")
		if banned && !strings.HasPrefix(line, "storecheck ") {
			t.Errorf("these imports are not all allowed: %s", line)
		}
	}
}
