package main

import (
	"path/filepath"
	"testing"

	"github.com/kvregistry/kvregistry/api"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/registrytest"
	"github.com/kvregistry/kvregistry/internal/token"
)

func TestCommandsAndEnginesTakeSettingsFromFiles(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	secret, err := token.Add(filepath.Join(dir, "tokens"), api.Grant{Name: "engines", Role: api.Worker, Namespaces: []string{"default"}})
	testkit.Check(t, err)
	sh := shellOn(t, registrytest.Start(t, registrytest.Options{TokenFile: filepath.Join(dir, "tokens")}))
	url, closed := sh.registry.URL, "http://"+testkit.FreeAddress(t)
	tokenFile, serverFile := testkit.WriteFile(t, dir, "token", secret+"\n"), testkit.WriteFile(t, dir, "servers", url+"\n")
	sh = sh.with("KVREGISTRY_SERVER="+closed, "KVREGISTRY_TOKEN=wrong")
	withFiles := sh.with("KVREGISTRY_SERVER_FILE="+serverFile, "KVREGISTRY_TOKEN_FILE="+tokenFile)

	withFiles.run(0, "ls")
	withFiles.run(1, "ls", "--token", "wrong").remarks("unauthenticated")
	withFiles.run(1, "ls", "--server", closed).remarks(closed)
	withFiles.run(2, "ls", "--token-file", tokenFile+".absent").remarks("reading the token", "no such file")
	withFiles.run(2, "ls", "--server-file", tokenFile).remarks("reading the servers in "+tokenFile, "line 1")

	engine := []string{"--", "sh", "-c", `echo "$KVREGISTRY_SERVER $KVREGISTRY_SERVER_FILE $KVREGISTRY_TOKEN $KVREGISTRY_TOKEN_FILE"`}
	sh.run(0, append([]string{"agent", "--name", "a", "--server-file", serverFile, "--token-file", tokenFile}, engine...)...).
		printsOnly(url, serverFile, tokenFile)
	withFiles.run(0, append([]string{"agent", "--name", "a", "--server", url, "--token", secret}, engine...)...).printsOnly(url, secret)
}
