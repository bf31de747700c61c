// The conventions of hosted APIs, and servers that restart.
import { afterEach, describe, expect, test, vi } from "vitest";
import { openChatServer } from "../../../src/clients/openai/chat.ts";
import { openEmbeddingServer } from "../../../src/scoring/embedders/server.ts";
import { createJudgeScorer } from "../../../src/scoring/scorers/judge.ts";
import { range } from "../../../src/util/numbers.ts";
import { createChatRequest } from "./helpers.ts";
import {
  createChatEvents,
  createEmbeddingResponse,
  createErrorResponse,
  type MockResponse,
  setUpMockServer,
} from "./mock-server.ts";

afterEach(() => vi.unstubAllEnvs());

const createQuotaError = (message: string) => ({ error: { message, code: "insufficient_quota" } });

describe("quota errors", () => {
  test.each<[string, number, MockResponse]>([
    ["a limit on tokens", 6, { status: 429, json: createQuotaError("Check your billing. See /errors#token-limit") }],
    ["a requested delay", 6, { status: 429, headers: { "retry-after-ms": "1" }, json: createQuotaError("No") }],
    ["no further detail", 3, { status: 429, json: createQuotaError("You exceeded your current quota") }],
    ["an event in the stream", 3, { events: [createQuotaError("You exceeded your current quota")] }],
    ["a rate limit that mentions moderation", 6, createErrorResponse(429, "Rate limit reached for moderation")],
    ["an unavailable filter", 6, createErrorResponse(503, "The content filter is unavailable")],
  ])("with %s, the request succeeds after %d failures", async (_, failureCount, response) => {
    const server = await setUpMockServer(({ index }) => (index < failureCount ? response : "fine"));
    const chat = await openChatServer(server.settings());
    expect(await chat.ask(createChatRequest("hi"))).toEqual({ value: "fine" });
  });

  test("an account without credit stops all calls after three retries", async () => {
    const server = await setUpMockServer(() => ({ status: 429, json: createQuotaError("Add credit") }));
    const chat = await openChatServer(server.settings({ concurrency: 1 }));
    const errors = await Promise.all(
      range(20).map((index) => chat.ask(createChatRequest(`${index}`)).catch((error) => error)),
    );
    expect(errors.every((error) => error.code === "ERR_SERVER_SETUP" && error.message.includes("Add credit"))).toBe(
      true,
    );
    expect(server.requests).toHaveLength(4);
  });
});

describe("OpenRouter", () => {
  const createProviderError = (raw: unknown) => ({
    error: { message: "Provider returned error", code: 400, metadata: { raw, provider_name: "Acme" } },
  });

  test.each([["Bad role"], [JSON.stringify({ error: { message: "Bad role" } })], [{ error: { message: "Bad role" } }]])(
    "the provider's reason in %j is reported",
    async (raw) => {
      const server = await setUpMockServer(({ prompt }) =>
        prompt === "bad" ? { status: 400, json: createProviderError(raw) } : "fine",
      );
      const chat = await openChatServer(server.settings());
      expect((await chat.ask(createChatRequest("bad"))).failure).toMatch(/Provider returned error \(Acme\): Bad role$/);
    },
  );

  test("a field that the provider rejects is omitted", async () => {
    const server = await setUpMockServer(({ body }) =>
      body.seed ? { events: [createProviderError("seed is unsupported")] } : "fine",
    );
    const chat = await openChatServer(server.settings());
    expect(await chat.ask(createChatRequest("hi", { seed: 1 }))).toEqual({ value: "fine" });
  });
});

test.each([
  ["an API key", "0123abcd", "0123abcd"],
  ["an Entra token", "eyJhbGci.eyJhdWQ.c2ln", undefined],
])("an Azure deployment's URL works with %s", async (_, key, expectedHeader) => {
  vi.stubEnv("AZURE_KEY", key);
  const path = "/openai/deployments/writer/chat/completions?api-version=2024-10-21";
  const server = await setUpMockServer((request) => (request.path === path ? "fine" : createErrorResponse(404)));
  const chat = await openChatServer(server.settings({ url: new URL(path, server.url).href, apiKeyEnv: "AZURE_KEY" }));
  expect(await chat.ask(createChatRequest("hi"))).toEqual({ value: "fine" });
  const { body, headers } = server.requests.at(-1);
  expect([body.model, headers["api-key"], headers.authorization]).toEqual(["writer", expectedHeader, `Bearer ${key}`]);
});

describe("recovery", () => {
  const getPort = (server) => Number(new URL(server.url).port);

  test("a chat server that starts late is detected and used", async () => {
    const stoppedServer = await setUpMockServer(() => "fine");
    await stoppedServer.close();
    const chat = await openChatServer(stoppedServer.settings({ model: "mock" }));
    await expect(chat.ask(createChatRequest("hi"))).rejects.toThrow("Is the server running");
    const server = await setUpMockServer(() => "back", { port: getPort(stoppedServer), ownedBy: "llamacpp" });
    expect(await chat.ask(createChatRequest("hi"))).toEqual({ value: "back" });
    expect(server.requests[0].body).toHaveProperty("repeat_penalty");
  });

  test("an embedder works again after its server restarts", async () => {
    const server = await setUpMockServer(() => createEmbeddingResponse([[1, 0]]));
    const embedder = await openEmbeddingServer(server.settings({ retries: 1 }));
    await server.close();
    await expect(embedder.embed(["a"])).rejects.toThrow("gone away");
    await setUpMockServer(() => createEmbeddingResponse([[0, 2]]), { port: getPort(server) });
    expect(await embedder.embed(["a"])).toEqual([Float32Array.of(0, 1)]);
  });

  test.each([401, 404, 500])("a client that stopped after HTTP %d works once the server does", async (status) => {
    let isHealthy = false;
    const server = await setUpMockServer(() => (isHealthy ? "fine" : createErrorResponse(status)));
    const chat = await openChatServer(server.settings({ retries: 0, concurrency: 1 }));
    await expect(Promise.all(range(9).map((index) => chat.ask(createChatRequest(`${index}`))))).rejects.toThrow(
      `${status}`,
    );
    isHealthy = true;
    expect(await chat.ask(createChatRequest("hi"))).toEqual({ value: "fine" });
  });
});

test("a judge gets tokens for its reasoning, unless maxTokens is set", async () => {
  const server = await setUpMockServer(({ body }) =>
    body.max_tokens < 3000 ? { events: createChatEvents("<think>First,", "length") } : "<think>So.</think>Score: 6",
  );
  const chat = await openChatServer(server.settings());
  const items = [{ prompt: { instruction: "Write." }, answer: "Rain." }];
  expect(await createJudgeScorer(chat).score(items)).toEqual([6]);
  expect(await createJudgeScorer(chat, { maxTokens: 100 }).score(items)).toEqual([undefined]);
  expect(server.requests.map(({ body }) => body.max_tokens)).toEqual([2048, 6144, 100, 100, 100]);
});
