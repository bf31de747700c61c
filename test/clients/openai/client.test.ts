import { readFileSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";
import { inspect } from "node:util";
import { afterEach, describe, expect, test, vi } from "vitest";
import { openChatServer } from "../../../src/clients/openai/chat.ts";
import { getBaseUrl, readApiKey } from "../../../src/clients/openai/http.ts";
import { serverSchema } from "../../../src/clients/openai/settings.ts";
import { range } from "../../../src/util/numbers.ts";
import { parseRetryDelay } from "../../../src/util/retry.ts";
import { expectError } from "../../expect-error.ts";
import { createChatRequest, createTemporaryCachePath, createWarningLog } from "./helpers.ts";
import { createChatEvents, createErrorResponse, type MockResponse, setUpMockServer } from "./mock-server.ts";

afterEach(() => vi.unstubAllEnvs());

describe("settings", () => {
  test.each([
    [{ url: "localhost:8000" }, "url"],
    [{ url: "not an address" }, "url"],
    [{ url: "https://me:secret@example.com/v1" }, "url"],
    [{ url: "https://example.com/v1?key=secret" }, "url"],
    [{ url: "https://example.com/v1?api-version=1&api-key=secret" }, "url"],
    [{ url: "http://localhost", apiKeyEnv: "sk-secret" }, "apiKeyEnv"],
    [{ url: "http://localhost", apiKeyEnv: "gsk_secret" }, "apiKeyEnv"],
    [{ url: "http://localhost", apiKey: "secret" }, undefined],
  ])("%j is rejected without echoing the value", (settings, field) => {
    const { error } = serverSchema.safeParse(settings);
    expect(error?.issues.map(({ path }) => path[0])).toEqual([field]);
    expect(error?.message).not.toContain("secret");
  });

  test("equivalent URLs have the same base URL", () => {
    for (const path of ["", "/", "/v1", "/v1/", "/v1/chat/completions"]) {
      expect(getBaseUrl(`http://localhost:8000${path}`)).toBe("http://localhost:8000/v1");
    }
    expect(getBaseUrl("https://example.com/v1beta/openai/")).toBe("https://example.com/v1beta/openai");
  });
});

describe("keys", () => {
  const KEY = "sk-test-0123456789abcdef";

  test("OPENAI_API_KEY is the default only for OpenAI's origin", () => {
    vi.stubEnv("OPENAI_API_KEY", KEY);
    const getKey = (url: string) => readApiKey(serverSchema.parse({ url }));
    expect(getKey("https://api.openai.com/v1")).toBe(KEY);
    for (const url of ["http://api.openai.com/v1", "https://api.openai.com.example.com", "http://localhost:8000"]) {
      expect(getKey(url)).toBeUndefined();
    }
  });

  test("a missing key names its variable before anything is sent", async () => {
    const server = await setUpMockServer(() => "hi");
    await expectError(
      openChatServer(server.settings({ apiKeyEnv: "NO_SUCH_KEY" })),
      "ERR_INVALID_SETTING",
      "NO_SUCH_KEY",
    );
    expect(server.load.connections).toBe(0);
  });

  test("a key that the server echoes reaches no error, warning, log or file", async () => {
    vi.stubEnv("TEST_KEY", `${KEY}\r\n`);
    const logs = (["log", "warn", "error"] as const).map((method) => vi.spyOn(console, method));
    const server = await setUpMockServer(({ prompt, body, headers: { authorization: echo } }) => {
      if (body.temperature) return createErrorResponse(400, `temperature is unsupported for ${echo}`);
      const replies: Record<string, MockResponse> = {
        refused: createErrorResponse(400, `${"x".repeat(485)}${echo}`),
        broken: { events: [`{${echo}`] },
        odd: { events: [{ choices: echo }] },
        event: { events: [{ error: { message: echo } }] },
        fatal: createErrorResponse(401, `Incorrect key ${echo}`),
      };
      return replies[prompt] ?? "fine";
    });
    const cache = createTemporaryCachePath();
    const { warnings, onProgress } = createWarningLog();
    const chat = await openChatServer(server.settings({ apiKeyEnv: "TEST_KEY", retries: 0 }), { cache, onProgress });
    const results = [];
    for (const prompt of ["hi", "refused", "broken", "odd", "event", "fatal"]) {
      results.push(await chat.ask(createChatRequest(prompt)).catch((error) => error));
    }
    expect(server.requests[0].headers.authorization).toBe(`Bearer ${KEY}`);
    const outputs = [results, warnings, chat, readFileSync(cache, "utf8"), logs.map((log) => log.mock.calls)];
    const outputText = inspect(outputs, { depth: null, showHidden: true });
    expect(outputText.match(/\[key\]/g)?.length).toBeGreaterThanOrEqual(6);
    expect(outputText).not.toContain(KEY.slice(0, 7));
  });

  test("a redirect is reported, not followed", async () => {
    const redirectTarget = await setUpMockServer(() => "hi");
    const server = await setUpMockServer(() => ({ status: 307, headers: { location: redirectTarget.url } }));
    const chat = await openChatServer(server.settings());
    await expectError(chat.ask(createChatRequest("hi")), "ERR_SERVER_SETUP", redirectTarget.url);
    expect(redirectTarget.load.connections).toBe(0);
  });
});

describe("retries", () => {
  const completeEvents = createChatEvents("one two three");

  test.each<[string, MockResponse]>([
    ["a server error", createErrorResponse(500)],
    ["a gateway's page", { status: 502, headers: { "content-type": "text/html" }, raw: ["<h1>It took too long</h1>"] }],
    ["a rate limit", createErrorResponse(429)],
    ["a connection reset before the response", { end: "drop" }],
    ["a connection reset during the stream", { events: completeEvents.slice(0, 3), end: "drop" }],
    ["a stream that ends early", { events: [...completeEvents.slice(0, 3), "[DONE]"] }],
    ["an idle timeout before the response", { end: "stall" }],
    ["an idle timeout during the stream", { events: completeEvents.slice(0, 3), end: "stall" }],
    ["an error in the stream", { events: [completeEvents[1], { error: { message: "Overloaded" } }] }],
    ["a reply that the server aborted", { events: createChatEvents("one", "abort") }],
    ["broken JSON", { events: [completeEvents[1], '{"choi', ...completeEvents.slice(3)] }],
    ["JSON of another shape", { json: null }],
    ["an empty body", {}],
  ])("after %s the request is retried", async (_, response) => {
    const server = await setUpMockServer(({ index }) => (index === 0 ? response : "one two three"));
    const chat = await openChatServer(server.settings({ stallSeconds: response.end === "stall" ? 0.3 : 60 }));
    expect(await chat.ask(createChatRequest("hi"))).toEqual({ value: "one two three" });
    expect(server.requests).toHaveLength(2);
  });

  test("delays increase, and a request that exhausts its retries does not affect others", async () => {
    const server = await setUpMockServer(({ prompt }) =>
      prompt === "bad" ? createErrorResponse(500, "Oops") : "fine",
    );
    const chat = await openChatServer(server.settings({ retries: 3, backoffSeconds: 0.02 }));
    expect((await chat.ask(createChatRequest("bad"))).failure).toMatch(/HTTP 500.*Oops \(attempts: 4\)/);
    expect(server.requests[3].arrivalTime - server.requests[2].arrivalTime).toBeGreaterThan(55);
    expect(await chat.ask(createChatRequest("good"))).toEqual({ value: "fine" });
  });

  test("Retry-After delays every request, not only the one that received it", async () => {
    const server = await setUpMockServer(async ({ index }) => {
      if (index === 0) return createErrorResponse(429, "Slow down", { "retry-after": "0.4" });
      return sleep(100, "fine");
    });
    const chat = await openChatServer(server.settings({ concurrency: 2 }));
    await Promise.all(range(4).map((i) => chat.ask(createChatRequest(`${i}`))));
    const [first, , ...later] = server.requests;
    expect(later.map(({ arrivalTime }) => arrivalTime - first.arrivalTime > 395)).toEqual([true, true, true]);
  });

  test("Retry-After is read in each of its forms", () => {
    expect(parseRetryDelay({ "retry-after": "3" })).toBe(3000);
    expect(parseRetryDelay({ "retry-after": "3", "retry-after-ms": "2500" })).toBe(2500);
    expect(parseRetryDelay({ "retry-after": new Date(Date.now() + 60_000).toUTCString() })).toBeGreaterThan(55_000);
    expect(parseRetryDelay({ "retry-after": new Date(0).toUTCString() })).toBe(0);
    expect([parseRetryDelay({}), parseRetryDelay({ "retry-after": "soon" })]).toEqual([undefined, undefined]);
  });

  test("a rate limit consumes no retries while other requests succeed", async () => {
    let rejectionCount = 0;
    const server = await setUpMockServer(async ({ prompt }) => {
      if (prompt !== "throttled" || rejectionCount++ >= 3) return "fine";
      await chat.ask(createChatRequest(`other ${rejectionCount}`));
      return createErrorResponse(429);
    });
    const chat = await openChatServer(server.settings({ retries: 1 }));
    expect(await chat.ask(createChatRequest("throttled"))).toEqual({ value: "fine" });
  });

  test("concurrency is bounded, and connections are reused", async () => {
    const server = await setUpMockServer(() => sleep(100, "fine"));
    const chat = await openChatServer(server.settings({ concurrency: 3 }));
    await Promise.all(range(18).map((i) => chat.ask(createChatRequest(`${i}`))));
    expect(server.load.peak).toBe(3);
    expect(server.load.connections).toBeLessThanOrEqual(6);
  });
});

describe("non-retryable errors", () => {
  test.each<[string, MockResponse, RegExp]>([
    ["a bad key", createErrorResponse(401, "Unauthorized"), /Unauthorized.*apiKeyEnv/],
    ["an unknown model", createErrorResponse(404, "No such model"), /No such model/],
    ["an unknown model, as a 400", createErrorResponse(400, "Model Not Exist"), /Model Not Exist/],
    ["no credit", createErrorResponse(400, "Your credit balance is too low"), /credit balance/],
    ["a daily limit", createErrorResponse(429, "Enough", { "retry-after": "7200" }), /Enough.*120 minutes/],
    ["a web page", { headers: { "content-type": "text/html" }, raw: ["<html>"] }, /web page/],
  ])("%s stops all calls at once", async (_, response, message) => {
    const server = await setUpMockServer(({ prompt }) => (prompt === "0" ? { end: "stall" } : response));
    const chat = await openChatServer(server.settings({ concurrency: 2 }));
    const errors = await Promise.all(range(50).map((i) => chat.ask(createChatRequest(`${i}`)).catch((error) => error)));
    for (const error of errors) expect(error.message).toMatch(message);
    expect(server.requests.length).toBeLessThanOrEqual(3);
    await vi.waitFor(() => expect(server.load.now).toBe(0));
  });

  test("a refused connection is retried only if the server has responded before", async () => {
    const server = await setUpMockServer(() => "fine");
    const chat = await openChatServer(server.settings({ retries: 2 }));
    await server.close();
    await expect(chat.ask(createChatRequest("hi"))).rejects.toThrow(/gone away/);
    await expect(openChatServer(server.settings({ backoffSeconds: 60 }))).rejects.toThrow(/Is the server running/);
  });

  test("a server that fails every request stops the job", async () => {
    const server = await setUpMockServer(() => createErrorResponse(500));
    const chat = await openChatServer(server.settings({ concurrency: 1, retries: 1 }));
    await expect(Promise.all(range(100).map((i) => chat.ask(createChatRequest(`${i}`))))).rejects.toThrow(
      /keep failing/,
    );
    expect(server.requests).toHaveLength(16);
  });

  test.each<[string, MockResponse]>([
    [
      "too long",
      createErrorResponse(400, "This model's maximum context length is 4096 tokens, and max_tokens is too large"),
    ],
    ["too large for a minute's tokens", createErrorResponse(429, "Request too large for this model on tokens per min")],
    ["flagged", createErrorResponse(403, "Your input was flagged")],
    ["rejected with an unrecognized message", createErrorResponse(400, "不安全")],
    ["filtered", { events: createChatEvents("Once", "content_filter") }],
    ["declined", { events: [{ choices: [{ delta: { refusal: "No." }, finish_reason: "stop" }] }] }],
  ])("a request that is %s does not affect others, even if it is the first", async (_, response) => {
    const server = await setUpMockServer(({ prompt }) => (prompt === "bad" ? response : "fine"));
    const chat = await openChatServer(server.settings());
    expect((await chat.ask(createChatRequest("bad"))).failure).toBeTypeOf("string");
    expect(await chat.ask(createChatRequest("good"))).toEqual({ value: "fine" });
    expect(server.requests.filter(({ prompt }) => prompt === "bad")).toHaveLength(1);
  });

  test("model is required if the server lists several", async () => {
    const server = await setUpMockServer(() => "fine", { models: ["a", "b"] });
    await expectError(openChatServer(server.settings()), "ERR_INVALID_SETTING", "model", '"a", "b"');
  });
});

test("an abort cancels only its own calls, whether sent or queued", async () => {
  const server = await setUpMockServer(({ prompt }) => (prompt === "kept" ? "fine" : { end: "stall" }));
  const chat = await openChatServer(server.settings({ concurrency: 1 }));
  const sent = new AbortController();
  const queued = new AbortController();
  const calls = [
    chat.ask(createChatRequest("sent"), sent.signal),
    chat.ask(createChatRequest("queued"), queued.signal),
  ];
  const kept = chat.ask(createChatRequest("kept"));
  await vi.waitFor(() => expect(server.load.now).toBe(1));
  queued.abort(new Error("second"));
  await expect(calls[1]).rejects.toThrow("second");
  sent.abort(new Error("first"));
  await expect(calls[0]).rejects.toThrow("first");
  expect(await kept).toEqual({ value: "fine" });
  expect(server.requests.map(({ prompt }) => prompt)).toEqual(["sent", "kept"]);
});
