package clients

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"reflect"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	"connectrpc.com/connect"
	"github.com/Azure/azure-sdk-for-go/sdk/azcore/policy"
	azruntime "github.com/Azure/azure-sdk-for-go/sdk/azcore/runtime"
	"github.com/google/go-github/v93/github"
	"github.com/googleapis/gax-go/v2/apierror"
	"github.com/openai/openai-go/v3/option"
	"github.com/openai/openai-go/v3/webhooks"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"golang.org/x/oauth2"
	"golang.org/x/oauth2/clientcredentials"
	"google.golang.org/api/googleapi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/emptypb"
	k8serrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/retryquota/retryquota/retry"
	"github.com/retryquota/retryquota/retryhttp"
)

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantEqual[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %+v, want %+v", what, got, want)
	}
}

func fast(o *retry.StandardOptions) { o.MaxBackoff = time.Millisecond }

// An api is a server that always gives one answer.
type api struct {
	*httptest.Server
	body     string
	requests atomic.Int64
}

func newAPI(t *testing.T, status int, header ...string) *api {
	a := &api{body: fmt.Sprintf(`{"message": "no", "error": {"code": %d, "message": "no"}}`, status)}
	a.Server = httptest.NewTLSServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		a.requests.Add(1)
		w.Header().Set("Content-Type", "application/json")
		for i := 0; i < len(header); i += 2 {
			w.Header().Set(header[i], header[i+1])
		}
		w.WriteHeader(status)
		fmt.Fprint(w, a.body)
	}))
	t.Cleanup(a.Close)
	return a
}

// overRetryHTTP returns a client of a that retries.
func (a *api) overRetryHTTP() *http.Client {
	return &http.Client{Transport: retryhttp.NewTransport(a.Client().Transport, func(o *retryhttp.Options) {
		o.Retryer = func(string) *retry.Standard { return retry.NewStandard(fast) }
	})}
}

// A vendor makes one request through a vendor's client, with that client's own retries off.
type vendor func(ctx context.Context, client *http.Client, method, url string) error

var vendors = map[string]vendor{
	"openai": func(ctx context.Context, client *http.Client, method, url string) error {
		return callOpenAI(ctx, method, url, option.WithHTTPClient(client), option.WithMaxRetries(0))
	},
	"github": func(ctx context.Context, client *http.Client, method, url string) error {
		gh, err := github.NewClient(github.WithHTTPClient(client), github.WithURLs(&url, &url))
		if err != nil {
			return err
		}
		if method == http.MethodPost {
			_, _, err = gh.Markdown.Render(ctx, "text", nil)
		} else {
			_, _, err = gh.Users.Get(ctx, "someone")
		}
		return err
	},
	"googleapi": callGoogle,
	"gax": func(ctx context.Context, client *http.Client, method, url string) error {
		wrapped, _ := apierror.FromError(callGoogle(ctx, client, method, url))
		return wrapped
	},
	"azcore": func(ctx context.Context, client *http.Client, method, url string) error {
		pipeline := azruntime.NewPipeline("test", "v1.0.0", azruntime.PipelineOptions{},
			&policy.ClientOptions{Transport: client, Retry: policy.RetryOptions{MaxRetries: -1}})
		req, err := azruntime.NewRequest(ctx, method, url)
		if err != nil {
			return err
		}
		resp, err := pipeline.Do(req)
		if err != nil {
			return err
		}
		defer resp.Body.Close()
		return azruntime.NewResponseError(resp)
	},
}

// callOpenAI uses the SDK's smallest service. All share one loop and one error type, and the
// root package takes a minute to compile.
func callOpenAI(ctx context.Context, method, url string, opts ...option.RequestOption) (err error) {
	service := webhooks.NewWebhookService(append(opts, option.WithBaseURL(url), option.WithAPIKey("test"), option.WithAdminAPIKey("test"))...)
	if method == http.MethodPost {
		_, err = service.New(ctx, webhooks.WebhookNewParams{})
	} else {
		_, err = service.Get(ctx, "id")
	}
	return err
}

// callGoogle does what each generated client of google.golang.org/api does.
func callGoogle(ctx context.Context, client *http.Client, method, url string) error {
	req, err := http.NewRequestWithContext(ctx, method, url, nil)
	if err != nil {
		return err
	}
	resp, err := client.Do(req)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	return googleapi.CheckResponse(resp)
}

func callConnect(ctx context.Context, client *http.Client, _, url string) error {
	_, err := connect.NewClient[emptypb.Empty, emptypb.Empty](client, url+"/test.Service/Call").CallUnary(ctx, connect.NewRequest(&emptypb.Empty{}))
	return err
}

// expect checks the class of err, and the wait that a retryer takes from it, to within a jitter.
func expect(t *testing.T, what string, err error, class retry.Class, wait time.Duration) {
	t.Helper()
	err = fmt.Errorf("wrapped: %w", err)
	delay, _ := retry.NewStandard(fast).RetryDelay(1, err)
	if got := retry.Classify(err); got != class {
		t.Errorf("%s: %v, want %v: %v", what, got, class, err)
	}
	if delay < wait*9/10 || delay > wait*6/5+time.Millisecond {
		t.Errorf("%s: a wait of %v, want %v: %v", what, delay, wait, err)
	}
}

func TestVendorsStatuses(t *testing.T) {
	const wait = 30 * time.Second
	for _, tt := range []struct {
		status int
		header []string
		class  retry.Class
		wait   time.Duration
	}{
		{503, nil, retry.Transient, 0},
		{503, []string{"Retry-After", "30"}, retry.Transient, wait},
		{429, []string{"Retry-After", "30"}, retry.Throttle, wait},
		{403, []string{"X-RateLimit-Remaining", "0", "X-RateLimit-Reset", "30"}, retry.Throttle, wait},
		{408, nil, retry.Transient, 0},
		{529, nil, retry.Transient, 0},
		{409, []string{"X-Should-Retry", "true"}, retry.Transient, 0},
		{503, []string{"X-Should-Retry", "false"}, retry.Fatal, 0},
		{403, nil, retry.Fatal, 0},
		{404, nil, retry.Fatal, 0},
		{501, nil, retry.Fatal, 0},
	} {
		a := newAPI(t, tt.status, tt.header...)
		for name, call := range vendors {
			expect(t, fmt.Sprint(name, " ", tt.status, tt.header), call(t.Context(), a.Client(), http.MethodGet, a.URL+"/"), tt.class, tt.wait)
		}
	}
}

func TestAFieldIsReadWithoutAllocating(t *testing.T) {
	a, errs := newAPI(t, 503, "Retry-After", "30"), []error{k8serrors.NewTooManyRequests("no", 30)}
	for _, name := range []string{"openai", "github", "googleapi", "azcore"} {
		errs = append(errs, vendors[name](t.Context(), a.Client(), http.MethodGet, a.URL+"/"))
	}
	for _, err := range errs {
		if n := testing.AllocsPerRun(1000, func() { retry.Classify(err) }); n > 0 {
			t.Errorf("%T: %v allocations", err, n)
		}
	}
}

func TestRetriesDoNotMultiply(t *testing.T) {
	count := func(status int, op func(context.Context, *api) error) int64 {
		a := newAPI(t, status)
		_ = retry.Run(t.Context(), retry.NewStandard(fast), func(ctx context.Context) error { return op(ctx, a) })
		return a.requests.Load()
	}
	for name, call := range vendors {
		alone := count(503, func(ctx context.Context, a *api) error { return call(ctx, a.Client(), http.MethodGet, a.URL+"/") })
		get := count(503, func(ctx context.Context, a *api) error {
			return call(ctx, a.overRetryHTTP(), http.MethodGet, a.URL+"/")
		})
		post := count(503, func(ctx context.Context, a *api) error {
			return call(ctx, a.overRetryHTTP(), http.MethodPost, a.URL+"/")
		})
		wantEqual(t, name+": requests under Do", alone, 3)
		wantEqual(t, name+": GETs under Do and retryhttp", get, 3)
		wantEqual(t, name+": POSTs under Do and retryhttp", post, 1)
	}
	if n := count(503, func(_ context.Context, a *api) error {
		return callGoogle(t.Context(), a.overRetryHTTP(), http.MethodPost, a.URL)
	}); n != 1 {
		t.Errorf("an op that ignores its context sent %d POSTs through Google's client", n)
	}
	if n := count(503, func(ctx context.Context, a *api) error { return callConnect(ctx, a.overRetryHTTP(), "", a.URL) }); n != 1 {
		t.Errorf("connect over retryhttp sent %d POSTs", n)
	}
	proxy, aborting := newAPI(t, 503, "Content-Type", "text/html"), newAPI(t, 0)
	aborting.Config.Handler = http.HandlerFunc(func(http.ResponseWriter, *http.Request) {
		aborting.requests.Add(1)
		panic(http.ErrAbortHandler)
	})
	for name, a := range map[string]*api{"a proxy's page": proxy, "a closed connection": aborting} {
		_ = retry.Run(t.Context(), retry.NewStandard(fast), func(ctx context.Context) error {
			return callConnect(ctx, a.overRetryHTTP(), "", a.URL)
		})
		if n := a.requests.Load(); n != 1 {
			t.Errorf("connect over retryhttp sent %d POSTs for %s", n, name)
		}
	}
	if n := count(429, func(ctx context.Context, a *api) error {
		return callOpenAI(ctx, http.MethodPost, a.URL, option.WithHTTPClient(a.Client()), option.WithMaxRetryDelay(time.Millisecond))
	}); n != 3 {
		t.Errorf("Do around the OpenAI SDK's own retries sent %d requests", n)
	}
}

// Once go-github has seen a limit used up, it makes errors without asking the server.
func TestGitHubRemembersALimit(t *testing.T) {
	reset := strconv.FormatInt(time.Now().Add(50*time.Second).Unix(), 10)
	primary := newAPI(t, 403, "X-RateLimit-Remaining", "0", "X-RateLimit-Reset", reset)
	secondary := newAPI(t, 403)
	secondary.Config.Handler = http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		secondary.requests.Add(1)
		w.Header().Set("Retry-After", "50")
		http.Error(w, `{"documentation_url": "https://docs.example/rest#secondary-rate-limits"}`, http.StatusForbidden)
	})
	for name, a := range map[string]*api{"primary": primary, "secondary": secondary} {
		url := a.URL + "/"
		gh, err := github.NewClient(github.WithHTTPClient(a.Client()), github.WithURLs(&url, &url))
		check(t, err)
		for range 2 {
			_, _, err := gh.Users.Get(t.Context(), "someone")
			expect(t, name, err, retry.Throttle, 50*time.Second)
		}
		if n := a.requests.Load(); n != 1 {
			t.Errorf("%s: %d requests", name, n)
		}
	}
}

// client-go makes its errors with FromObject, or with NewGenericServerResponse if the body is no Status.
func TestKubernetes(t *testing.T) {
	pods := schema.GroupResource{Resource: "pods"}
	var decoded metav1.Status
	check(t, json.Unmarshal([]byte(`{"status": "Failure", "code": 429, "details": {"retryAfterSeconds": 7}}`), &decoded))
	expect(t, "a Status", k8serrors.FromObject(&decoded), retry.Throttle, 7*time.Second)
	expect(t, "a proxy's page", k8serrors.NewGenericServerResponse(503, "GET", pods, "a", "down", 3, true), retry.Transient, 3*time.Second)
	expect(t, "no details", k8serrors.NewServiceUnavailable("down"), retry.Transient, 0)
	expect(t, "not found", k8serrors.NewNotFound(pods, "connection reset"), retry.Fatal, 0)
}

func TestRPCCodes(t *testing.T) {
	for code, class := range map[connect.Code]retry.Class{
		connect.CodeUnavailable: retry.Transient, connect.CodeAborted: retry.Conflict,
		connect.CodeInternal: retry.Fatal, connect.CodeInvalidArgument: retry.Fatal,
	} {
		server := httptest.NewServer(connect.NewUnaryHandler("/test.Service/Call",
			func(context.Context, *connect.Request[emptypb.Empty]) (*connect.Response[emptypb.Empty], error) {
				text := "no"
				if code == connect.CodeInvalidArgument {
					text = "connection reset"
				}
				err := connect.NewError(code, errors.New(text))
				err.Meta().Set("Retry-After", "7")
				return nil, err
			}))
		expect(t, "connect", callConnect(t.Context(), server.Client(), "", server.URL), class, 7*time.Second)
		server.Close()
	}
	expect(t, "gRPC", status.Error(codes.Unavailable, "no"), retry.Transient, 0)
	expect(t, "gRPC", status.Error(codes.Aborted, "no"), retry.Conflict, 0)
	expect(t, "gRPC", status.Error(codes.NotFound, "connection reset"), retry.Fatal, 0)
	expect(t, "etcd", rpctypes.Error(rpctypes.ErrGRPCNoLeader), retry.Transient, 0)
	expect(t, "etcd", rpctypes.Error(rpctypes.ErrGRPCKeyNotFound), retry.Fatal, 0)

	a := newAPI(t, 503)
	untrusting := &http.Client{Transport: &http.Transport{}}
	expect(t, "connect's Unavailable for a bad certificate", callConnect(t.Context(), untrusting, "", a.URL), retry.Fatal, 0)
}

// connect's method Meta writes to an error that has no headers yet, and callers may share an error.
func TestClassifyLeavesConnectsErrorAlone(t *testing.T) {
	err := connect.NewError(connect.CodeUnavailable, io.EOF)
	retry.Classify(err)
	if !reflect.DeepEqual(err, connect.NewError(connect.CodeUnavailable, io.EOF)) {
		t.Error("the error has changed")
	}
}

func TestTokenEndpoint(t *testing.T) {
	for status, class := range map[int]retry.Class{503: retry.Transient, 429: retry.Transient, 401: retry.Fatal} {
		a := newAPI(t, status)
		config := clientcredentials.Config{TokenURL: a.URL, AuthStyle: oauth2.AuthStyleInHeader}
		client := config.Client(context.WithValue(t.Context(), oauth2.HTTPClient, a.Client()))
		err := callGoogle(t.Context(), client, http.MethodGet, a.URL)
		expect(t, "oauth2", err, class, 0)
		expect(t, "oauth2, by its text", errors.New(err.Error()), class, 0)
	}
}

func TestEmptyErrorsAreFatal(t *testing.T) {
	for _, err := range []error{
		(*googleapi.Error)(nil), &googleapi.Error{}, (*github.ErrorResponse)(nil), &github.RateLimitError{}, &github.AbuseRateLimitError{},
		(*k8serrors.StatusError)(nil), &k8serrors.StatusError{}, (*connect.Error)(nil), &connect.Error{},
		(*apierror.APIError)(nil), &apierror.APIError{}, &oauth2.RetrieveError{},
	} {
		attempts := 0
		_ = retry.Run(t.Context(), retry.NewStandard(), func(context.Context) error { attempts++; return err })
		if attempts != 1 {
			t.Errorf("%T: %d attempts", err, attempts)
		}
	}
}
