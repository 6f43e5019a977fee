package clients

import (
	"context"
	"fmt"
	"net/http"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-github/v93/github"
	"github.com/googleapis/gax-go/v2/apierror"
	goopenai "github.com/sashabaranov/go-openai"
	"google.golang.org/genai"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/client-go/rest"

	"github.com/retryquota/retryquota/internal/testserver"
	"github.com/retryquota/retryquota/retry"
)

// These tests are of what a vendor's error says beyond the status and headers of its response.

// newAPIWithBody is newAPI with a body of the test's choice.
func newAPIWithBody(t *testing.T, status int, body string, header ...string) *api {
	a := newAPI(t, status, header...)
	a.body = body
	return a
}

func TestGoogleRateLimits(t *testing.T) {
	for _, tt := range []struct {
		status          int
		reason, message string
		class           retry.Class
	}{
		{403, "rateLimitExceeded", "no", retry.Throttle},
		{403, "userRateLimitExceeded", "no", retry.Throttle},
		{403, "dailyLimitExceeded", "no", retry.Fatal},
		{403, "forbidden", "no access to the file rateLimitExceeded", retry.Fatal},
		{400, "rateLimitExceeded", "no", retry.Fatal},
	} {
		body := fmt.Sprintf(`{"error": {"code": %d, "errors": [{"reason": "other"}, {"reason": %q, "message": %q}]}}`, tt.status, tt.reason, tt.message)
		a := newAPIWithBody(t, tt.status, body)
		err := callGoogle(t.Context(), a.Client(), http.MethodGet, a.URL)
		expect(t, tt.reason, err, tt.class, 0)
		wrapped, _ := apierror.FromError(err)
		expect(t, tt.reason+" under gax", wrapped, tt.class, 0)
	}
}

const secondaryLimit = `{"documentation_url": "https://docs.example/rest#secondary-rate-limits"}`

func TestGitHubSecondaryLimit(t *testing.T) {
	in := func(d time.Duration) string { return strconv.FormatInt(time.Now().Add(d).Unix(), 10) }
	for _, tt := range []struct {
		reason string
		header []string
		wait   time.Duration
	}{
		{"no wait", nil, time.Minute},
		{"the hourly limit has room", []string{"X-RateLimit-Remaining", "4000", "X-RateLimit-Reset", in(time.Hour)}, time.Minute},
		{"the hourly limit is used up", []string{"X-RateLimit-Remaining", "0", "X-RateLimit-Reset", in(40 * time.Second)}, 40 * time.Second},
		{"a wait", []string{"Retry-After", "20", "X-RateLimit-Remaining", "4000", "X-RateLimit-Reset", in(time.Hour)}, 20 * time.Second},
	} {
		for _, status := range []int{403, 429} {
			a := newAPIWithBody(t, status, secondaryLimit, tt.header...)
			expect(t, tt.reason, vendors["github"](t.Context(), a.Client(), http.MethodGet, a.URL+"/"), retry.Throttle, tt.wait)
		}
	}
	a := newAPIWithBody(t, 403, `{"message": "You have exceeded a secondary rate limit"}`)
	expect(t, "only the text", vendors["github"](t.Context(), a.Client(), http.MethodGet, a.URL+"/"), retry.Fatal, 0)
}

// Without the option, the client itself would refuse the retry until the hourly reset.
func TestGitHubRecipe(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		start, requests := time.Now(), 0
		client := inMemory(t, func(w http.ResponseWriter, _ *http.Request) {
			if requests++; time.Since(start) >= time.Minute {
				fmt.Fprint(w, `{"login": "octocat"}`)
				return
			}
			w.Header().Set("X-RateLimit-Remaining", "4000")
			w.Header().Set("X-RateLimit-Reset", strconv.FormatInt(start.Add(time.Hour).Unix(), 10))
			http.Error(w, secondaryLimit, http.StatusForbidden)
		})
		ctx, r, url := t.Context(), retry.NewStandard(), memoryURL+"/"
		gh, err := github.NewClient(github.WithHTTPClient(client), github.WithURLs(&url, &url),
			github.WithMaxSecondaryRateLimitRetryAfterDuration(time.Minute))
		check(t, err)

		user, err := retry.Do(ctx, r, func(ctx context.Context) (*github.User, error) {
			user, _, err := gh.Users.Get(ctx, "octocat")
			return user, err
		})

		check(t, err)
		if user.GetLogin() != "octocat" || requests != 2 {
			t.Errorf("got %v after %d requests", user, requests)
		}
	})
}

const memoryURL = "http://127.0.0.1"

// inMemory returns a client whose every request goes to handler, without a socket.
func inMemory(t *testing.T, handler http.HandlerFunc) *http.Client {
	l := testserver.NewPipeListener()
	server := &http.Server{Handler: handler}
	go func() { _ = server.Serve(l) }()
	t.Cleanup(func() { _ = server.Close() })
	return &http.Client{Transport: &http.Transport{DialContext: l.Dial}}
}

// llmClients make one POST each. Their errors keep no headers.
var llmClients = map[string]func(ctx context.Context, client *http.Client, url string) error{
	"genai": func(ctx context.Context, client *http.Client, url string) error {
		c, err := genai.NewClient(ctx, &genai.ClientConfig{
			Backend: genai.BackendGeminiAPI, APIKey: "test", HTTPClient: client, HTTPOptions: genai.HTTPOptions{BaseURL: url},
		})
		if err != nil {
			return err
		}
		_, err = c.Models.GenerateContent(ctx, "model", genai.Text("hello"), nil)
		return err
	},
	"go-openai": func(ctx context.Context, client *http.Client, url string) error {
		config := goopenai.DefaultConfig("test")
		config.BaseURL, config.HTTPClient = url, client
		_, err := goopenai.NewClientWithConfig(config).CreateChatCompletion(ctx, goopenai.ChatCompletionRequest{Model: "model"})
		return err
	},
}

func TestLLMClients(t *testing.T) {
	for name, call := range llmClients {
		for status, class := range map[int]retry.Class{429: retry.Throttle, 503: retry.Transient, 400: retry.Fatal} {
			api, proxy := newAPI(t, status), newAPIWithBody(t, status, "<html>no</html>")
			expect(t, name, call(t.Context(), api.Client(), api.URL), class, 0)
			expect(t, name+", a proxy's page", call(t.Context(), proxy.Client(), proxy.URL), class, 0)
		}

		// retryhttp does not repeat a POST after a 503, and Do must not overrule it.
		for status, want := range map[int]int64{503: 1, 429: 3} {
			a := newAPI(t, status)
			err := retry.Run(t.Context(), retry.NewStandard(fast), func(ctx context.Context) error { return call(ctx, a.overRetryHTTP(), a.URL) })
			if got := a.requests.Load(); got != want {
				t.Errorf("%s over retryhttp sent %d POSTs, want %d: %v", name, got, want, err)
			}
		}
	}

	a := newAPIWithBody(t, 429, `{"error": {"code": 429, "details": [
		{"@type": "type.googleapis.com/google.rpc.QuotaFailure"},
		{"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": "37.5s"}]}}`)
	expect(t, "genai's RetryInfo", llmClients["genai"](t.Context(), a.Client(), a.URL), retry.Throttle, 37500*time.Millisecond)
}

func TestKubernetesConflicts(t *testing.T) {
	scheme, v1 := runtime.NewScheme(), schema.GroupVersion{Version: "v1"}
	metav1.AddToGroupVersion(scheme, v1)
	status := func(reason string) string {
		return fmt.Sprintf(`{"kind": "Status", "apiVersion": "v1", "status": "Failure", "code": 409, "reason": %q, "message": "Conflict"}`, reason)
	}
	for _, tt := range []struct {
		method, body string
		class        retry.Class
	}{
		{http.MethodPut, status("Conflict"), retry.Conflict},
		{http.MethodPost, status("AlreadyExists"), retry.Fatal},
		{http.MethodPost, "not a Status", retry.Fatal},
	} {
		a := newAPIWithBody(t, http.StatusConflict, tt.body)
		client, err := rest.RESTClientForConfigAndClient(&rest.Config{
			Host:          a.URL,
			ContentConfig: rest.ContentConfig{GroupVersion: &v1, NegotiatedSerializer: serializer.NewCodecFactory(scheme).WithoutConversion()},
		}, a.Client())
		check(t, err)
		err = client.Verb(tt.method).Resource("pods").Body(strings.NewReader("{}")).Do(t.Context()).Error()
		expect(t, tt.body, err, tt.class, 0)
	}
}
