// Modproxy adds a module of the git repository in the current folder to a file proxy, as
// the module proxy would serve it. .ci/install uses it.
//
//	go run ./lab/cmd/modproxy FOLDER SUBDIR REVISION VERSION
package main

import (
	"bytes"
	"errors"
	"fmt"
	"log"
	"os"
	"os/exec"
	"path"
	"path/filepath"

	"golang.org/x/mod/modfile"
	"golang.org/x/mod/module"
	"golang.org/x/mod/zip"
)

func main() {
	log.SetFlags(0)
	if len(os.Args) != 5 {
		log.Fatal("usage: modproxy FOLDER SUBDIR REVISION VERSION")
	}
	if err := add(os.Args[1], os.Args[2], os.Args[3], os.Args[4]); err != nil {
		log.Fatal(err)
	}
}

func add(proxy, subdir, revision, version string) error {
	repository, err := os.Getwd()
	if err != nil {
		return err
	}
	goMod, err := exec.Command("git", "show", revision+":"+path.Join(subdir, "go.mod")).Output()
	if err != nil {
		return fmt.Errorf("reading go.mod at %s: %w", revision, err)
	}
	m := module.Version{Path: modfile.ModulePath(goMod), Version: version}
	var archive bytes.Buffer
	if err := zip.CreateFromVCS(&archive, m, repository, revision, subdir); err != nil {
		return err
	}
	name := filepath.Join(proxy, m.Path, "@v", version)
	return errors.Join(
		os.MkdirAll(filepath.Dir(name), 0o755),
		os.WriteFile(name+".zip", archive.Bytes(), 0o644),
		os.WriteFile(name+".mod", goMod, 0o644),
		os.WriteFile(name+".info", fmt.Appendf(nil, `{"Version":%q}`, version), 0o644),
	)
}
