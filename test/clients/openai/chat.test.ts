import { expect, test } from "vitest";
import { openChatServer } from "../../../src/clients/openai/chat.ts";
import { createChatRequest, createWarningLog } from "./helpers.ts";
import { createChatEvents, createErrorResponse, setUpMockServer } from "./mock-server.ts";

test("a reply is streamed, counted and priced", async () => {
  const server = await setUpMockServer(() => "one two three");
  const extraBody = { reasoning_effort: "low", stream_options: null };
  const chat = await openChatServer(server.settings({ prices: { prompt: 2, completion: 8 }, extraBody }));
  const texts: string[] = [];
  const request = createChatRequest("hi", {
    seed: 5,
    topP: 0.8,
    schema: { type: "object" },
    onText: (t) => texts.push(t),
  });
  expect(await chat.ask(request)).toEqual({ value: "one two three" });
  expect(texts).toEqual(["one", "one two", "one two three"]);
  expect(chat.getUsage()).toEqual({ calls: 1, cachedCalls: 0, promptTokens: 10, completionTokens: 3, cost: 44e-6 });
  expect(server.requests[0].headers.authorization).toBeUndefined();
  expect(server.requests[0].body).toEqual({
    model: "mock",
    messages: [{ role: "user", content: "hi" }],
    max_tokens: 50,
    temperature: 1,
    top_p: 0.8,
    seed: 5,
    response_format: { type: "json_schema", json_schema: { name: "reply", strict: true, schema: { type: "object" } } },
    stream: true,
    reasoning_effort: "low",
  });
});

test.each([
  ["vllm", { top_k: -1, top_p: 1, min_p: 0, repetition_penalty: 1 }],
  ["llamacpp", { top_k: 0, top_p: 1, min_p: 0, repeat_penalty: 1 }],
])("%s is sent every sampling field", async (ownedBy, fields) => {
  const server = await setUpMockServer(() => "fine", { ownedBy });
  await (await openChatServer(server.settings())).ask(createChatRequest("hi"));
  expect(server.requests[0].body).toMatchObject(fields);
});

test("Ollama is called through its native API, with prompt truncation disabled", async () => {
  const events = [
    { message: { content: "", thinking: "hm" } },
    { message: { content: "Yes" } },
    { message: { content: "" }, done_reason: "stop", prompt_eval_count: 4, eval_count: 3 },
  ];
  const raw = events.map((event) => `${JSON.stringify(event)}\n`);
  const server = await setUpMockServer(() => ({ headers: { "content-type": "application/x-ndjson" }, raw }), {
    ownedBy: "library",
  });
  const chat = await openChatServer(server.settings({ extraBody: { options: { num_ctx: 8192 } } }));
  expect(await chat.ask(createChatRequest("hi", { schema: { type: "object" } }))).toEqual({ value: "Yes" });
  expect(chat.getUsage()).toMatchObject({ promptTokens: 4, completionTokens: 3 });
  const body = { truncate: false, format: { type: "object" }, options: { num_ctx: 8192, num_predict: 50, top_k: 0 } };
  expect(server.requests).toMatchObject([{ path: "/api/chat", body }]);
});

test("a named model works on a server that hides its list", async () => {
  const server = await setUpMockServer(({ path }) => (path === "/v1/models" ? createErrorResponse(403) : "fine"), {
    models: null,
  });
  const chat = await openChatServer(server.settings({ model: "m" }));
  expect(server.requests).toHaveLength(0);
  expect(await chat.ask(createChatRequest("hi"))).toEqual({ value: "fine" });
});

test("fields that the server rejects are omitted from later requests, with one warning each", async () => {
  const errorMessages = {
    max_tokens: "Unsupported parameter: 'max_tokens' is not supported here. Use 'max_completion_tokens' instead.",
    temperature: "Unsupported value: 'temperature' does not support 0.7 with this model.",
    response_format: "This response_format type is unavailable now",
    top_k: "Unrecognized request argument supplied: top_k",
  };
  const server = await setUpMockServer(({ body }) => {
    const rejection = Object.entries(errorMessages).find(([field]) => field in body);
    return rejection ? createErrorResponse(400, rejection[1]) : "fine";
  });
  const { warnings, onProgress } = createWarningLog();
  const chat = await openChatServer(server.settings(), { onProgress });
  const settings = { temperature: 0.7, topK: 20, topP: 0.8, schema: {} };
  const results = await Promise.all(["a", "b"].map((prompt) => chat.ask(createChatRequest(prompt, settings))));
  expect(results).toEqual([{ value: "fine" }, { value: "fine" }]);
  const previousRequestCount = server.requests.length;
  await chat.ask(createChatRequest("c", settings));
  expect(server.requests.slice(previousRequestCount)).toMatchObject([
    { body: { max_completion_tokens: 50, top_p: 0.8 } },
  ]);
  expect(warnings.map((text) => text.match(/without (\w+)/)?.[1])).toEqual(["temperature", "response_format", "top_k"]);
});

test("a rejection that only quotes a field's name does not remove the field", async () => {
  const server = await setUpMockServer(({ prompt }) =>
    prompt === "hi" ? "fine" : createErrorResponse(400, `Blocked: ${prompt}`),
  );
  const chat = await openChatServer(server.settings());
  await chat.ask(createChatRequest("hi"));
  expect((await chat.ask(createChatRequest("the temperature rose"))).failure).toContain("Blocked");
  await chat.ask(createChatRequest("hi"));
  expect(server.requests.at(-1)?.body.temperature).toBe(1);
});

test("a server that rejects streaming is read as one response", async () => {
  const choices = [{ message: { content: "all at once" }, finish_reason: "length" }];
  const usage = { prompt_tokens: 4, completion_tokens: 3, total_tokens: 27 };
  const server = await setUpMockServer(({ body }) =>
    body.stream || body.stream_options
      ? createErrorResponse(400, "Unsupported value: 'stream'")
      : { json: { choices, usage } },
  );
  const chat = await openChatServer(server.settings());
  expect(await chat.ask(createChatRequest("hi", { accept: (r) => `${r.text}, ${r.stop}` }))).toEqual({
    value: "all at once, length",
  });
  expect(chat.getUsage().completionTokens).toBe(23);
});

test("reasoning fields and parts stay out of the text", async () => {
  const deltas = [{ reasoning_content: "hm" }, { reasoning: "hm" }, { content: [{ type: "thinking", text: "hm" }] }];
  const events = [...deltas.map((delta) => ({ choices: [{ delta }] })), ...createChatEvents("Yes")];
  const chat = await openChatServer((await setUpMockServer(() => ({ events }))).settings());
  expect(await chat.ask(createChatRequest("hi"))).toEqual({ value: "Yes" });
});

test("a stream may have comments, CRLF and chunk boundaries inside characters", async () => {
  const reply = "雨\u2028夜 🌧";
  const lines = createChatEvents(reply).map(
    (event) => `data:${typeof event === "string" ? event : JSON.stringify(event)}`,
  );
  const bytes = Buffer.from([": waiting", "event: message", ...lines].join("\r\n\r\n"));
  const raw = [...bytes].map((byte) => Uint8Array.of(byte));
  const server = await setUpMockServer(() => ({ headers: { "content-type": "text/event-stream" }, raw }));
  expect(await (await openChatServer(server.settings())).ask(createChatRequest("hi"))).toEqual({ value: reply });
});

test("an error thrown by onText propagates and is not retried", async () => {
  const server = await setUpMockServer(() => "fine");
  const chat = await openChatServer(server.settings());
  await expect(chat.ask(createChatRequest("hi", { onText: () => JSON.parse("{") }))).rejects.toThrow(SyntaxError);
  expect(server.requests).toHaveLength(1);
});
