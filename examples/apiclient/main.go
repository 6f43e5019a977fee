// Apiclient is a client for a JSON API that has rate-limit headers, error codes in its
// bodies, a search that is a POST, and pages. It runs against a server of its own.
package main

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"

	"github.com/retryquota/retryquota/retry"
	"github.com/retryquota/retryquota/retryhttp"
)

// rules is all that the client knows of retries. The rate-limit headers need no rule.
func rules(o *retryhttp.Options) {
	o.Idempotent = func(req *http.Request) bool { return req.URL.Path == "/search" }
	o.Check = func(resp *http.Response) error {
		var failure apiError
		if resp.StatusCode >= 400 && json.NewDecoder(resp.Body).Decode(&failure) == nil {
			switch failure.Code {
			case "out_of_credit": // a 429 that no wait will mend
				return retry.Mark(failure, retry.Fatal)
			case "locked": // nothing was done, so even an order can be sent again
				return retry.Mark(failure, retry.Conflict)
			}
		}
		return retryhttp.Check(resp)
	}
}

type apiError struct{ Code string }

func (e apiError) Error() string { return "the API says " + e.Code }

type query struct {
	Text string
	Page int
}

type page struct {
	Items []string
	More  bool
}

type client struct {
	http *http.Client
	url  string
}

func (c client) post(ctx context.Context, path string, in, out any) error {
	body, err := json.Marshal(in)
	if err != nil {
		return err
	}
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, c.url+path, bytes.NewReader(body))
	if err != nil {
		return err
	}
	resp, err := c.http.Do(req)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK {
		failure := apiError{Code: resp.Status}
		_ = json.NewDecoder(resp.Body).Decode(&failure) // the body is whole, though Check has read it
		return failure
	}
	return json.NewDecoder(resp.Body).Decode(out)
}

// search reads every page. Each has its own attempts, and all share one quota.
func (c client) search(ctx context.Context, text string) ([]string, error) {
	var items []string
	for q := (query{Text: text}); ; q.Page++ {
		var p page
		if err := c.post(ctx, "/search", q, &p); err != nil {
			return items, err
		}
		items = append(items, p.Items...)
		if !p.More {
			return items, nil
		}
	}
}

func (c client) order(ctx context.Context, item string) (receipt string, err error) {
	err = c.post(ctx, "/orders", item, &receipt)
	return receipt, err
}

func main() {
	server := httptest.NewServer(new(shop))
	defer server.Close()
	ctx := context.Background()
	c := client{&http.Client{Transport: retryhttp.NewTransport(nil, rules)}, server.URL}

	items, err := c.search(ctx, "fruit")
	fmt.Println("found", items, err)
	for _, item := range items {
		if receipt, err := c.order(ctx, item); err != nil {
			fmt.Printf("no %s: %v\n", item, err)
		} else {
			fmt.Println(receipt)
		}
	}
}
